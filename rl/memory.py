"""Training with latent memory: scorers that replay the recorded insertions, and the learner that uses them.

The weaver reads only embeddings, never the reasoner's states. So it runs first, in waves: the first insertion of every
sequence, then the second, each wave reading the keys of those before. The reasoner then runs once, over its tree.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..agents import TokenSequence
from ..agents.attention import ATTENTION, Attend, Run, run_flat
from ..agents.memory.agent import MemoryAgent
from ..agents.memory.loom import Insertion, Loom, Woven, embedded
from ..agents.network import Network
from ..agents.tree import Tree, attention_for
from ..interactions import Episode
from .batch import Batch
from .config import AlgorithmConfig, TrainConfig
from .heads import heads_for
from .learner import Learner
from .scoring import Scorer, Scores, States
from .weights import Weights, frozen_copy

Keys = dict[int, tuple[Tensor, Tensor]]
"""For each layer, the keys and values of one wave."""


class WeaverScorer(Scorer):
    """Scores the text, with gradients for the weaver. `model=` takes another `Memory`."""

    agent: MemoryAgent  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(self, agent: MemoryAgent, token_budget: int | None = None) -> None:
        super().__init__(agent, token_budget)
        self._memory = agent.memory
        """The one that is being scored."""
        if token_budget is None:  # the weaver keeps the activations of each token too, and of as many queries
            self._most_kept //= 3
            self.token_budget = min(self.token_budget, self._most_kept)

    def split(self, units: Sequence[Sequence[TokenSequence]]) -> list[list[int]]:
        with torch.no_grad():
            loom = Loom(self.agent.memory.weaver, self.agent.network())
        woven = [[self._woven(loom, each) for each in unit if 1 in each.mask] for unit in units]
        return super().split([[sequence for _, sequence in unit] for unit in woven])

    def __call__(self, *arguments: Any, model: Any = None, **options: Any) -> Scores:
        self._memory = model or self.agent.memory
        return super().__call__(*arguments, **options)

    def _woven(self, loom: Loom, sequence: TokenSequence) -> tuple[Woven, TokenSequence]:
        """A sequence up to its last sampled token, with latents among its tokens and its mask."""
        if not sequence.decisions:
            sequence = self.agent.points.planned(sequence, self.agent.max_context)
        end = len(sequence.mask) - sequence.mask[::-1].index(1)
        woven = loom.weave(Woven(), sequence.tokens[:end], [each for each in sequence.decisions if each.at < end])
        mask = iter(sequence.mask)
        return woven, TokenSequence(woven.ids, [each >= 0 and next(mask) for each in woven.ids])

    def _tree_states(self, network: Network, sequences: list[TokenSequence], places: list[np.ndarray]) -> States:
        loom = Loom(self._memory.weaver, network)
        woven, sequences = map(list, zip(*(self._woven(loom, each) for each in sequences), strict=True))
        self._make_latents(loom, woven)
        network = embedded(network, lambda ids: loom.reasoner_inputs(ids.tolist()))
        return super()._tree_states(network, sequences, [np.flatnonzero(each.mask) for each in sequences])

    def _make_latents(self, loom: Loom, sequences: list[Woven]) -> None:
        # Each distinct insertion, with the one before it and what the weaver has yet to read: from that one's latents.
        waves: dict[int, dict[Insertion, tuple[Insertion | None, list[int]]]] = defaultdict(dict)
        for woven in sequences:
            for depth, (before, insertion) in enumerate(zip([None, *woven.insertions], woven.insertions, strict=False)):
                waves[depth][insertion] = (
                    before,
                    woven.ids[before.at if before else 0 : insertion.at] + insertion.queries,
                )
        trees = [Tree.pack([ids for _, ids in wave.values()]) for wave in waves.values()]
        host = self.agent.hosts["weaver"]
        network = Network(loom.weaver.lm, host.dtype, host.traits, ATTENTION)
        self._save_memory_if_over(network, sum(len(tree.tokens) for tree in trees))
        network = embedded(network, lambda ids: loom.weaver_inputs(ids.tolist()))

        keys: list[Keys] = []
        slots: dict[Insertion | None, np.ndarray] = {None: np.empty(0, np.int64)}  # of all that comes before each
        offset = 0
        for wave, tree in zip(waves.values(), trees, strict=True):
            roots = {ids[0]: slots[before] for before, ids in wave.values()}
            runs = [Run(np.append(roots[tree.tokens[run.slots[0]]], offset + run.slots), run.new) for run in tree.runs]
            for (insertion, (before, _)), path in zip(wave.items(), tree.paths, strict=True):
                slots[insertion] = np.append(slots[before], offset + path[: -len(insertion.queries)])
            keys.append({})
            attend: Any = partial(_attend, attention_for(runs, network), keys[:])
            hidden = run_flat(network, tree.tokens, runs, attend)
            rows, offset = loom.query_rows(tree.tokens), offset + len(tree.tokens)
            loom.keep([tree.tokens[row] for row in rows], hidden[rows])


def _attend(attention: Attend, waves: list[Keys], layer: int, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    waves[-1].setdefault(layer, (k, v))  # a layer may be run again for the backward pass
    keys, values = zip(*(wave[layer] for wave in waves[:-1]), (k, v), strict=True)
    return attention(layer, q, torch.cat(keys), torch.cat(values), *rest)


class TriggerScorer(Scorer):
    """Scores the decisions of sequences that went through `decisions_as_actions`."""

    agent: MemoryAgent  # pyright: ignore[reportIncompatibleVariableOverride]

    def __call__(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, entropy: bool = False, model: Any = None
    ) -> Scores:
        trigger: Any = (model or self.agent.memory).trigger
        if not (sequences := [sequence for sequence in sequences if 1 in sequence.mask]):
            return super().__call__([], entropy=entropy)
        network = self.agent.hosts["trigger"].network(trigger.lm)
        states, nodes = self._tree_states(network, sequences, [np.flatnonzero(each.mask) for each in sequences])
        hidden = states.float()[torch.from_numpy(nodes)]
        policy = torch.distributions.Categorical(
            logits=trigger.head(hidden) / (temperature or 1.0), validate_args=False
        )
        picks = [each.inserted for sequence in sequences for each in sequence.decisions if each.logprob is not None]
        return Scores(policy.log_prob(torch.tensor(picks, device=hidden.device)), policy.entropy(), hidden)


def decisions_as_actions(episode: Episode) -> Episode:
    """An episode in which the trigger's decisions take the place of the sampled tokens, each at its next token."""
    sequences = []
    for sequence in episode.sequences:
        mask, logprobs = [0] * len(sequence.tokens), [0.0] * len(sequence.tokens)
        for decision in sequence.decisions:
            if decision.logprob is not None:
                mask[decision.at], logprobs[decision.at] = 1, decision.logprob
        sequences.append(replace(sequence, mask=mask, logprobs=logprobs, legal={}))
    return replace(episode, sequences=sequences)


class MemoryLearner(Learner):
    """Trains one part of a memory. The reasoner is in no optimizer and no checkpoint."""

    def _prepare(self, config: TrainConfig) -> tuple[Weights, Scorer]:
        agent, self._settings, self._seed = self.agent, self.agent.memory_config, config.seed
        reference = frozen_copy(agent.memory, torch.float32) if config.algorithm.use_reference else None
        heads = heads_for(agent.model, config.algorithm, config.seed)
        scorer = WeaverScorer if self._settings.train == "weaver" else TriggerScorer
        return Weights(agent.memory, heads, reference), scorer(agent, config.token_budget)

    def review(self, batch: Batch, config: AlgorithmConfig) -> Batch:
        if self._settings.train == "trigger":
            batch = replace(Batch.of([*map(decisions_as_actions, batch.episodes)]), baselines=batch.baselines)
        return super().review(batch, config)

    def update(self, batch: Batch, config: AlgorithmConfig, *arguments: Any, **options: Any) -> dict[str, float]:
        if self._settings.max_prompt_aug_num:
            self._keep_some_turns(batch, self._settings.max_prompt_aug_num)
        stats = super().update(batch, config, *arguments, **options)
        sequences = (sequence for episode in batch.episodes for sequence in episode.sequences)
        if taken := [decision.inserted for sequence in sequences for decision in sequence.decisions]:
            stats |= {"memory/insertions": sum(taken) / len(batch), "memory/inserted": sum(taken) / len(taken)}
        return stats

    def _keep_some_turns(self, batch: Batch, most: int) -> None:
        for row, episode in enumerate(batch.episodes):
            if len(turns := batch.turns[row, batch.mask[row]].unique().tolist()) > most:
                # Seeded by the episode, not by its row, which depends on the number of ranks.
                name = f"{self._seed} {self.agent.version} {episode.id} {hash(tuple(episode.sequences[0].tokens))}"
                batch.mask[row] &= torch.isin(batch.turns[row], torch.tensor(random.Random(name).sample(turns, most)))

    def _load_weights(self, folder: Path) -> None:
        self.weights.model.load(folder)
