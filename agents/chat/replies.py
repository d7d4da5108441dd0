"""Reading a reply: its reasoning, its text and its tool calls, which a model writes as its chat template does."""

from functools import cached_property

from ...envs import Action, Message, Stop, ToolCall, UsageError
from ..types import Request, assistant_message, is_open
from .calls import CallFormat
from .channels import Channels
from .chat import Chat
from .template import ANSWER, REASONING, SAMPLE_CALLS, SAMPLE_RESULT, SAMPLE_TOOLS, shared_length


class ReplyFormat:
    def __init__(self, chat: Chat) -> None:
        self.chat, self.template = chat, chat.template

    def _written(self, *calls: ToolCall) -> str:
        """What the model would write to make these calls: after the header, and up to the end of the turn."""
        sample = self.template.sample(assistant_message("", calls), SAMPLE_TOOLS)
        text = sample[shared_length(sample, self.template.sample({"content": ANSWER}, SAMPLE_TOOLS)) :]
        for end in self.chat.end_ids:
            text = text.partition(self.chat.decode([end]) or "\0")[0]
        return text

    @cached_property
    def calls(self) -> CallFormat:
        """The format of tool calls. One that does not read back what the template writes is refused."""
        written, plain = self._written(SAMPLE_CALLS[0]), self.template.sample({"content": ANSWER})
        if (found := CallFormat.learn(written, plain)) and self._shows_results(SAMPLE_CALLS[:1]):
            made = SAMPLE_CALLS[-self._calls_shown :]
            read = found.parse(self._written(*made), SAMPLE_TOOLS)[1]
            if [(call.name, call.arguments) for call in read] == [(call.name, call.arguments) for call in made]:
                self.template.warn_of_unlisted_tools()
                return found
        raise UsageError(
            "the environment gives tools, but the model's chat template has no tool calls that can be read: "
            "use a model that was trained for tools, or give a chat_template that renders them"
        )

    def _shows_results(self, calls: list[ToolCall]) -> bool:
        reply = assistant_message("" if calls else ANSWER, calls)
        return REASONING in self.template.sample(reply, SAMPLE_TOOLS, SAMPLE_RESULT)

    @cached_property
    def _results_stand_alone(self) -> bool:
        return self._shows_results([])

    @cached_property
    def _calls_shown(self) -> int:
        """How many calls of one message the template renders: 0, 1, or 2 for any number."""
        return next((n for n in (2, 1) if SAMPLE_CALLS[n - 1].name in self._written(*SAMPLE_CALLS[:n])), 0)

    @cached_property
    def _gap_before_calls(self) -> str | None:
        """The white space that the template puts between a reply's text and its calls.

        None if that text is not kept: the template would move it, or gives each part a header, which is all it can be.
        """
        preamble, closer = self.template.preamble, self.template.thinking.closer
        after = self.template.sample(assistant_message(ANSWER, SAMPLE_CALLS[:1]), SAMPLE_TOOLS).partition(ANSWER)[2]
        is_kept = "Charlie" in after and (not preamble.strip() or closer in preamble)
        return after.removesuffix(after.lstrip()) if is_kept else None

    @cached_property
    def _channels(self) -> Channels | None:
        return Channels.of(self.template)

    def decode(self, tokens: list[int]) -> str:
        """A reply's text for `parse`. Where control tokens divide it into parts, what only spells one is marked."""
        return self.chat.decode_marked(tokens) if self._channels else self.chat.decode(tokens)

    def _split(self, text: str, context: str, request: Request) -> tuple[str | None, str, str]:
        """The reasoning, if there is any, the text, and calls that stand apart from it.

        The first two are without what the template would put around them.
        """
        template, thinking, reasoning = self.template, self.template.thinking, None
        if self._channels:
            text = thinking.opener * template.opens_thinking(context) + text
            return self._channels.read(text, lambda part: bool(self._calls_in(part, request)[1]))
        if template.opens_thinking(context) or text.lstrip().startswith(thinking.opener):
            if text.lstrip().startswith(thinking.opener):
                text = text.lstrip().removeprefix(thinking.opener).removeprefix(thinking.padding[0])
            reasoning, _, text = text.partition(thinking.closer)
            reasoning, text = reasoning.removesuffix(thinking.padding[1]), text.removeprefix(thinking.padding[2])
        return reasoning, text.removeprefix(template.preamble).removesuffix(template.ending[0]), ""

    def _calls_in(self, text: str, request: Request) -> tuple[str, list[ToolCall]]:
        return self.calls.parse(text, request.tools, request.turn) if request.tools else ("", [])

    def parse(self, text: str, stop: Stop, request: Request, context: str) -> tuple[Action, Message]:
        """What the environment gets and what the conversation keeps, of a reply that followed `context`."""
        thinking, lead = self.template.thinking, ""
        if is_open(request.messages):  # only what is new is acted on, and it may go on with the reasoning
            so_far = context[-len(request.messages[-1]["content"]) - 100 :]
            context = thinking.opener if so_far.rfind(thinking.opener) > so_far.rfind(thinking.closer) else ""
        elif self.template.opens_thinking(context):
            lead = context[context.rindex(thinking.opener) :]
        reasoning, answer, apart = self._split(text, context, request)
        thoughts = "" if reasoning is None or thinking.key else lead + text[: text.rfind(answer)]

        said, calls = self._calls_in(apart or answer, request)
        if apart:
            said, answer = answer, answer + apart
        message = assistant_message(thoughts + answer)
        if calls and not self.template.write_calls:
            # Calls that the template could not render again as they were written stay in the text, if they may.
            faithful = not any(call.error for call in calls) and min(len(calls), 2) <= self._calls_shown
            if faithful or not self._results_stand_alone:
                gap = self._gap_before_calls
                message = assistant_message("" if gap is None else thoughts + said.removesuffix(gap), calls)
        if reasoning is not None and thinking.key:
            message[thinking.key] = reasoning
        if stop == "stop_sequence":
            ends = [answer.index(end) + len(end) for end in request.sampling.stop_sequences if end in answer]
            answer = answer[: min(ends, default=None)]
        action = Action(answer.lstrip() if reasoning is not None else answer, (reasoning or "").strip(), stop, calls)
        action.said = said.strip() if calls else None
        return action, message
