"""Reading a reply: its reasoning, its text and its tool calls.

A model writes them as its chat template does, so the format is learned by rendering samples with that template.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..envs import Action, Message, UsageError
from .calls import SAMPLE_CALLS, SAMPLE_TOOLS, CallFormat
from .chat import Chat
from .draft import Draft
from .types import assistant_message, common_length

_QUESTION = {"role": "user", "content": "Hello"}
_REASONING, _ANSWER = "Pondering", "Goodbye"


@dataclass(frozen=True)
class _Thinking:
    opener: str = "<think>"
    closer: str = "</think>"
    key: str | None = None
    """Where the template wants reasoning in a message. None leaves it in the content."""


class ReplyFormat:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat

    def _sample(self, message: Message, tools: Any = None, *later: Message) -> str | None:
        """The rendering of a question and this reply, if the template takes them."""
        if self.chat.has_template:
            with suppress(Exception):  # templates refuse in every way that Python can
                return self.chat.render([_QUESTION, {"role": "assistant", **message}, *later], tools, prompt=False)
        return None

    @cached_property
    def _preamble(self) -> str:
        """What the template has the model write before the text of a reply, such as the name of a channel."""
        sample, prompt = self._sample({"content": _ANSWER}) or "", self.chat.render([_QUESTION])
        return sample[len(prompt) :].partition(_ANSWER)[0].strip() if sample.startswith(prompt) else ""

    @cached_property
    def _thinking(self) -> _Thinking:
        for key in ("reasoning_content", "thinking", "reasoning"):
            before, found, after = (self._sample({"content": _ANSWER, key: _REASONING}) or "").partition(_REASONING)
            if found and _ANSWER in after:
                closer = after.partition(_ANSWER)[0].strip()
                if before.rstrip().endswith(opener := closer.replace("/", "", 1)):  # a pair of tags
                    return _Thinking(opener, closer, key)
                header = common_length(before, self.chat.render([_QUESTION]))
                return _Thinking(before[header:].strip() or before.split()[-1], closer, key)
        return _Thinking()

    @cached_property
    def _calls(self) -> CallFormat:
        plain = self._sample({"content": _ANSWER}, SAMPLE_TOOLS) or ""
        for as_text in (False, True):
            messages = [assistant_message("", SAMPLE_CALLS[:count], as_text) for count in (1, 2)]
            one, two = (self._sample(message, SAMPLE_TOOLS) for message in messages)
            if one and (
                learned := CallFormat.learn(*(self._written(text or "", plain) for text in (one, two)), as_text)
            ):
                return learned
        raise UsageError(
            "the environment gives tools, but the model's chat template has no tool calls that can be read"
        )

    def _written(self, sample: str, plain: str) -> str:
        """The part of a sample that the model would write: after the header, and up to the end of the turn."""
        text = sample[common_length(sample, plain) :]
        for end in sorted(self.chat.end_ids):
            text = text.partition(self.chat.decode([end]))[0]
        return text

    @cached_property
    def _takes_results_without_calls(self) -> bool:
        result = {"role": "tool", "name": "name", "tool_call_id": SAMPLE_CALLS[0].id, "content": _REASONING}
        return _REASONING in (self._sample({"content": _ANSWER}, SAMPLE_TOOLS, result) or "")

    def parse(self, text: str, draft: Draft, context: str) -> tuple[Action, Message]:
        """What the environment gets and what the conversation keeps, of a reply that followed `context`."""
        assert draft.stop
        thinking, reasoning, answer = self._thinking, "", text
        thought = context.rstrip().endswith(thinking.opener) or text.lstrip().startswith(thinking.opener)
        if thought:
            reasoning, _, answer = text.lstrip().removeprefix(thinking.opener).partition(thinking.closer)
            reasoning, answer = reasoning.strip(), answer.lstrip()
        elif self._preamble:
            answer = answer.removeprefix(self._preamble)
        in_content = thought and thinking.key is None
        message = assistant_message(text if in_content else answer)

        calls = []
        if tools := draft.request.tools:
            said, calls = self._calls.parse(answer, tools, draft.request.turn)
            # Calls that the template could not render again as they were written stay in the text.
            renderable = not any(call.error for call in calls) and (len(calls) == 1 or self._calls.several)
            if calls and (renderable or not self._takes_results_without_calls):
                thoughts = text.removesuffix(answer) if in_content else ""
                message = assistant_message((thoughts + said).rstrip(), calls, self._calls.as_text)
        if thought and thinking.key:
            message[thinking.key] = reasoning
        if draft.stop == "stop_sequence":
            ends = [answer.index(stop) + len(stop) for stop in draft.stop_sequences if stop in answer]
            answer = answer[: min(ends, default=None)]
        return Action(answer, reasoning, draft.stop, calls), message
