"""From the environment's rewards to a batch's advantages, by way of clipping, scaling, length and KL penalties.

Episode files and `reward/mean` keep the environment's own rewards.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...envs import UsageError
from ...interactions.endings import capped
from ..registry import ADVANTAGES
from .batch import Batch
from .config import AlgorithmConfig
from .losses import kl


@dataclass(frozen=True)
class Moments:
    """The mean and sample standard deviation of all scores so far."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared distances from the mean."""

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else 1.0

    def including(self, scores: Tensor) -> Moments:
        count, mean = self.count + len(scores), float(scores.mean())
        shift = mean - self.mean
        squares = self.squares + float(((scores - mean) ** 2).sum()) + shift**2 * self.count * len(scores) / count
        return Moments(count, self.mean + shift * len(scores) / count, squares)


def estimate_advantages(batch: Batch, config: AlgorithmConfig, moments: Moments, reply_limit: int) -> Moments:
    """Fill in the advantages of a whole step, in which expert rows take no part. Returns the new moments."""
    rows = (~batch.expert_mask).nonzero()[:, 0].tolist()
    played = batch.take(rows)
    moments = scale_rewards(played, config, moments)
    if config.penalty_factor:
        _penalise_length(played, config, reply_limit)
    if config.kl_penalty_fn != "none":
        played.add_rewards(-config.kl_coef * kl(played.old_logprobs - played.ref_logprobs, config.kl_penalty_fn))
    result = ADVANTAGES[config.advantage](played, config)
    advantages, returns = result if isinstance(result, tuple) else (result, played.returns)
    if advantages.shape not in (played.mask.shape, played.mask.shape[:1]):
        raise UsageError(f"the advantage {config.advantage!r} must be [B] or [B,T], not {list(advantages.shape)}")
    # Only now, so that the reward of a cut reply still counts in the returns of the turns before it.
    mask = played.mask & ~_cut_tokens(played) if config.mask_truncated else played.mask
    batch.advantages[rows] = _capped(played, torch.where(mask, advantages.view(len(rows), -1), 0), mask).float()
    batch.mask[rows], batch.returns[rows] = mask, returns.float()
    return moments


def _capped(batch: Batch, advantages: Tensor, mask: Tensor) -> Tensor:
    """Lower each bad ending by as much as its mean advantage exceeds its cap.  [B,T] -> [B,T]

    Settled rewards are not enough: a discount, a penalty or a value head can each put a short episode back on top.
    """
    rows = mask.any(1).nonzero()[:, 0]
    means = advantages[rows].double().sum(1) / mask[rows].sum(1)
    caps = means.new_tensor(capped([batch.episodes[row] for row in rows.tolist()], means.tolist()))
    return advantages - means.new_zeros(len(batch)).index_put((rows,), means - caps)[:, None] * mask


def scale_rewards(batch: Batch, config: AlgorithmConfig, moments: Moments) -> Moments:
    """Clip each episode's score and divide it by a standard deviation, never centring it. Returns the new moments."""
    scores = batch.episode_rewards
    if config.cliprange_reward:
        batch.scale_rewards((config.cliprange_reward / scores.abs()).clamp(max=1))
    if config.scale_reward == "none":
        return moments
    # "ref" keeps to the first batch whose scores differ.
    if config.scale_reward == "running" or moments.squares < 1e-12:
        moments = moments.including(batch.episode_rewards)
    spread = config.ref_std if config.scale_reward == "ref" and config.ref_std else moments.std
    if spread > 1e-6:
        batch.scale_rewards(torch.full_like(scores, 1 / spread))
    return moments


def overlong_penalty(lengths: Tensor, limit: int, cache_length: int, factor: float) -> Tensor:
    """0 for a reply of up to `limit - cache_length` tokens, falling to `-factor` at the limit."""
    return -factor * ((lengths.double() - limit + cache_length) / cache_length).clamp(0, 1)


def _penalise_length(batch: Batch, config: AlgorithmConfig, limit: int) -> None:
    lengths = torch.zeros_like(batch.states).scatter_add(1, batch.turns, batch.sampled.long())
    penalty = overlong_penalty(lengths, limit, config.cache_length or max(1, limit // 5), config.penalty_factor)
    ends_turn = batch.turns != batch.turns.masked_fill(~batch.sampled, -1).roll(-1, 1)
    ends_turn[:, -1] = True
    batch.add_rewards(penalty.gather(1, batch.turns) * ends_turn)


def _cut_tokens(batch: Batch) -> Tensor:
    """[B,T] bool: the tokens of replies that were cut at their length limit."""
    stops = [[turn.stop == "length" for turn in episode.turns] for episode in batch.episodes]
    return torch.tensor([row + [False] * (batch.states.shape[1] - len(row)) for row in stops]).gather(1, batch.turns)


def adapted_kl_coef(coef: float, measured: float, episodes: int, config: AlgorithmConfig) -> float:
    """The next coefficient: larger when the mean KL of an episode is above `kl_target`, smaller when it is below."""
    if not config.kl_target:
        return coef
    return coef * (1 + min(max(measured / config.kl_target - 1, -0.2), 0.2) * episodes / config.kl_horizon)
