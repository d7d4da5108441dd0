"""A reply while it is being written: what may come next, and when it ends. Every sampler fills in generations."""

import random
from collections.abc import Callable, Sequence
from typing import Protocol

from ...envs import Stop
from ..chat.chat import Chat
from ..chat.choices import Choices
from ..types import Request


class Generation:
    """Appends one reply to the request's last sequence. Forced tokens are appended at once, for samplers to feed."""

    def __init__(
        self,
        request: Request,
        chat: Chat,
        max_tokens: int,
        stop_sequences: Sequence[str] = (),
        choices: Choices | None = None,
        successors: Callable[[int], tuple[int, ...] | None] | None = None,
    ) -> None:
        self.request, self.sequence = request, request.transcript.sequences[-1]
        self.tokens, self.end_ids = self.sequence.tokens, chat.end_ids
        self.max_tokens, self.stop_sequences, self.choices = max_tokens, stop_sequences, choices
        self.start = len(self.tokens)
        self.random = random.Random(f"{request.seed} {choices is None}")
        self.stop: Stop | None = None
        self.legal: tuple[int, ...] | None = None
        """The tokens that may be sampled next; None is all."""
        self.free = not (choices or successors)
        """Whether `legal` stays None."""
        self._chat, self._successors = chat, successors
        self._tail = max((len(stop.encode(errors="replace")) for stop in stop_sequences), default=0)
        # Only a token that holds one of these, or part of a character, can complete a stop sequence.
        self._finals = {stop[-1] for stop in stop_sequences} | {"\ufffd"}
        self._feed_forced()

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.start :]

    def accept(self, token: int, logprob: float) -> None:
        """Take a sampled token."""
        if self.legal is not None:
            self.sequence.legal[len(self.tokens)] = self.legal
        self._append(token, 1, logprob)
        self._feed_forced()

    def _feed_forced(self) -> None:
        while not self.stop:
            if self.choices:
                self.legal = self.choices.legal
            elif self._successors:
                self.legal = self._successors(self.tokens[-1])
            if not self.legal or len(self.legal) > 1:
                return
            self._append(min(self.legal), 0, 0.0)

    def _append(self, token: int, sampled: int, logprob: float) -> None:
        self.sequence.append(token, sampled, logprob, self.request.turn)
        if self.choices:
            self.choices = self.choices.after(token)
            self.stop = None if self.choices.legal else "choice"
        elif token in self.end_ids:
            self.stop = "eos"
        elif self._tail and self._completes_stop_sequence():
            self.stop = "stop_sequence"
        elif len(self.tokens) - self.start >= self.max_tokens:
            self.stop = "length"

    def _completes_stop_sequence(self) -> bool:
        if self._finals.isdisjoint(self._chat.spell_token(self.tokens[-1]) or "\ufffd"):
            return False
        tail = self._chat.spell(self.tokens[max(self.start, len(self.tokens) - self._tail) :])
        return any(stop in tail for stop in self.stop_sequences)


class Sampler(Protocol):
    """Whatever fills in generations. It is entered for each rollout, and starts from the current weights."""

    def __enter__(self) -> object: ...

    def __exit__(self, *error: object) -> None: ...

    async def complete(self, generation: Generation) -> None:
        """Sample until `generation.stop` is set."""
        ...
