"""The output layer of the scorer. It runs once for each distinct distribution that a token was sampled from.

Logits exist a chunk at a time: with several chunks, each is computed again for the backward pass.
"""

import math
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..agents.network import Network, legal_columns


def head_scores(
    network: Network,
    states: Tensor,
    nodes: np.ndarray,
    targets: list[int],
    legal: list[tuple[int, ...] | None],
    temperature: float,
    entropy: bool,
    logit_budget: int,
) -> Tensor:
    """The log-prob of each target after `states[node]` and, if asked, the entropy there.  [M, H], [N] -> [N, 1 or 2]"""
    kinds = {id(None): 0}
    kind = np.array([kinds.setdefault(id(tokens), len(kinds)) for tokens in legal])
    fused = _head_kernel(network)
    place = np.where(kind == 0, np.arange(len(nodes)), nodes) if fused else nodes  # that kernel takes one target a row
    _, first, row_of = np.unique(kind * (place.max() + 1) + place, return_index=True, return_inverse=True)

    # Rows that were free to take any token come first, and share no chunk with those that were restricted.
    size, free = max(1, logit_budget // network.vocabulary), int(np.count_nonzero(kind[first] == 0))
    bounds = [*range(0, free, size), *range(free, len(first), size), len(first)]
    order = row_of.argsort(kind="stable")
    sizes = np.diff(np.searchsorted(row_of[order], bounds)).tolist()
    picks = torch.from_numpy(np.stack([row_of[order], np.array(targets)[order]])).to(states.device).split(sizes, 1)
    hidden = states[torch.from_numpy(nodes[first])].to(network.dtype).split(np.diff(bounds).tolist())
    parts: list[Any] = []
    for (start, end), some, (rows, wanted) in zip(pairwise(bounds), hidden, picks, strict=True):
        allowed = None if start < free else [legal[at] for at in first[start:end]]
        chunk = partial(_chunk_scores, network, temperature, entropy, fused, allowed)
        chunk = partial(checkpoint, chunk, use_reentrant=False) if len(first) > size else chunk
        parts.append(chunk(some, rows - start, wanted))
    return torch.cat(parts)[torch.from_numpy(order.argsort())]


def _head_kernel(network: Network) -> Any:
    """What gives log-probs and entropies from hidden states in one pass over the logits, if anything does."""
    if network.cpu_kernels and network.cpu_kernels.head.serves(network):
        return network.cpu_kernels.head.scores
    return network.kernels and network.traits.rule.offset is None and network.kernels.scores


def _chunk_scores(
    network: Network,
    temperature: float,
    entropy: bool,
    fused: Any,
    legal: list[Any] | None,
    hidden: Tensor,
    rows: Tensor,
    targets: Tensor,
) -> Tensor:
    """Each row's legal tokens, or None; [R, H]; the row of each target [N]; targets [N] -> [N, 1 or 2]"""
    if fused and legal is None:
        return fused(network, hidden, targets, temperature)[:, : 1 + entropy]
    if legal is not None:
        columns, forbidden = legal_columns(legal, hidden.device)
        logits = network.logits(hidden, columns).masked_fill(forbidden, -math.inf)
        return _pick(logits, rows, torch.searchsorted(columns, targets), temperature, entropy)

    # Only the raw logits are kept. What follows from them in float32 is made a few rows at a time, within the cache.
    def finish(raw: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        return _pick(network.traits.rule(raw.float()), rows, targets, temperature, entropy)

    size = max(1, (1 << 20 if hidden.is_cpu else 1 << 26) // network.vocabulary)
    sizes = torch.bincount(rows // size).tolist()
    slices = zip(network.project(hidden).split(size), (rows % size).split(sizes), targets.split(sizes), strict=True)
    parts: list[Any] = [checkpoint(finish, *tensors, use_reentrant=False) for tensors in slices]
    return torch.cat(parts)


def _pick(logits: Tensor, rows: Tensor, columns: Tensor, temperature: float, entropy: bool) -> Tensor:
    """[R, C], [N], [N] -> [N, 1 or 2]"""
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(1)
    picked = logprobs[rows, columns]
    if not entropy:
        return picked[:, None]
    finite = logprobs.clamp_min(-1e4)  # so that a forbidden token adds 0, and not 0 * inf
    return torch.stack([picked, -(logprobs.exp() * finite).sum(1)[rows]], 1)
