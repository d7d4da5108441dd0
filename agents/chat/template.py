"""A model's chat template, and what rendering samples with it tells about how the model writes.

Content is never control: a control token spelled in content is split by a mark, at which tokenising restarts.
"""

import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...envs import Message, ToolCall, UsageError
from ...envs.messages import REASONING_KEYS, with_arguments_as_text
from ..types import Tools, assistant_message, common_length, is_open
from .calls import CALLS_IN_CONTENT

MARK = "\ufdd0"  # a noncharacter, which Unicode reserves for such internal use
INSERT = "\ufdd1"
"""In a reply to learn from, it stands before and after each text that the environment wrote there."""
ANSWER, REASONING = "Goodbye", "Pondering"
SAMPLE_CALLS = [
    ToolCall("sample001", "Alpha", {"Bravo": "Charlie", "Delta": "Echo"}),
    ToolCall("sample002", "Foxtrot", {"Bravo": "two words", "Golf": [1, "x", True, {"key": None}]}),
]

SAMPLE_RESULT = {"role": "tool", "name": "Alpha", "tool_call_id": SAMPLE_CALLS[0].id, "content": REASONING}

_QUESTION = {"role": "user", "content": "Marco"}
_CALL = assistant_message("", SAMPLE_CALLS[:1])
_INSTRUCTIONS = "system", "developer"
_TYPES = {"Bravo": "string", "Delta": "string", "Golf": "array"}
_PARAMETERS = {"type": "object", "properties": {k: {"type": kind, "description": k} for k, kind in _TYPES.items()}}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": call.name, "description": "A sample.", "parameters": _PARAMETERS}}
    for call in SAMPLE_CALLS
]

_NOT_TEXT = re.compile(f"[\ud800-\udfff{MARK}]")
_THINKING_TAGS = ("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")
_OWN_TAGS = "<think></think><|channel><channel|>[THINK][/THINK]<|tool_call_start|><|tool_call_end|>"
"""Templates expect these in the content of a reply, so there they are left whole. None of them ends a turn."""


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def shared_length(first: str, second: str) -> int:
    """The length of the longest prefix of both that does not end inside a tag."""
    shared = first[: common_length(first, second)]
    return len(re.sub(r"(<[^<>\s]{0,40}|\[[A-Z_/]{0,20})\Z", "", shared))


@dataclass(frozen=True)
class Thinking:
    """How reasoning is set off from the rest of a reply."""

    opener: str
    closer: str
    key: str | None = None
    """Where the template wants reasoning in a message. None leaves it in the content."""
    padding: tuple[str, str, str] = ("", "", "")
    """The white space that the template puts after the opener, before the closer and after the closer."""


class Template:
    """Renders messages as marked text. A model without a template gets their contents, one after another."""

    def __init__(self, tokenizer: Any, source: str | None, kwargs: dict[str, Any], seq2seq: bool) -> None:
        self.tokenizer, self.source, self.kwargs, self.seq2seq = tokenizer, source, kwargs, seq2seq
        self.exists = bool(source or tokenizer.chat_template)
        self._wants_parts = self._wants_json_text = self._forgets_system = False
        self._lacks_system = self._lacks_second_system = self._lacks_later_system = self._lacks_developer = False
        self.write_calls: Callable[[list[dict[str, Any]]], str] | None = None
        """What puts calls into the content, for a template that expects them there."""
        self.controls = {token.content: token for token in tokenizer.added_tokens_decoder.values() if token.special}
        if self.exists:
            self._learn_what_it_takes()
        self._spelled = {False: _finder(self.controls), True: _finder(c for c in self.controls if c not in _OWN_TAGS)}
        self._might_spell = re.compile("|".join({re.escape(control[:2]) for control in self.controls}))

    def _learn_what_it_takes(self) -> None:
        def attempt(*messages: Message, tools: Tools = None) -> str:
            with suppress(Exception):  # templates refuse in every way that Python can
                return self._apply(list(messages), tools, False)
            return ""

        talk = [_QUESTION, assistant_message(ANSWER), _QUESTION]
        self._wants_parts = ANSWER not in attempt(*talk)
        if ANSWER not in (frame := attempt(*talk)):
            self._wants_parts = False
            try:
                cause = f"it gives {self._apply(talk, None, False)[:80]!r}"
            except Exception as error:
                cause = str(error)
            raise UsageError(f"the chat template cannot render a conversation: {cause}")

        def lacks(*messages: Message) -> bool:
            text = attempt(*messages, _QUESTION)
            return any(message["content"] not in text for message in messages)

        first, second = ({"role": "system", "content": text} for text in (REASONING, "Polo"))
        self._lacks_system, self._lacks_second_system = lacks(first), lacks(first, second)
        self._lacks_later_system = lacks(first, *talk[:2], second)
        source = self.tokenizer.get_chat_template(self.source)
        self._lacks_developer = "developer" not in source or lacks(first | {"role": "developer"})
        self._forgets_system = not self._lacks_system and REASONING not in attempt(first, *talk[:2])
        called = attempt(_QUESTION, _CALL, tools=SAMPLE_TOOLS)
        self._wants_json_text = "Charlie" not in called.replace("{'Bravo': 'Charlie'", "")
        listed = attempt(_QUESTION, tools=SAMPLE_TOOLS)
        called = attempt(_QUESTION, _CALL, tools=SAMPLE_TOOLS)  # now in the form that it wants
        if SAMPLE_CALLS[1].name in listed and "Charlie" not in called:
            tags = (tag for tag in CALLS_IN_CONTENT if tag in listed or tag in self.tokenizer.added_tokens_encoder)
            self.write_calls = CALLS_IN_CONTENT.get(next(tags, ""))
        for token in self.tokenizer.added_tokens_decoder.values():  # some role markers are not declared special
            if token.content.startswith(("<", "[")) and token.content in frame and token.content not in _OWN_TAGS:
                self.controls[token.content] = token

    def escape(self, value: Any, own: bool = False) -> Any:
        """`value` with a mark in every control token that its strings spell. `own` is for the model's own text."""
        if isinstance(value, str):
            text = value if value.isascii() else _NOT_TEXT.sub("\ufffd", value)
            return self._spelled[own].sub(rf"\g<0>{MARK}", text) if self._might_spell.search(text) else text
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def _escape_message(self, message: Message) -> Message:
        own = message["role"] == "assistant"
        escaped = {key: self.escape(value, own and key == "content") for key, value in message.items()}
        return escaped if escaped.get("content") else escaped | {"content": ""}

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = True, goes_on: bool = True) -> str:
        """The marked text of `messages`; with `prompt`, up to where the next reply begins or an open one `goes_on`."""
        if not self.exists:
            return self._concatenate(messages, prompt and goes_on)
        if prompt and goes_on and is_open(messages):
            return self.render(messages[:-1], tools) + self.escape(messages[-1]["content"], True)
        return self._apply([self._escape_message(message) for message in messages], self.escape(tools), prompt)

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        messages = [self._with_calls(m) if m.get("tool_calls") else m for m in self._with_instructions(messages)]
        if self._wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        options = {"tools": tools or None, "chat_template": self.source, "add_generation_prompt": prompt}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options, **self.kwargs)

    def _with_instructions(self, messages: list[Message]) -> list[Message]:
        """System and developer messages as the template takes them. One that it would not is joined to a neighbour."""
        fitted: list[Message] = []
        was_moved = False
        for message in messages:
            role = "system" if message["role"] == "developer" and self._lacks_developer else message["role"]
            joins, was_moved = was_moved and role == "user", False
            if role in _INSTRUCTIONS:
                is_later = any(each["role"] not in _INSTRUCTIONS for each in fitted)
                if self._lacks_system or (is_later and self._lacks_later_system):
                    role, joins, was_moved = "user", True, True
                elif fitted and not is_later and self._lacks_second_system:
                    role, joins = fitted[-1]["role"], True
            if joins and fitted and fitted[-1]["role"] == role:
                message = message | {"content": f"{fitted.pop()['content']}\n\n{message['content']}"}
            fitted.append(message if role == message["role"] else message | {"role": role})
        if self._forgets_system and fitted[0]["role"] == "system" and fitted[-1]["role"] != "user":
            # Mistral's templates put it before the last user message, but only while nothing follows that.
            for at in [at for at, each in enumerate(fitted) if each["role"] == "user"][-1:]:
                fitted[at] = fitted[at] | {"content": f"{fitted[0]['content']}\n\n{fitted[at]['content']}"}
                del fitted[0]
        return fitted

    def _with_calls(self, message: Message) -> Message:
        """A message with its calls as this template wants them: in the content, or with arguments as JSON text."""
        calls = message["tool_calls"]
        if self.write_calls:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": message["content"] + self.write_calls([call["function"] for call in calls])}
        return with_arguments_as_text(message) if self._wants_json_text else message

    def _concatenate(self, messages: list[Message], prompt: bool) -> str:
        parts, text = [], ""
        for at, message in enumerate(messages, 1):
            text += message.get("content") or ""
            if message["role"] == "assistant" and not (prompt and at == len(messages)):
                parts.append(self.escape(text) + ("\n" if self.seq2seq else self.ending[1]))
                text = ""
        return "".join([self.wrapping[0], *parts, self.escape(text), self.wrapping[1]])

    @cached_property
    def wrapping(self) -> tuple[str, str]:
        """The special tokens that the tokenizer puts before a text, and for an encoder after it."""
        ids, bare = self.tokenizer.encode("a"), self.tokenizer.encode("a", add_special_tokens=False)
        start = ids.index(bare[0])
        after = ids[start + len(bare) :] if self.seq2seq else []
        return self.tokenizer.decode(ids[:start]), self.tokenizer.decode(after)

    def sample(self, reply: Message, tools: Tools = None, *later: Message) -> str:
        """What is rendered after a question that gets this reply; nothing if the template refuses it."""
        if self.exists:
            with suppress(Exception):
                text = self.render([_QUESTION, {"role": "assistant", **reply}, *later], tools, prompt=False)
                return text.partition(_QUESTION["content"])[2]
        return ""

    @cached_property
    def frame(self) -> tuple[str, str]:
        """What is rendered before a question, and from there to the reply."""
        before, _, after = self.render([_QUESTION]).partition(_QUESTION["content"])
        return before, after

    @cached_property
    def _lists_tools(self) -> bool:
        return SAMPLE_CALLS[1].name in self.render([_QUESTION], SAMPLE_TOOLS)

    def warn_of_unlisted_tools(self) -> None:
        if not self._lists_tools:
            warnings.warn("the chat template lists no tools: describe them in the system message", stacklevel=1)

    @cached_property
    def _before_answer(self) -> str | None:
        """What the template puts between the prompt and a reply's text, if it extends the prompt at all."""
        sample, prompt = self.sample({"content": ANSWER}), self.frame[1]
        return sample[len(prompt) :].partition(ANSWER)[0] if sample and sample.startswith(prompt) else None

    @cached_property
    def preamble(self) -> str:
        """What the model writes before the text of a reply without reasoning: a channel, a space, empty tags."""
        if self._before_answer is None and self.opens_thinking(self.frame[1]):
            return self.thinking.closer
        return self._before_answer or ""

    @cached_property
    def thinking(self) -> Thinking:
        source = self.tokenizer.get_chat_template(self.source) if self.exists else ""
        tags = next((pair for pair in _THINKING_TAGS if pair[1] in source), None)
        # Some templates keep reasoning only before a tool call.
        for reply, tools in (({"content": ANSWER}, None), (_CALL, SAMPLE_TOOLS)):
            for key in REASONING_KEYS:
                before, found, after = self.sample(reply | {key: REASONING}, tools).partition(REASONING)
                if found and (tags or ANSWER in after):
                    after = after.partition(ANSWER)[0]
                    opener, closer = tags or (
                        before[shared_length(before, self.frame[1]) :].strip(),
                        after.removesuffix(self._before_answer or "").strip(),
                    )
                    gaps = before[::-1], after, after.partition(closer)[2] if tags else ""
                    start, end, gap = (text[: len(text) - len(text.lstrip())] for text in gaps)
                    if opener and closer:
                        return Thinking(opener, closer, key, (start[::-1], end, gap))
        return Thinking(*(tags or _THINKING_TAGS[0]))

    def opens_thinking(self, context: str) -> bool:
        return context[-100:].rstrip().endswith(self.thinking.opener)

    @cached_property
    def ending(self) -> tuple[str, str]:
        """What the model writes after the text of a reply, and the token with which it then ends its turn."""
        for later in ((), (_QUESTION,)):  # some templates end a turn only by starting the next
            after = self.sample({"content": ANSWER}, None, *later).rpartition(ANSWER)[2]
            rest = after.lstrip()
            while control := max((c for c in self.controls if rest.startswith(c)), key=len, default=None):
                if control not in self.thinking.closer:
                    return after.removesuffix(rest), control
                rest = rest.removeprefix(control)  # it ends each part of a turn
        if self.tokenizer.eos_token is None:
            raise UsageError("the tokenizer has no end-of-turn token: set its eos_token")
        return "", self.tokenizer.eos_token

    @cached_property
    def ending_of_calls(self) -> str:
        """The token with which the model hands over to its tools. In most templates it is the end of turn."""
        alone, answered = (self.sample(_CALL, SAMPLE_TOOLS, *later) for later in ((), (SAMPLE_RESULT,)))
        after = alone.partition("Echo")[2]
        if not after or self.ending[1] in after or not answered.startswith(alone):
            return self.ending[1]
        if self.ending[1] in self.sample({"content": ANSWER}).rpartition(ANSWER)[2]:
            return next((tag for tag in self.controls if after.rstrip().endswith(tag)), self.ending[1])
        following = self.tags.match(answered.removeprefix(alone).lstrip())  # a turn ends as the next one starts
        return following[0] if following else self.ending[1]

    @cached_property
    def tags(self) -> re.Pattern[str]:
        """Matches a control token."""
        return re.compile("|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))) or "(?!)")


def _finder(controls: Iterable[str]) -> re.Pattern[str]:
    """Matches the head of each of `controls`: two characters if it has more, since some templates look for `<|`."""
    cuts = sorted((min(2, len(control) - 1), control) for control in controls if len(control) > 1)
    heads = (f"{re.escape(control[:cut])}(?={re.escape(control[cut:])})" for cut, control in cuts)
    return re.compile("|".join(heads) or "(?!)")
