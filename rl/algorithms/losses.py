"""Losses: pure functions from a prediction and a batch to a loss for each token [B,T].

None of them reduces over the batch. `objective` does, with weights that were fixed before the batch was split, so no
way of splitting changes an update. A loss may also return a dict of [B,T] metrics, which are logged as token means.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..registry import LOSSES, register_loss
from .advantages import following
from .batch import Batch, Prediction
from .config import AlgorithmConfig

Metrics = dict[str, Tensor]

SILENT_WITHOUT_ADVANTAGE = {"ppo", "gspo", "cispo", "opmd", "mix"}
"""The losses that give no gradient to a sampled row whose advantages are 0, so that it need not be scored."""


def objective(now: Prediction, batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Metrics]:
    """These rows' part of the optimizer step's loss: policy + value + KL - entropy."""
    result = LOSSES[config.loss](now, batch, config)
    loss, metrics = result if isinstance(result, tuple) else (result, {})
    if loss.shape != batch.mask.shape:
        raise ValueError(f"the loss {config.loss!r} must give a value for each token, [B,T], not {list(loss.shape)}")
    if config.importance_sampling in ("token", "sequence"):
        loss = loss * importance_weights(batch, config)
    if config.record.use_critic:
        metrics["loss/value"] = value_loss(now, batch, config)
        loss = loss + config.vf_coef * metrics["loss/value"]
    if config.kl_loss_fn != "none":
        loss = loss + config.kl_coef * kl(now.logprobs - batch.ref_logprobs, config.kl_loss_fn)
    if config.entropy_coef:
        loss = loss - config.entropy_coef * now.entropy
    return (torch.where(batch.mask, loss, 0) * batch.weights).sum(), metrics


def needed(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """The rows in which some term of `objective` has a gradient.  [B] bool"""
    always = config.entropy_coef or config.kl_loss_fn != "none" or config.record.heads
    if always or config.loss not in SILENT_WITHOUT_ADVANTAGE:
        return batch.mask.any(1)
    return (batch.mask & ((batch.advantages != 0) | batch.expert_mask[:, None])).any(1)


@register_loss
def ppo(now: Prediction, batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Metrics]:
    """The clipped surrogate, with a second clip on negative advantages unless `clip_ratio_c` is 0."""
    loss, metrics = _clipped(_ratio(now.logprobs - batch.old_logprobs), batch, config)
    if config.clip_ratio_c:
        loss = torch.where(batch.advantages < 0, loss.minimum(-batch.advantages * config.clip_ratio_c), loss)
    return loss, metrics


@register_loss
def gspo(now: Prediction, batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Metrics]:
    """The clipped surrogate on one ratio for the whole episode: the geometric mean of its tokens'."""
    change = _row_sum(now.logprobs - batch.old_logprobs, batch) / batch.mask.sum(1, keepdim=True).clamp(min=1)
    return _clipped(_ratio(now.logprobs - now.logprobs.detach() + change.detach()), batch, config)


@register_loss
def cispo(now: Prediction, batch: Batch, config: AlgorithmConfig) -> Tensor:
    """REINFORCE weighted by the clipped ratio, so that a clipped token still has a gradient."""
    ratio = _ratio(now.logprobs - batch.old_logprobs).detach()
    return -batch.advantages * ratio.clamp(1 - config.clip_range_low, 1 + config.clip_range_high) * now.logprobs


@register_loss
def opmd(now: Prediction, batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Online policy mirror descent. It has no ratio, so episodes may be stale."""
    return -batch.advantages * now.logprobs / (1 + config.tau)


@register_loss
def sft(now: Prediction, batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Cross-entropy."""
    return -now.logprobs


@register_loss
def mix(now: Prediction, batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Metrics]:
    """`ppo` on sampled rows and `sft` on expert rows, each aggregated over its own kind."""
    sampled, metrics = ppo(now, batch, config)
    loss = torch.where(batch.expert_mask[:, None], config.mu * sft(now, batch, config), (1 - config.mu) * sampled)
    return loss / batch.shares.clamp(min=1e-12)[:, None], metrics


@register_loss
def dpo(now: Prediction, batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Metrics]:
    """Even rows are chosen and odd rows rejected. Every token of a pair holds the pair's loss."""
    gains = _row_sum(now.logprobs - batch.ref_logprobs, batch)
    margin = (config.beta * (gains[0::2] - gains[1::2])).repeat_interleave(2, 0).expand_as(now.logprobs)
    loss = -(1 - config.label_smoothing) * logsigmoid(margin) - config.label_smoothing * logsigmoid(-margin)
    return loss, {"dpo/margin": margin, "dpo/accuracy": margin > 1e-6}  # Less is rounding, which is no preference.


@register_loss
def ilql(now: Prediction, batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Metrics]:
    """Implicit Q-learning: TD on each Q, expectile regression on V, a conservative term, and weighted cloning."""
    values = now.heads["values"]
    target = batch.rewards.to(values.dtype) + config.gamma * following(values.detach(), batch.mask)
    gap = now.heads["target_q"] - values
    q = ((now.heads["q"] - target[..., None]) ** 2).sum(2)
    v = torch.where(gap >= 0, config.tau * gap**2, (1 - config.tau) * gap**2)
    cql = -now.heads["q_logprobs"].sum(2)
    awac = -(config.beta * gap).exp().detach() * now.logprobs
    loss = q + v + config.cql_scale * cql + config.awac_scale * awac
    return loss, {"loss/q": q, "loss/v": v, "loss/cql": cql, "loss/awac": awac}


def value_loss(now: Prediction, batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Squared error, with no gain from moving further than `cliprange_value` from the old estimate."""
    values = now.heads["values"]
    clipped = values.clamp(batch.old_values - config.cliprange_value, batch.old_values + config.cliprange_value)
    return 0.5 * torch.maximum((values - batch.returns) ** 2, (clipped - batch.returns) ** 2)


def kl(difference: Tensor, estimator: str) -> Tensor:
    """An estimate of the KL divergence at each token, from the policy's log-prob less the reference's."""
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference**2 / 2
    if estimator == "k3":
        return _ratio(-difference) - 1 + difference
    return difference.abs()


def importance_weights(batch: Batch, config: AlgorithmConfig) -> Tensor:
    """Truncated weights that correct for a sampler whose policy was not quite the trainer's.  [B,T]

    Where the sampler gave no log-prob, there is nothing to correct by, and the weight is 1.
    """
    change = (batch.old_logprobs - batch.rollout_logprobs).nan_to_num(0.0) * ~batch.expert_mask[:, None]
    if config.importance_sampling == "sequence":
        change = _row_sum(change, batch)
    return _ratio(change).clamp(max=config.importance_threshold) * batch.mask


def _ratio(change: Tensor) -> Tensor:
    return change.clamp(-20, 20).exp()


def _row_sum(values: Tensor, batch: Batch) -> Tensor:
    return torch.where(batch.mask, values, 0).sum(1, keepdim=True)


def _clipped(ratio: Tensor, batch: Batch, config: AlgorithmConfig) -> tuple[Tensor, Metrics]:
    free = -batch.advantages * ratio
    held = -batch.advantages * ratio.clamp(1 - config.clip_range_low, 1 + config.clip_range_high)
    return torch.maximum(free, held), {"ratio": ratio, "clip_fraction": held > free}
