"""Where a learner's weights lie. Each rank scores its share of the groups, and their gradients are summed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from ...agents import TokenSequence
from ..algorithms.batch import Batch
from ..config.sections import OptimizerConfig
from .copies import ModelCopier
from .optimizer import Optimizer
from .ranks import Ranks
from .scoring import Scores
from .weights import Weights, load_weights

Score = Callable[[Sequence[TokenSequence]], Scores]


class Placement(Protocol):
    """Every rank has the whole batch, and calls each of these methods at the same point."""

    ranks: Ranks
    optimizer: Optimizer
    copier: ModelCopier
    replicated: list[torch.nn.Parameter]
    """The weights of which each rank has a copy."""
    sharded: bool
    """Whether every rank must take part in saving and copying, since none has the whole model."""

    def in_step(self, micro_batches: list[list[int]], score: Score) -> Iterator[list[int]]:
        """This rank's micro-batches, each once the other ranks are ready for its pass."""
        ...

    def save(self, folder: Path, write: Callable[[Any, Path], None]) -> None:
        """Have the first rank `write` the whole model."""
        ...

    def load(self, folder: Path) -> None: ...

    def share(self, batch: Batch, units: list[list[int]]) -> list[list[int]]:
        """This rank's units. A group stays together, since its episodes share tokens that are computed once."""
        by_group, group_of = defaultdict[int, list[list[int]]](list), batch.groups.tolist()
        for unit in units:
            by_group[group_of[unit[0]]].append(unit)
        groups = list(by_group.values())
        tokens = [sum(len(sequence.tokens) for sequence in episode.sequences) for episode in batch.episodes]
        mine = self.ranks.share([sum(tokens[row] for unit in group for row in unit) for group in groups])
        return [unit for index in mine for unit in groups[index]]

    def combine_gradients(self, sums: dict[str, float]) -> dict[str, float]:
        """Sum the gradients of the replicated weights over the ranks, and the metrics too."""
        reports = self.ranks.gather((sums, [weight.grad is not None for weight in self.replicated]))
        totals: Any = Counter()
        for each, _ in reports:
            totals.update(each)
        # A weight that no rank has a gradient for keeps none, so that AdamW passes over it as it would on one rank.
        for weight, *flags in zip(self.replicated, *(flags for _, flags in reports), strict=True):
            if weight.grad is None and any(flags):
                weight.grad = torch.zeros_like(weight)
        self.ranks.combine(weight.grad for weight in self.replicated if weight.grad is not None)
        return totals

    def combine_scores(self, batch: Batch) -> None:
        """Give every rank the old log-probs and values of the rows that any has scored."""
        known = torch.where(batch.scored[:, None], torch.stack([batch.old_logprobs, batch.old_values]), -math.inf)
        self.ranks.combine([known], dist.ReduceOp.MAX)
        batch.scored = known[1, :, 0] != -math.inf
        batch.old_logprobs, batch.old_values = torch.where(batch.scored[:, None], known, 0)


class Replicated(Placement):
    """Every rank has the whole model. A single process is the case of one rank."""

    sharded = False

    def __init__(self, weights: Weights, config: OptimizerConfig, ranks: Ranks) -> None:
        self.ranks, self.copier, self.replicated = ranks, ModelCopier(weights.model), list(weights.trainable.values())
        self.optimizer = Optimizer(weights.trainable, config)
        ranks.broadcast(self.replicated)

    def in_step(self, micro_batches: list[list[int]], score: Score) -> Iterator[list[int]]:
        return iter(micro_batches)

    def save(self, folder: Path, write: Callable[[Any, Path], None]) -> None:
        write(self.copier.model, folder)

    def load(self, folder: Path) -> None:
        load_weights(self.copier.model, folder)
