"""Where latents go and what they are, for the sampler and the scorer alike.

Latents are a function of all that comes before them. So each distinct insertion gets negative ids of its own, which
stand among the tokens, and the prefix cache and the tree share them by content as they share tokens.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, takewhile
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..chat.chat import Chat
from ..model.network import Network
from ..types import Decision, InsertKind, TokenSequence
from .config import MemoryConfig
from .parts import Weaver

_STRIDE = 512
"""Ids for each insertion: the first half for latents, the second for the queries that make them."""


class Points:
    """The insertion points of replies."""

    def __init__(self, config: MemoryConfig, chat: Chat) -> None:
        self.most, delimiters = config.max_inference_aug_num, tuple(config.delimiters)
        self.lengths = {"prompt": config.prompt_latents_len, "inference": config.inference_latents_len}
        self._ends_clause = lru_cache(None)(lambda token: chat.spell_token(token).endswith(delimiters))

    def first(self, sequence: TokenSequence, turn: int, start: int, last: int) -> tuple[int, InsertKind] | None:
        """The first point of `turn`'s reply from `start` to `last`, which may be the token that is yet to come."""
        turns = sequence.turns
        for at in range(max(start, 1), last + 1):
            if at < len(turns) and turns[at] != turn:
                continue
            if turns[at - 1] != turn:
                return at, "prompt"
            if self._ends_clause(sequence.tokens[at - 1]) and self._inside_reply(sequence) < self.most:
                return at, "inference"
        return None

    def _inside_reply(self, sequence: TokenSequence) -> int:
        latest = takewhile(lambda decision: decision.latents != "prompt", reversed(sequence.decisions))
        return sum(decision.inserted for decision in latest)

    def taken(self, sequence: TokenSequence) -> int:
        """How many positions a sequence's latents take."""
        return sum(self.lengths[decision.latents] for decision in sequence.decisions if decision.inserted)

    def planned(self, sequence: TokenSequence, limit: int | None) -> TokenSequence:
        """A sequence that was written without memory, with latents at every point while `limit` positions allow."""
        sequence, start = copy.copy(sequence), 0
        sequence.decisions, room = [], (limit or 1 << 31) - len(sequence.tokens)
        for turn, last in {sequence.turns[at]: at for at, sampled in enumerate(sequence.mask) if sampled}.items():
            while point := self.first(sequence, turn, start, last):
                room, start = room - self.lengths[point[1]], point[0] + 1
                sequence.decisions.append(Decision(*point, inserted=room >= 0))
            start = last + 1
        return sequence


@dataclass(eq=False)
class Insertion:
    kind: InsertKind
    at: int
    """How many tokens and latents come before it."""
    ids: list[int]
    queries: list[int]
    latents: dict[int, Tensor] = field(default_factory=dict)
    """By their place in the insertion, as the weaver gives them."""

    @property
    def end(self) -> int:
        return self.at + len(self.ids)

    @property
    def ready(self) -> bool:
        return len(self.latents) == len(self.ids)


@dataclass
class Woven:
    """A sequence as the reasoner reads it."""

    ids: list[int] = field(default_factory=list)
    insertions: list[Insertion] = field(default_factory=list)
    tokens: int = 0
    decisions: int = 0
    """How many of the sequence's tokens and decisions it holds."""


class LatentStore:
    """The insertions of one set of weights. Each lives as long as a `Woven` holds it."""

    def __init__(self, weaver: Weaver, reasoner: Network) -> None:
        self.weaver, self._table = weaver, reasoner.model.get_input_embeddings()
        self._queries = {kind: queries().unbind() for kind, queries in weaver.queries.items()}
        self._device, self._numbers = reasoner.device, count()
        self._by_number = WeakValueDictionary[int, Insertion]()
        self._by_content = WeakValueDictionary[tuple[Any, ...], Insertion]()

    def weave(self, woven: Woven, tokens: list[int], decisions: list[Decision]) -> Woven:
        """Bring `woven` up to a sequence's tokens and decisions so far."""
        for decision in decisions[woven.decisions :]:
            if decision.inserted:
                woven.ids += tokens[woven.tokens : decision.at]
                woven.insertions.append(insertion := self._insertion(woven, decision.latents))
                woven.ids += insertion.ids
                woven.tokens = decision.at
        woven.ids += tokens[woven.tokens :]
        woven.tokens, woven.decisions = len(tokens), len(decisions)
        return woven

    def _insertion(self, woven: Woven, kind: InsertKind) -> Insertion:
        # The last insertion's ids stand for all that came before it.
        content = (kind, *woven.ids[woven.insertions[-1].at if woven.insertions else 0 :])
        if (insertion := self._by_content.get(content)) is None:
            number = next(self._numbers)
            ids = [~(number * _STRIDE + place) for place in range(len(self._queries[kind]))]
            insertion = Insertion(kind, len(woven.ids), ids, [each - _STRIDE // 2 for each in ids])
            self._by_content[content] = self._by_number[number] = insertion
        return insertion

    def _find(self, ids: Sequence[int], queries: bool) -> list[tuple[int, Insertion, int]]:
        """For each latent among `ids`, or each query: its row, its insertion, and its place in that."""
        found = [(row, *divmod(~each, _STRIDE)) for row, each in enumerate(ids) if each < 0]
        half = _STRIDE // 2
        return [(row, self._by_number[number], at % half) for row, number, at in found if (at >= half) == queries]

    def reasoner_inputs(self, ids: Sequence[int]) -> Tensor:
        """The embeddings of tokens and latents.  -> [T, H] in float32"""
        inputs = self._table(torch.tensor(ids, device=self._device).clamp_min(0)).float()
        return _with_rows(inputs, {row: insertion.latents[at] for row, insertion, at in self._find(ids, False)})

    def weaver_inputs(self, ids: Sequence[int]) -> Tensor:
        """Those mapped to the weaver's width, and the queries.  -> [T, W] in float32"""
        queries = {row: self._queries[insertion.kind][at] for row, insertion, at in self._find(ids, True)}
        return _with_rows(self.weaver.inward(self.reasoner_inputs(ids)), queries)

    def query_rows(self, ids: Sequence[int]) -> list[int]:
        return [row for row, _, _ in self._find(ids, True)]

    def keep(self, queries: Sequence[int], states: Tensor) -> None:
        """Turn the weaver's final states [N, W] at N queries into their latents."""
        latents = self.weaver.outward(states.float()).unbind()
        for row, insertion, at in self._find(queries, True):
            insertion.latents[at] = latents[row]


def _with_rows(inputs: Tensor, rows: dict[int, Tensor]) -> Tensor:
    if not rows:
        return inputs
    return inputs.index_copy(0, torch.tensor(list(rows), device=inputs.device), torch.stack(list(rows.values())))
