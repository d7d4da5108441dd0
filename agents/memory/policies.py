"""The weaver and the trigger as policies that a learner can train. Both replay the recorded insertions.

The weaver reads only embeddings, never the reasoner's states. So it runs first, in waves: the first insertion of every
sequence, then the second, each wave reading the keys of those before. The reasoner then runs once, over its tree.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.attention import Attend, Segment
from ..model.network import Network, token_scores
from ..model.policy import Fit, Policy
from ..model.tree import Tree
from ..model_agent import ModelAgent
from ..types import TokenSequence
from .insertions import Insertion, LatentStore, Points, Woven
from .parts import Memory

Keys = dict[int, tuple[Tensor, Tensor]]
"""For each layer, the keys and values of one wave."""


class _MemoryPolicy(Policy):
    """The reasoner is in no optimizer and no checkpoint. A reference is another `Memory`."""

    def __init__(self, network: Callable[[Any], Network], memory: Memory) -> None:
        super().__init__(network)
        self.added = self._memory = memory
        self.most_turns = memory.config.max_prompt_aug_num

    def metrics(self, episodes: Sequence[Sequence[TokenSequence]]) -> dict[str, float]:
        taken = [each.inserted for episode in episodes for sequence in episode for each in sequence.decisions]
        if not taken:
            return {}
        return {"memory/insertions": sum(taken) / len(episodes), "memory/inserted": sum(taken) / len(taken)}


class WeaverPolicy(_MemoryPolicy):
    """Its actions are the sampled tokens, whose gradients reach the weaver through the latents."""

    activations = 3  # The weaver keeps those of each token too, and of as many queries.

    def __init__(
        self, reasoner: Callable[[Any], Network], memory: Memory, host: ModelAgent, points: Points, limit: int | None
    ) -> None:
        super().__init__(reasoner, memory)
        self._host, self._points, self._limit = host, points, limit

    @torch.no_grad()
    def with_inserts(self, units: Sequence[Sequence[TokenSequence]]) -> Sequence[Sequence[TokenSequence]]:
        store = LatentStore(self._memory.weaver, self.network(None))
        woven = [[self._woven(store, each) for each in unit if 1 in each.mask] for unit in units]
        return [[sequence for _, sequence in unit] for unit in woven]

    def read(self, sequences: list[TokenSequence], reference: Any, fit: Fit) -> tuple[Network, list[TokenSequence]]:
        network = self.network(None)
        store = LatentStore((reference or self._memory).weaver, network)
        woven, sequences = map(list, zip(*(self._woven(store, each) for each in sequences), strict=True))
        self._make_latents(store, woven, fit)
        # The default holds `woven`, without which the store would forget its insertions.
        return network.with_inputs(lambda ids, _=woven: store.reasoner_inputs(ids.tolist())), sequences

    def _woven(self, store: LatentStore, sequence: TokenSequence) -> tuple[Woven, TokenSequence]:
        """A sequence up to its last sampled token, with latents among its tokens and its mask."""
        if not sequence.decisions:
            sequence = self._points.planned(sequence, self._limit)
        end = len(sequence.mask) - sequence.mask[::-1].index(1)
        woven = store.weave(Woven(), sequence.tokens[:end], [each for each in sequence.decisions if each.at < end])
        mask = iter(sequence.mask)
        return woven, TokenSequence(woven.ids, [each >= 0 and next(mask) for each in woven.ids])

    def _make_latents(self, store: LatentStore, sequences: list[Woven], fit: Fit) -> None:
        # Each distinct insertion, with the one before it and what the weaver has yet to read: from that one's latents.
        waves: dict[int, dict[Insertion, tuple[Insertion | None, list[int]]]] = defaultdict(dict)
        for woven in sequences:
            for depth, (before, insertion) in enumerate(zip([None, *woven.insertions], woven.insertions, strict=False)):
                waves[depth][insertion] = (
                    before,
                    woven.ids[before.at if before else 0 : insertion.at] + insertion.queries,
                )
        trees = [Tree.pack([ids for _, ids in wave.values()]) for wave in waves.values()]
        network = Network(store.weaver.lm, self._host.dtype, self._host.traits, self._host.kernels)
        fit(network, sum(len(tree.tokens) for tree in trees))
        network = network.with_inputs(lambda ids: store.weaver_inputs(ids.tolist()))

        keys: list[Keys] = []
        slots: dict[Insertion | None, np.ndarray] = {None: np.empty(0, np.int64)}  # of all that comes before each
        offset = 0
        for wave, tree in zip(waves.values(), trees, strict=True):
            roots = {ids[0]: slots[before] for before, ids in wave.values()}
            segments = [
                Segment(np.append(roots[tree.tokens[segment.slots[0]]], offset + segment.slots), segment.new)
                for segment in tree.segments
            ]
            for (insertion, (before, _)), path in zip(wave.items(), tree.paths, strict=True):
                slots[insertion] = np.append(slots[before], offset + path[: -len(insertion.queries)])
            keys.append({})
            attend: Any = partial(_attend, network.kernels.attention(network, segments), keys[:])
            hidden = network.flat(tree.tokens, segments, attend)
            rows, offset = store.query_rows(tree.tokens), offset + len(tree.tokens)
            store.keep([tree.tokens[row] for row in rows], hidden[rows])


def _attend(attention: Attend, waves: list[Keys], layer: int, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    waves[-1].setdefault(layer, (k, v))  # a layer may be run again for the backward pass
    keys, values = zip(*(wave[layer] for wave in waves[:-1]), (k, v), strict=True)
    return attention(layer, q, torch.cat(keys), torch.cat(values), *rest)


class TriggerPolicy(_MemoryPolicy):
    """Its actions are the trigger's decisions, each standing at the token that follows it."""

    def __init__(self, network: Callable[[Any], Network], memory: Memory) -> None:
        super().__init__(network, memory)
        self.actions, self.head = _decisions_as_actions, partial(_decision_scores, memory)

    def read(self, sequences: list[TokenSequence], reference: Any, fit: Fit) -> tuple[Network, list[TokenSequence]]:
        trigger: Any = (reference or self._memory).trigger
        return self.network(trigger.lm), sequences


def _decisions_as_actions(sequence: TokenSequence) -> TokenSequence:
    mask, logprobs = [0] * len(sequence.tokens), [0.0] * len(sequence.tokens)
    for decision in sequence.decisions:
        if decision.logprob is not None:
            mask[decision.at], logprobs[decision.at] = 1, decision.logprob
    return replace(sequence, mask=mask, logprobs=logprobs, legal={})


def _decision_scores(
    memory: Any, hidden: Tensor, sequences: Sequence[TokenSequence], temperature: float, reference: Any
) -> Tensor:
    picks = [each.inserted for sequence in sequences for each in sequence.decisions if each.logprob is not None]
    rows, columns = torch.tensor([range(len(picks)), picks], device=hidden.device)
    return token_scores((reference or memory).trigger.head(hidden), rows, columns, temperature, True)
