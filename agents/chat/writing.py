"""What a model would have written to make a given message. It is the reverse of `replies`, for learning from chats."""

from ...envs import Message
from ...envs.messages import REASONING_KEYS
from ..types import Tools, assistant_message
from .template import INSERT, Template, shared_length


def write_last(template: Template, messages: list[Message], tools: Tools, goes_on: bool) -> tuple[str, str]:
    """The marked context of the last of `messages`, and what a model would write there, perhaps past its end.

    With `goes_on`, the last message is the rest of the one before it.
    """
    thinking = template.thinking
    *before, reply = (_with_reasoning(template, message, thinking.key) for message in messages)
    context = template.render(before, tools, goes_on=goes_on)
    if not template.exists or template.seq2seq:
        return context, template.escape(_with_reasoning(template, reply, None)["content"], True)
    earlier = before[:-1] if goes_on else before
    whole = template.render([*earlier, reply], tools, prompt=False)
    added = whole[shared_length(whole, context) :]
    if thinking.key and (goes_on or template.escape(reply.get(thinking.key, "")).strip() not in added):
        reply = _with_reasoning(template, reply, None)
    content = template.escape(reply["content"], True)
    reasoning, closed, _ = content.removeprefix(thinking.opener).partition(thinking.closer)
    # The template may drop even the newest reasoning, or all but the last of a continued reply.
    if goes_on or (closed and (INSERT in content or reasoning.strip() not in added)):
        if template.opens_thinking(context) and not goes_on:
            content = content.removeprefix(thinking.opener).lstrip()
        return context, content + _calls(template, earlier, reply, tools)
    if whole.startswith(context):
        return context, whole[len(context) :]
    start, blank = _start_of_reply(template, before, whole, tools)
    if blank.startswith("\0") and "tool_calls" not in reply:
        return context, template.preamble + whole[start:]
    return whole[:start], whole[start:]


def _start_of_reply(template: Template, before: list[Message], whole: str, tools: Tools) -> tuple[int, str]:
    """Where `whole` parts from the rendering of a reply that is only a NUL, and the rest of that rendering."""
    blank = template.render([*before, assistant_message("\0")], tools, prompt=False)
    start = shared_length(whole, blank)
    return start, blank[start:]


def _calls(template: Template, before: list[Message], reply: Message, tools: Tools) -> str:
    """How the template writes the calls of `reply`."""
    if "tool_calls" not in reply:
        return ""
    whole = template.render([*before, assistant_message("") | {"tool_calls": reply["tool_calls"]}], tools, prompt=False)
    return whole[_start_of_reply(template, before, whole, tools)[0] :]


def _with_reasoning(template: Template, message: Message, key: str | None) -> Message:
    """A reply with its reasoning under `key`, or if that is None, in tags before its content."""
    if message["role"] != "assistant":
        return message
    given = {name: message[name] for name in REASONING_KEYS if isinstance(message.get(name), str)}
    rest, thinking = {name: value for name, value in message.items() if name not in given}, template.thinking
    if not (reasoning := next(filter(str.strip, given.values()), None)):
        return rest
    if key:
        return rest | {key: reasoning}
    return rest | {"content": f"{thinking.opener}\n{reasoning.strip()}\n{thinking.closer}\n\n{message['content']}"}
