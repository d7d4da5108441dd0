"""Learning on several ranks: each scores its share of the groups, and gradients are summed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .batch import Batch
from .config import AlgorithmConfig, TrainConfig
from .learner import Learner
from .memory import MemoryLearner
from .ranks import Ranks


def learner_for(agent: Any, config: TrainConfig, ranks: Ranks) -> Learner:
    if ranks.count == 1:
        return (MemoryLearner if config.memory else Learner)(agent, config)
    if not config.shard:
        return (ParallelMemoryLearner if config.memory else ParallelLearner)(agent, config, ranks)
    from .shards import ShardedLearner

    return ShardedLearner(agent, config, ranks)


class ParallelLearner(Learner):
    """Every rank has the whole batch and the whole model. After each pass they agree on both again."""

    def __init__(self, agent: Any, config: TrainConfig, ranks: Ranks) -> None:
        super().__init__(agent, config)
        self.ranks = ranks
        self.replicated: list[nn.Parameter] = list(self.weights.trainable.values())
        """The weights of which each rank has a copy."""
        with torch.no_grad(), ranks.in_touch():  # A model that each process made for itself may differ between them.
            for weight in self.replicated:
                dist.broadcast(weight, 0)

    def micro_batches(self, batch: Batch, units: list[list[int]]) -> Iterator[tuple[list[int], Batch]]:
        """This rank's share. A group stays together, since its episodes share tokens that are computed once."""
        by_group, group_of = defaultdict[int, list[list[int]]](list), batch.groups.tolist()
        for unit in units:
            by_group[group_of[unit[0]]].append(unit)
        groups = list(by_group.values())
        tokens = [sum(len(sequence.tokens) for sequence in episode.sequences) for episode in batch.episodes]
        mine = self.ranks.share([sum(tokens[row] for unit in group for row in unit) for group in groups])
        return super().micro_batches(batch, [unit for index in mine for unit in groups[index]])

    def _consult_reference(self, batch: Batch, rows: Sequence[int]) -> None:
        super()._consult_reference(batch, rows)
        self.ranks.combine([batch.ref_logprobs])

    def _remember(self, batch: Batch, rows: Sequence[int], config: AlgorithmConfig) -> None:
        super()._remember(batch, rows, config)
        self._share_scores(batch)

    def _accumulate(self, batch: Batch, rows: list[int], size: int, config: AlgorithmConfig, sums: Any) -> None:
        own: Counter[str] = Counter()
        super()._accumulate(batch, rows, size, config, own)
        self._share_scores(batch)
        has_gradient = [weight.grad is not None for weight in self.replicated]
        reports = self.ranks.gather(({name: float(total) for name, total in own.items()}, has_gradient))
        for totals, _ in reports:
            sums.update(totals)
        # A weight that no rank has a gradient for keeps none, so that AdamW passes over it as it would on one rank.
        for weight, *flags in zip(self.replicated, *(flags for _, flags in reports), strict=True):
            if weight.grad is None and any(flags):
                weight.grad = torch.zeros_like(weight)
        self.ranks.combine(weight.grad for weight in self.replicated if weight.grad is not None)

    def _share_scores(self, batch: Batch) -> None:
        """Give every rank the old log-probs and values of the rows that any has scored."""
        known = torch.where(batch.scored[:, None], torch.stack([batch.old_logprobs, batch.old_values]), -math.inf)
        self.ranks.combine([known], dist.ReduceOp.MAX)
        batch.scored = known[1, :, 0] != -math.inf
        batch.old_logprobs, batch.old_values = torch.where(batch.scored[:, None], known, 0)


class ParallelMemoryLearner(MemoryLearner, ParallelLearner):
    """A latent memory, trained on several ranks."""
