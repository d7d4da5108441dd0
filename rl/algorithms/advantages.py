"""Advantages: pure functions of a whole step's training batch, before it is split.

Each returns a value for each episode [B] or each token [B,T]. One that trains a value head returns a pair, the second
being the head's targets. Only sampled tokens are time steps, and every standard deviation divides by n - 1.
"""

import torch
from torch import Tensor

from ..registry import register_advantage
from .batch import Batch, spread
from .config import AlgorithmConfig


@register_advantage
def grpo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Each episode's reward, standardised within its group."""
    rewards = batch.episode_rewards
    peers = batch.groups if config.std_cal_level == "group" else torch.zeros_like(batch.groups)
    return centred(rewards, batch.groups) / (std(rewards, peers) + config.epsilon)


@register_advantage
def rloo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Each episode's reward, less the mean of the others in its group."""
    rewards, sizes = batch.episode_rewards, _sizes(batch.groups)
    return centred(rewards, batch.groups) * sizes / (sizes - 1).clamp(min=1)


@register_advantage
def opmd(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Each episode's reward, less its group's mean or soft maximum."""
    if config.opmd_baseline == "mean":
        return centred(batch.episode_rewards, batch.groups)
    below = batch.episode_rewards - _over(batch.episode_rewards, batch.groups, "amax")
    return below - config.tau * _over((below / config.tau).exp(), batch.groups, "mean").log()


@register_advantage("reinforce++")
def reinforce_plus_plus(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Each token's discounted return, whitened over the batch."""
    returns = discounted(batch.rewards, batch.mask, config.gamma)
    return whitened(returns, batch.mask), returns


@register_advantage
def remax(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Each token's reward to come, less the reward of greedy play."""
    returns = discounted(batch.rewards, batch.mask, 1.0)
    return (returns - batch.baselines[:, None]) * batch.mask, returns


@register_advantage("ppo")
@register_advantage
def gae(batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates, whitened over the batch."""
    values = batch.old_values * batch.mask
    surprises = batch.rewards + config.gamma * following(values, batch.mask) - values
    advantages = discounted(surprises, batch.mask, config.gamma * config.lam)
    return whitened(advantages, batch.mask), advantages + values


@register_advantage
def gigpo(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """The episode against its group, plus each turn against the group's turns from the same state."""

    def relative(values: Tensor, peers: Tensor) -> Tensor:
        return centred(values, peers) / (std(values, peers) + config.epsilon if config.fnorm == "std" else 1)

    played = batch.states >= 0
    returns = discounted(batch.turn_rewards, played, config.gamma)
    anchors = (batch.groups[:, None] * (batch.states.max() + 1) + batch.states)[played]
    by_turn = spread(relative(returns[played], anchors.unique(return_inverse=True)[1]), played)
    by_episode = relative(batch.episode_rewards, batch.groups)
    return (by_episode[:, None] + config.omega * by_turn).gather(1, batch.turns)


@register_advantage
def rebn(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Each turn's discounted return, standardised over all turns of the batch."""
    played = batch.states >= 0
    returns = discounted(batch.turn_rewards, played, config.gamma)[played]
    everyone = torch.zeros(len(returns), dtype=torch.long)
    return spread(centred(returns, everyone) / (std(returns, everyone) + 1e-9), played).gather(1, batch.turns)


def centred(values: Tensor, groups: Tensor) -> Tensor:
    """Each value less the mean of its group: exactly 0 where they are all equal.  [N], [N] -> [N]"""
    # The mean of eight times 0.35 is not 0.35, but that of eight zeros is 0.
    below = values - _over(values, groups, "amax")
    return below - _over(below, groups, "mean")


def std(values: Tensor, groups: Tensor) -> Tensor:
    """The standard deviation of each value's group; 0 for a group of one.  [N], [N] -> [N]"""
    return (_over(centred(values, groups) ** 2, groups, "sum") / (_sizes(groups) - 1).clamp(min=1)).sqrt()


def whitened(values: Tensor, mask: Tensor) -> Tensor:
    """The values at mean 0 and variance 1 over the batch's tokens.  [B,T] -> [B,T]"""
    flat = values[mask]
    everyone = torch.zeros(len(flat), dtype=torch.long)
    return spread(centred(flat, everyone) / (std(flat, everyone) ** 2 + 1e-8).sqrt(), mask)


def discounted(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Each step's reward plus the discounted ones after it. Masked positions take no time.  [B,T] -> [B,T]"""
    # A scan in log T passes: after each, a position holds the sum over twice as many of those that follow.
    sums, decay = rewards * mask, torch.ones_like(rewards).masked_fill(mask, gamma)
    for reach in (2**power for power in range((mask.shape[1] - 1).bit_length())):
        sums[:, :-reach] += decay[:, :-reach] * sums[:, reach:]
        decay[:, :-reach] = decay[:, :-reach] * decay[:, reach:]
    return sums * mask


def following(values: Tensor, mask: Tensor) -> Tensor:
    """The value at each token's next action, and 0 after the last.  [B,T] -> [B,T]"""
    has_next = mask.cumsum(1) < mask.sum(1, keepdim=True)
    return spread(values[mask].roll(-1), mask) * has_next


def _over(values: Tensor, groups: Tensor, reduce: str) -> Tensor:
    """For each value, the reduction over its group."""
    slots = values.new_zeros(int(groups.max()) + 1 if len(groups) else 0)
    return slots.scatter_reduce(0, groups, values, reduce, include_self=False)[groups]


def _sizes(groups: Tensor) -> Tensor:
    return groups.bincount()[groups]
