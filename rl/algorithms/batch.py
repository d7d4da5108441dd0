"""The training batch, which advantages and losses work on.

A row is one episode's sampled tokens, joined across its turns and sequences. Prompts and observations are not in it,
so their length changes no return. B is the number of episodes, T the most sampled tokens, K the most turns.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import compress
from typing import Any, Self

import torch
from torch import Tensor

from ...interactions import Episode, token_rewards
from ...interactions.episode import group_of


@dataclass
class Batch:
    """Every tensor has a row for each episode. Padding is 0."""

    episodes: list[Episode]
    temperature: float
    """That of the distribution which was sampled, and is scored."""
    mask: Tensor
    """[B,T] bool: the tokens that are learned from."""
    lengths: Tensor
    """[B] how many tokens were sampled."""
    actions: Tensor
    """[B,T] token ids."""
    turns: Tensor
    """[B,T] the turn of each token."""
    rewards: Tensor
    """[B,T] a turn's reward, on its last token."""
    turn_rewards: Tensor
    """[B,K] the same rewards by turn; it also holds those of an episode that sampled no token."""
    states: Tensor
    """[B,K] equal where turns were played from the same state; -1 past the last turn."""
    groups: Tensor
    """[B] equal for the episodes of a group, and below B."""
    expert_mask: Tensor
    """[B] bool: rows that were read as data, not sampled. They have no `rollout_logprobs` and no advantage."""
    rollout_logprobs: Tensor
    """[B,T] as the sampler recorded them; NaN where it gave none."""
    old_logprobs: Tensor
    """[B,T] under the policy as it was before this step's first update."""
    scored: Tensor
    """[B] bool: the rows whose `old_logprobs` are known."""
    ref_logprobs: Tensor
    """[B,T] under the reference model, where there is one."""
    old_values: Tensor
    """[B,T] the value head's estimates before this step's first update, where there is one."""
    baselines: Tensor
    """[B] the reward of greedy play on the same task, for remax."""
    advantages: Tensor
    """[B,T]"""
    returns: Tensor
    """[B,T] the value head's targets."""
    weights: Tensor
    """[B,T] each token's part in its optimizer step, so that a loss adds up over micro-batches. See `weighed`."""
    shares: Tensor
    """[B] the part of that step's denominator which comes from rows of this one's kind, expert or not."""

    @classmethod
    def of(cls, episodes: Sequence[Episode], experts: Sequence[Episode] = ()) -> Self:
        """The batch of these episodes: first the sampled ones, as `settled` gives them, then those read as data."""
        rows = [*episodes, *experts]
        lengths = torch.tensor([sum(sum(sequence.mask) for sequence in row.sequences) for row in rows])
        mask = torch.arange(max(1, int(lengths.max()))) < lengths[:, None]

        def padded(values: Iterable[Sequence[Any]], dtype: torch.dtype) -> Tensor:
            picked = (compress(each, sequence.mask) for each, sequence in zip(values, sequences, strict=True))
            return spread(torch.tensor([value for each in picked for value in each], dtype=dtype), mask)

        sequences = [sequence for row in rows for sequence in row.sequences]
        turn_rewards, states = _by_turn(rows)
        rewards = padded((each for row in rows for each in token_rewards(row)), torch.float64)
        for index, row in enumerate(rows):
            if len(row.turns) == 1 and (given := row.turns[0].info.get("token_rewards")):
                given = given[: lengths[index]]
                rewards[index] = 0
                rewards[index, : len(given)] = torch.tensor(given)
        # What no token accounts for, such as a score for the whole episode, goes to the last one.
        rest = (turn_rewards.sum(1) - rewards.sum(1)) * (lengths > 0)
        rewards[torch.arange(len(rows)), (lengths - 1).clamp(min=0)] += rest
        blank = ("old_logprobs", "ref_logprobs", "old_values", "advantages", "returns", "weights")
        return cls(
            episodes=rows,
            temperature=rows[0].temperature or 1.0,
            mask=mask,
            lengths=lengths,
            actions=padded((sequence.tokens for sequence in sequences), torch.long),
            turns=padded((sequence.turns for sequence in sequences), torch.long).clamp(0, states.shape[1] - 1),
            rewards=rewards,
            turn_rewards=turn_rewards,
            states=states,
            groups=_numbered([*map(group_of, episodes), *range(len(experts))]),
            expert_mask=torch.arange(len(rows)) >= len(episodes),
            rollout_logprobs=padded((sequence.logprobs for sequence in sequences), torch.float32),
            scored=torch.zeros(len(rows), dtype=torch.bool),
            baselines=torch.zeros(len(rows), dtype=torch.float64),
            shares=torch.ones(len(rows)),
            **{name: torch.zeros(mask.shape) for name in blank},
        )

    def __len__(self) -> int:
        return len(self.episodes)

    @property
    def played(self) -> list[Episode]:
        """The episodes that were sampled, not read as data."""
        return list(compress(self.episodes, (~self.expert_mask).tolist()))

    @property
    def episode_rewards(self) -> Tensor:
        """[B] each episode's total reward."""
        return self.turn_rewards.sum(1)

    @property
    def sampled(self) -> Tensor:
        """[B,T] bool: every sampled token, including any that `mask` leaves out."""
        return torch.arange(self.mask.shape[1], device=self.mask.device) < self.lengths[:, None]

    def take(self, rows: Sequence[int], device: torch.device | None = None) -> Self:
        """A copy of these rows."""
        index = torch.tensor(rows, dtype=torch.long)
        tensors = {part.name: getattr(self, part.name)[index].to(device) for part in fields(self)[2:]}
        return replace(self, episodes=[self.episodes[row] for row in rows], **tensors)

    def add_rewards(self, rewards: Tensor) -> None:
        """Add [B,T] rewards to their tokens, and so to their turns and episodes."""
        rewards = (rewards * self.sampled).to(self.rewards.dtype)
        self.rewards = self.rewards + rewards
        self.turn_rewards = self.turn_rewards.scatter_add(1, self.turns, rewards)

    def scale_rewards(self, factors: Tensor) -> None:
        """Multiply each episode's rewards by its factor.  [B]"""
        self.rewards, self.turn_rewards = self.rewards * factors[:, None], self.turn_rewards * factors[:, None]

    def weighed(self, mode: str, normalizer: float) -> Self:
        """This batch as one optimizer step, in which `(weights * x).sum()` aggregates token losses x by `mode`."""
        mask = self.mask.to(self.weights.dtype)
        tokens = mask.sum(1)
        counted = tokens if mode == "token-mean" else (tokens > 0).to(mask.dtype)
        total = counted.sum().clamp(min=1)
        if mode == "seq-mean-token-mean":
            mask = mask / tokens.clamp(min=1)[:, None]
        if mode == "seq-mean-token-sum-norm":
            return replace(self, weights=mask / normalizer)
        experts = counted[self.expert_mask].sum() / total
        return replace(self, weights=mask / total, shares=torch.where(self.expert_mask, experts, 1 - experts))


@dataclass
class Prediction:
    """What the model now says of a batch's tokens. It carries gradients."""

    logprobs: Tensor
    """[B,T]"""
    entropy: Tensor
    """[B,T], computed only when `entropy_coef` is set."""
    heads: dict[str, Tensor]
    """[B,T,...] the outputs of the algorithm's heads, such as `values`."""


def spread(values: Tensor, mask: Tensor) -> Tensor:
    """Lay values out where the mask is set, row by row, and 0 elsewhere.  [N,...], [B,T] -> [B,T,...]"""
    return values.new_zeros(*mask.shape, *values.shape[1:]).index_put((mask,), values)


def _numbered(keys: Iterable[Hashable]) -> Tensor:
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(key, len(numbers)) for key in keys], dtype=torch.long)


def _by_turn(episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
    """Rewards and states by turn. An episode's own `reward` wins over its turns': its last makes up the difference."""
    counts = torch.tensor([len(episode.turns) for episode in episodes])
    played = torch.arange(max(1, int(counts.max()))) < counts[:, None]
    turns = [turn for episode in episodes for turn in episode.turns]
    rewards = spread(torch.tensor([turn.reward for turn in turns], dtype=torch.float64), played)
    totals = torch.tensor([episode.reward or 0.0 for episode in episodes], dtype=torch.float64)
    rewards[torch.arange(len(episodes)), (counts - 1).clamp(min=0)] += totals - rewards.sum(1)
    return rewards, spread(_numbered(turn.state for turn in turns) + 1, played) - 1
