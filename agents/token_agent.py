"""An agent that is a language model: it has a sampler fill in a generation for each request, and reads it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self

from ..envs import Action, Message, UsageError
from ..envs.support.errors import CrashError
from .chat.chat import Chat
from .chat.choices import Choices
from .chat.replies import ReplyFormat
from .sampling.generation import Generation, Sampler
from .types import ContextFullError, Reply, Request, TokenSequence, assistant_message, is_open


class TokenAgent:
    """Plays in tokens, through any sampler, and keeps them in the request's transcript."""

    def __init__(self, chat: Chat, sampler: Sampler, max_context: int | None = None) -> None:
        self.chat, self.sampler, self.max_context = chat, sampler, max_context
        self.tokenizer, self.format = chat.tokenizer, ReplyFormat(chat)
        self.version = 0
        """Of the policy. A trainer counts it up, and episodes record it."""
        self.logit_mask: Any = None
        """Booleans [V, V]: True forbids the column's token after the row's."""
        self._successors: Callable[[int], tuple[int, ...] | None] | None = None

    @property
    def fingerprint(self) -> str:
        return self.chat.fingerprint

    def __enter__(self) -> Self:
        self._successors = None if self.logit_mask is None else cache(partial(self._allowed_after, self.logit_mask))
        self.sampler.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.sampler.__exit__(*error)

    def _allowed_after(self, mask: Any, token: int) -> tuple[int, ...] | None:
        if token >= len(mask):
            return None
        return tuple(at for at, no in enumerate(mask[token].tolist()) if not no) or (self.chat.end_of_turn,)

    async def reply(self, request: Request) -> Reply:
        chat, transcript, goes_on = self.chat, request.transcript, is_open(request.messages)
        if request.tools:
            _ = self.format.calls  # refused before anything is sampled
        marker = request.choices_after if request.choices else None
        choices = chat.choices(request.choices, not (marker or goes_on)) if request.choices else None
        reserved = (choices.longest if choices else 0) + (len(chat.encode(marker)) if marker else 0)
        limit = min(request.max_context, self.max_context or request.max_context) - reserved
        self._bring_up_to_date(request, limit if choices and not marker else limit - 1)
        read, context = len(transcript.sequences[-1].tokens), transcript.text
        room = min(request.max_tokens, limit - read)

        if choices:
            lead = await self._write_up_to(marker, request, room) if marker else ""
            generation = await self._write(request, choices.longest, choices=choices)
            action, message = self._read_pick(generation, lead, context)
        else:
            generation = await self._write(request, room, request.sampling.stop_sequences)
            assert generation.stop
            tokens = generation.reply[:-1] if generation.stop == "eos" else generation.reply
            action, message = self.format.parse(self.format.decode(tokens), generation.stop, request, context)
        text = transcript.text[len(context) :].removesuffix(self._ending(generation))
        if goes_on:
            text = request.messages[-1]["content"] + text
        if goes_on or not chat.template.exists:
            message = assistant_message(text)
        action.usage = read, len(generation.tokens) - read
        return Reply(action, message, text)

    def _bring_up_to_date(self, request: Request, most: int) -> None:
        most, transcript = min(most, request.max_prompt or most), request.transcript
        if not request.messages:  # the prompt was given as tokens
            if len(transcript.sequences[-1].tokens) > most:
                transcript.sequences.clear()
                raise ContextFullError
            transcript.text = self.chat.decode(transcript.sequences[-1].tokens)
            return
        try:
            marked = self.chat.template.render(request.messages, request.tools)
            self.chat.require_shown(request.messages, request.tools, given=not request.turn)
        except UsageError:
            raise
        except Exception as error:
            # Once the model has written part of the conversation, the fault may be that episode's alone.
            kind = CrashError if request.turn else UsageError
            raise kind(f"the chat template refuses the messages: {error}") from error
        self.chat.advance(transcript, marked, most)

    async def _write(
        self, request: Request, room: int, stop_sequences: Sequence[str] = (), choices: Choices | None = None
    ) -> Generation:
        generation = Generation(request, self.chat, room, stop_sequences, choices, self._successors)
        await self.sampler.complete(generation)
        ending = self._ending(generation)
        request.transcript.text += self.chat.spell(generation.reply[:-1] if ending else generation.reply) + ending
        return generation

    def _ending(self, generation: Generation) -> str:
        return self.chat.spell_token(generation.tokens[-1]).lstrip(" ") if generation.stop in ("eos", "choice") else ""

    async def _write_up_to(self, marker: str, request: Request, room: int) -> str:
        """Free text that ends in `marker`, which is fed if the model stops without it."""
        transcript, start = request.transcript, len(request.transcript.text)
        generation = await self._write(request, room, [marker])
        if (
            generation.stop == "eos"
        ):  # it was sampled, so it stays to be trained, and the reply goes on in a copy without it
            kept = generation.sequence
            turns = [turn if turn == request.turn else -1 for turn in kept.turns[:-1]]
            transcript.sequences.append(TokenSequence(kept.tokens[:-1], [0] * len(turns), [0.0] * len(turns), turns))
            transcript.text = transcript.text.removesuffix(self._ending(generation))
        if generation.stop != "stop_sequence":
            for token in self.chat.encode(marker):
                transcript.sequences[-1].append(token, 0, 0.0, request.turn)
            transcript.text += marker
        return transcript.text[start:]

    def _read_pick(self, generation: Generation, lead: str, context: str) -> tuple[Action, Message]:
        """The action is the pick, and the free text that led up to it is its reasoning."""
        assert generation.choices
        request, pick = generation.request, generation.choices.options[0][1]
        if not lead:
            return Action(pick, "", "choice"), assistant_message(pick)
        read, message = self.format.parse(lead + pick, "choice", replace(request, tools=None), context)
        reasoning = f"{read.reasoning}\n{read}".rpartition(request.choices_after or "")[0].strip()
        # A pick made inside unfinished reasoning must not be dropped with it.
        return Action(pick, reasoning, "choice"), message if read else assistant_message(lead + pick)
