"""Refuse a conversation of which the chat template would leave something out.

Templates drop messages without a word: roles that they do not know, results that follow no call, every call but the
first. To find out, the conversation is rendered with a label in place of each text and each call's arguments. What a
template drops depends on a conversation's outline, not on its words, so each outline is tried once.
"""

from collections.abc import Callable, Hashable

from ...envs import Message, UsageError


def exchanges(messages: list[Message]) -> list[Hashable]:
    """For the opening, and for each reply with what follows it: every message's role, and if it has text and calls."""
    found, current = [], []
    for message in messages:
        if (role := message["role"]) == "assistant":
            found.append(tuple(current))
            current = []
        text = message.get("content")
        current.append((role, bool(text) and not text.isspace(), len(message.get("tool_calls") or ())))
    return [*found, tuple(current)]


def outline(messages: list[Message]) -> Hashable:
    """The opening, the kinds of exchange that follow it, and the last of them. It does not grow with repeats."""
    opening, *rest = exchanges(messages)
    return opening, frozenset(rest[:-1]), *rest[-1:]


def require_whole(messages: list[Message], render: Callable[[list[Message]], str], new: int) -> None:
    """Raise unless `render` shows all of `messages`.

    Text beside a call may be missing before position `new`: like reasoning, some templates drop it from past replies.
    """
    labelled, wanted = [], []
    for at, message in enumerate(messages):
        role, calls, copy = message["role"], message.get("tool_calls") or (), dict(message)
        if (message.get("content") or "").strip():
            copy["content"] = f"Label{at}Text"
            if not calls:
                wanted.append((at, copy["content"], f"message {at + 1}, whose role is {role!r}"))
            elif at >= new:
                wanted.append((at, copy["content"], f"the text beside the tool calls of message {at + 1}"))
        if calls:
            copy["tool_calls"] = []
        for number, call in enumerate(calls):
            label = f"Label{at}Call{number}Text"
            copy["tool_calls"].append(call | {"function": call["function"] | {"arguments": {"key": label}}})
            wanted.append((at, label, f"tool call {number + 1} of message {at + 1}"))
        labelled.append(copy)
    text = render(labelled)
    for at, label, what in wanted:
        if label not in text:
            if messages[at]["role"] in ("assistant", "tool"):
                # What the model wrote may have led to this, so the caller decides whose fault it is.
                raise ValueError(f"it leaves out {what}; give a chat_template that renders it")
            raise UsageError(
                f"the chat template leaves out {what}; use the roles system, user, assistant and tool, "
                "or give a chat_template that renders it"
            )
