"""Samples, log-probs, entropies and their gradient, straight from the logits, with no copy of them in float32."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .launching import Kernel, Operation
from .vectors import FLOAT, LANES, exp, full, function, if_less, inlined, load, scratch, store, total

_SPAN = 256


@function
def _largest(logits: Any, width: int) -> Any:
    lanes, tops = scratch(LANES, FLOAT), full(-math.inf)
    for at in range(0, width, LANES):
        tops = if_less(tops, load(logits + at), load(logits + at), tops)
    store(lanes, tops)
    top = lanes[0]
    for lane in range(LANES):
        top = max(top, lanes[lane])
    return top


@function
def _distribution(logits: Any, width: int, scale: float) -> tuple[Any, Any, Any]:
    """The largest logit; the log of the softmax's denominator, once that is subtracted; and the entropy."""
    top, mass, moment = _largest(logits, width), full(0), full(0)
    for at in range(0, width, LANES):
        below = (load(logits + at) - top) * scale
        weight = exp(below)
        mass, moment = mass + weight, moment + weight * below
    return top, math.log(total(mass)), math.log(total(mass)) - total(moment) / total(mass)


@Kernel
def _forward(row: int, out: Any, logits: Any, picked: Any, width: int, scale: float) -> None:
    top, log_mass, entropy = _distribution(logits + row * width, width, scale)
    out[2 * row], out[2 * row + 1] = (picked[row] - top) * scale - log_mass, entropy


@Kernel
def _backward(row: int, to_logits: Any, to_out: Any, logits: Any, targets: Any, width: int, scale: float) -> None:
    logits, to_logits, target = logits + row * width, to_logits + row * width, targets[row]
    top, log_mass, entropy = _distribution(logits, width, scale)
    to_logprob, to_entropy, picked = to_out[2 * row], to_out[2 * row + 1], scratch(LANES, FLOAT)
    store(picked, full(0))
    picked[target % LANES] = to_logprob
    for at in range(0, width, LANES):
        logprob = (load(logits + at) - top) * scale - log_mass
        grad = exp(logprob) * (0 - to_logprob - (logprob + entropy) * to_entropy)
        store(to_logits + at, (grad + load(picked) if at <= target < at + LANES else grad) * scale)


@Kernel
def _sample(row: int, picks: Any, logprobs: Any, logits: Any, uniform: Any, width: int, scale: float) -> None:
    """Invert the distribution function: first among spans of logits, then within one."""
    logits, spans = logits + row * width, (width + _SPAN - 1) // _SPAN
    top, masses, weights = _largest(logits, width), scratch(spans, np.float64), scratch(_SPAN, FLOAT)
    whole = 0.0
    for span in range(spans):
        masses[span] = _weigh(weights, logits, span, width, scale, top)
        whole += masses[span]
    span, rest = _invert(masses, spans, uniform[row] * whole)
    _weigh(weights, logits, span, width, scale, top)
    at, _ = _invert(weights, min(_SPAN, width - span * _SPAN), rest)
    picks[row], logprobs[row] = span * _SPAN + at, math.log(weights[at] / whole)


@inlined
def _weigh(weights: Any, logits: Any, span: int, width: int, scale: float, top: float) -> Any:
    mass = full(0)
    for at in range(min(_SPAN, width - span * _SPAN) // LANES):
        weight = exp((load(logits + (span * _SPAN + at * LANES)) - top) * scale)
        store(weights + at * LANES, weight)
        mass += weight
    return total(mass)


@function
def _invert(weights: Any, count: int, point: float) -> tuple[int, float]:
    """The share in which a point falls, and how far into it. It is never an empty one, whatever the rounding."""
    found, into = 0, point
    for at in range(count):
        if point >= 0 and weights[at] > 0:
            found, into = at, point
        point -= weights[at]
    return found, into


class _Scores(Operation):
    @staticmethod
    def compute(logits: Tensor, targets: Tensor, scale: float) -> Tensor:
        out = logits.new_empty(len(logits), 2, dtype=torch.float32)
        _forward(len(logits), out, logits, logits.gather(1, targets[:, None]).float(), logits.shape[1], scale)
        return out

    @staticmethod
    def gradients(to_out: Tensor, logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor | None, ...]:
        to_logits = torch.empty_like(logits)
        _backward(len(logits), to_logits, to_out, logits, targets, logits.shape[1], scale)
        return to_logits, None, None


def serves(network: Any) -> bool:
    return network.traits.rule.cap is None and network.traits.rule.offset is None and not network.vocabulary % LANES


def scores(network: Any, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Each target's log-prob, and the entropy.  [N, H], [N] -> [N, 2]"""
    scale = network.traits.rule.scale / temperature
    return _Scores.run(network.project(hidden).contiguous(), targets.contiguous(), scale)


def sample(network: Any, hidden: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The token in whose share each uniform number falls, and its log-prob.  [N, H], [N] -> [N], [N]"""
    logits, scale = network.project(hidden).contiguous(), network.traits.rule.scale / temperature
    picks, logprobs = torch.empty(len(logits), dtype=torch.int64), torch.empty(len(logits), dtype=torch.float32)
    _sample(len(logits), picks, logprobs, logits, uniform, logits.shape[1], scale)
    return picks, logprobs
