"""From hidden states to tokens. Each generation has its own random stream, so batching never changes its reply."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from ...envs import UsageError
from ..model.network import Network, legal_columns
from ..types import Sampling
from .generation import Generation

Guide = Callable[[Tensor, Tensor], Tensor]
"""Changes the logits that are sampled from.  logits [N, V], hidden states [N, H] -> [N, V]"""

_BLOCK = 128
"""It divides the common vocabularies, which then need no padding."""


def draw(network: Network, hidden: Tensor, generations: list[Generation], guide: Guide | None = None) -> None:
    """Give each generation its next token, from the hidden state [N, H] of its last one."""
    alike: dict[tuple[Sampling, bool], list[int]] = defaultdict(list)
    for row, generation in enumerate(generations):
        alike[generation.request.sampling, generation.legal is None].append(row)
    for rows in alike.values():
        some = [generations[row] for row in rows]
        accept(some, *draw_alike(network, hidden if len(alike) == 1 else hidden[rows], some, guide))


def draw_alike(
    network: Network, hidden: Tensor, generations: list[Generation], guide: Guide | None
) -> tuple[Tensor, Tensor]:
    """For generations sampled alike, all free or all restricted: tokens [N] and log-probs [N] on the device."""
    sampling, columns, forbidden = generations[0].request.sampling, None, None
    uniform = torch.tensor(
        [generation.random.random() for generation in generations], dtype=torch.float64, pin_memory=hidden.is_cuda
    )
    uniform = uniform.to(hidden.device, non_blocking=hidden.is_cuda)
    whole = sampling.temperature > 0 and not sampling.top_k and sampling.top_p == 1
    if generations[0].legal is not None:
        columns, forbidden = legal_columns([generation.legal or () for generation in generations], hidden.device)
    elif whole and guide is None:
        return network.kernels.sample(network, hidden, uniform, sampling.temperature)
    if guide is None:
        logits = network.logits(hidden, columns)
    else:
        logits = guide(network.logits(hidden), hidden)[:, slice(None) if columns is None else columns]
    if forbidden is not None:
        logits = logits.masked_fill(forbidden, -math.inf)
    picks, logprobs = sample(logits, uniform, sampling)
    return picks if columns is None else columns[picks], logprobs


def accept(generations: list[Generation], tokens: Tensor, logprobs: Tensor) -> None:
    for generation, token, logprob in zip(generations, tokens.tolist(), logprobs.tolist(), strict=True):
        if not math.isfinite(logprob):
            raise UsageError("the model's logits are not finite: its weights are broken, or training has diverged")
        generation.accept(token, logprob)


def sample(logits: Tensor, uniform: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A column of each row, and its log-prob. Greedy picks get theirs at temperature 1.  [N, C], [N] -> [N], [N]"""
    if sampling.temperature == 0:
        logprobs, picks = logits.log_softmax(1).max(1)
        return picks, logprobs
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ranked = logits.sort(1, descending=True).values
        last = (ranked.softmax(1).cumsum(1)[:, :-1] < sampling.top_p).sum(1, keepdim=True)
        logits = logits.masked_fill(logits < ranked.gather(1, last), -math.inf)
    probabilities = logits.softmax(1)
    # Invert the distribution function in two levels, since a running sum over a whole vocabulary is slow.
    if spare := -logits.shape[1] % _BLOCK:
        probabilities = torch.nn.functional.pad(probabilities, (0, spare))
    blocks, rows = probabilities.view(len(logits), -1, _BLOCK), torch.arange(len(logits), device=logits.device)
    block, uniform = _invert(blocks.sum(2), uniform)
    picks = (block * _BLOCK + _invert(blocks[rows, block], uniform)[0]).clamp_max(logits.shape[1] - 1)
    return picks, probabilities[rows, picks].log()


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The column in whose share each uniform number falls, and how far into that share.  [N, C], [N] -> [N], [N]"""
    upper = weights.cumsum(1, dtype=torch.float64)
    point = uniform[:, None].clamp(0, 1 - 1e-12) * upper[:, -1:]
    column = torch.searchsorted(upper, point, right=True).clamp_max(weights.shape[1] - 1)
    return column[:, 0], (1 - (upper.gather(1, column) - point) / weights.gather(1, column))[:, 0]
