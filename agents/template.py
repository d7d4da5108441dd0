"""A model's chat template, and what rendering samples with it tells about how the model writes.

Content is never control: a control token spelled in content is split by a mark, at which tokenising restarts.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..envs import Message, ToolCall, UsageError
from .types import Tools, assistant_message, common_length, is_open

MARK = "\ufdd0"  # a noncharacter, which Unicode reserves for such internal use
ANSWER, REASONING = "Goodbye", "Pondering"
SAMPLE_CALLS = [
    ToolCall("sample001", "Alpha", {"Bravo": "Charlie", "Delta": "Echo"}),
    ToolCall("sample002", "Foxtrot", {"Bravo": "two words", "Golf": [1, "x", True, {"key": None}]}),
]

_QUESTION = {"role": "user", "content": "Marco"}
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
        self._wants_parts = self._lacks_system = self._wants_json_text = False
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
        self._lacks_system = REASONING not in attempt({"role": "system", "content": REASONING}, _QUESTION)
        self._wants_json_text = "Charlie" not in attempt(
            _QUESTION, assistant_message("", SAMPLE_CALLS[:1]), tools=SAMPLE_TOOLS
        ).replace("{'Bravo': 'Charlie'", "")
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

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = True) -> str:
        """The marked text of `messages`; with `prompt`, up to where the next reply begins or an open one goes on."""
        if not self.exists:
            return self._concatenate(messages, prompt)
        if prompt and is_open(messages):
            return self.render(messages[:-1], tools) + self.escape(messages[-1]["content"], True)
        return self._apply([self._escape_message(message) for message in messages], self.escape(tools), prompt)

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        if self._lacks_system and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        if self._wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return self.tokenizer.apply_chat_template(
            [
                m | {"tool_calls": list(map(self._call, m["tool_calls"]))} if m.get("tool_calls") else m
                for m in messages
            ],
            tools=tools or None,
            chat_template=self.source,
            add_generation_prompt=prompt,
            tokenize=False,
            **self.kwargs,
        )

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        """A call with its arguments as this template wants them: an object, or JSON text."""
        function = call.get("function", call)
        arguments = function.get("arguments") or {}
        if self._wants_json_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not self._wants_json_text and isinstance(arguments, str):
            with suppress(ValueError, RecursionError):
                arguments = self.escape(json.loads(unmarked(arguments)))
        return {"type": "function", **call, "function": function | {"arguments": arguments}}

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

    def sample_prompt(self, tools: Tools = None) -> tuple[str, str]:
        """What is rendered before a question, and from there to the reply."""
        before, _, after = self.render([_QUESTION], tools).partition(_QUESTION["content"])
        return before, after

    @cached_property
    def _before_answer(self) -> str | None:
        """What the template puts between the prompt and a reply's text, if it extends the prompt at all."""
        sample, prompt = self.sample({"content": ANSWER}), self.sample_prompt()[1]
        return sample[len(prompt) :].partition(ANSWER)[0] if sample and sample.startswith(prompt) else None

    @cached_property
    def preamble(self) -> str:
        """What the model writes before the text of a reply without reasoning: a channel, a space, empty tags."""
        if self._before_answer is None and self.opens_thinking(self.sample_prompt()[1]):
            return self.thinking.closer
        return self._before_answer or ""

    @cached_property
    def thinking(self) -> Thinking:
        source = self.tokenizer.get_chat_template(self.source) if self.exists else ""
        tags = next((pair for pair in _THINKING_TAGS if pair[1] in source), None)
        call = assistant_message("", SAMPLE_CALLS[:1])
        # Some templates keep reasoning only before a tool call.
        for reply, tools in (({"content": ANSWER}, None), (call, SAMPLE_TOOLS)):
            for key in ("reasoning_content", "thinking", "reasoning"):
                before, found, after = self.sample(reply | {key: REASONING}, tools).partition(REASONING)
                if found and (tags or ANSWER in after):
                    after = after.partition(ANSWER)[0]
                    opener, closer = tags or (
                        before[shared_length(before, self.sample_prompt()[1]) :].strip(),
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

    def write(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The marked context of the last of `messages`, and what a model would write there, perhaps past its end."""
        context, content = self.render(messages[:-1], tools), self.escape(messages[-1].get("content") or "", True)
        if not self.exists or self.seq2seq or is_open(messages[:-1]):
            return context, content
        whole, thinking = self.render(messages, tools, prompt=False), self.thinking
        reasoning, closed, _ = content.removeprefix(thinking.opener).partition(thinking.closer)
        if closed and reasoning.strip() not in whole:  # the template drops even the newest reasoning
            return context, content.removeprefix(thinking.opener).lstrip() if self.opens_thinking(context) else content
        if whole.startswith(context):
            return context, whole[len(context) :]
        blank = self.render([*messages[:-1], assistant_message("\0")], tools, prompt=False)
        start = shared_length(whole, blank)
        if blank[start:].startswith("\0") and not messages[-1].get("tool_calls"):
            return context, self.preamble + whole[start:]
        return whole[:start], whole[start:]


def _finder(controls: Iterable[str]) -> re.Pattern[str]:
    """Matches the head of each of `controls`: two characters if it has more, since some templates look for `<|`."""
    cuts = sorted((min(2, len(control) - 1), control) for control in controls if len(control) > 1)
    heads = (f"{re.escape(control[:cut])}(?={re.escape(control[cut:])})" for cut, control in cuts)
    return re.compile("|".join(heads) or "(?!)")
