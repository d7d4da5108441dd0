"""An agent that is a language model: it turns each request into a draft, has a sampler fill it in, and reads it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Self

from jinja2 import TemplateError

from ..envs import Action, EnvError, UsageError
from .chat import Chat
from .draft import Choices, Draft, Sampler
from .replies import ReplyFormat
from .types import ContextFullError, Reply, Request, TokenSequence, assistant_message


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
        choices = self.chat.choices(tuple(request.choices)) if request.choices else None
        marker = request.choices_after if choices else None
        reserved = (choices.longest if choices else 0) + (len(self.chat.encode(marker)) if marker else 0)
        limit = min(request.max_context, self.max_context or request.max_context) - reserved
        self._bring_up_to_date(request, limit if choices and not marker else limit - 1)
        room = min(request.max_tokens, limit - len(request.transcript.sequences[-1].tokens))
        context, is_open = (
            request.transcript.text,
            bool(request.messages) and request.messages[-1]["role"] == "assistant",
        )

        if choices:
            lead = await self._write_up_to(marker, request, room) if marker else ""
            draft = await self._write(request, choices.longest, choices=choices)
            assert draft.choices
            pick = draft.choices.options[0][1]
            action = Action(pick, lead.removesuffix(marker or "").strip(), "choice")
            text = lead + pick
            message = assistant_message(text)
        else:
            draft = await self._write(request, room, request.sampling.stop_sequences)
            tokens = draft.reply[:-1] if draft.stop == "eos" else draft.reply
            action, message = self.format.parse(self.chat.decode(tokens), draft, "" if is_open else context)
            text = request.transcript.text[len(context) :].removesuffix(self._ending(draft))
        if is_open:
            text = request.messages[-1]["content"] + text
        if is_open or not self.chat.has_template:
            message = assistant_message(text)
        return Reply(action, message, text)

    def _bring_up_to_date(self, request: Request, most: int) -> None:
        most = min(most, request.max_prompt or most)
        if not request.messages:  # the prompt was given as tokens
            if len(request.transcript.sequences[-1].tokens) > most:
                request.transcript.sequences.clear()
                raise ContextFullError
            return
        try:
            self.chat.advance(request.transcript, request.messages, request.tools, most)
        except (TemplateError, TypeError) as error:
            # Once the model has written part of the conversation, the fault may be that episode's alone.
            raise (EnvError if request.turn else UsageError)(
                f"the chat template refuses the messages: {error}"
            ) from error

    async def _write(
        self, request: Request, room: int, stop_sequences: Sequence[str] = (), choices: Choices | None = None
    ) -> Draft:
        sequence, chat = request.transcript.sequences[-1], self.chat
        draft = Draft(request, sequence, chat.end_ids, chat.spell, room, stop_sequences, choices, self._successors)
        await self.sampler.complete(draft)
        ending = self._ending(draft)
        request.transcript.text += chat.spell(draft.reply[:-1] if ending else draft.reply) + ending
        return draft

    def _ending(self, draft: Draft) -> str:
        return self.chat.decode(draft.tokens[-1:]) if draft.stop in ("eos", "choice") else ""

    async def _write_up_to(self, marker: str, request: Request, room: int) -> str:
        """Free text that ends in `marker`, which is fed if the model stops without it."""
        transcript, start = request.transcript, len(request.transcript.text)
        draft = await self._write(request, room, [marker])
        if draft.stop == "eos":  # it was sampled, so it stays to be trained, and the reply goes on in a copy without it
            kept = draft.sequence
            turns = [turn if turn == request.turn else -1 for turn in kept.turns[:-1]]
            transcript.sequences.append(TokenSequence(kept.tokens[:-1], [0] * len(turns), [0.0] * len(turns), turns))
            transcript.text = transcript.text.removesuffix(self._ending(draft))
        if draft.stop != "stop_sequence":
            for token in self.chat.encode(marker):
                transcript.sequences[-1].append(token, 0, 0.0, request.turn)
            transcript.text += marker
        return transcript.text[start:]
