"""The output layer of the scorer. It runs only where a token was sampled, and on the legal tokens alone.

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

from ...agents.model.network import Network, legal_columns, token_scores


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
    place = np.where(kind == 0, np.arange(len(nodes)), nodes)  # The kernels take one target a row.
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
        chunk = partial(_chunk_scores, network, temperature, entropy, allowed)
        chunk = partial(checkpoint, chunk, use_reentrant=False) if len(first) > size else chunk
        parts.append(chunk(some, rows - start, wanted))
    return torch.cat(parts)[torch.from_numpy(order.argsort())]


def _chunk_scores(
    network: Network,
    temperature: float,
    entropy: bool,
    legal: list[Any] | None,
    hidden: Tensor,
    rows: Tensor,
    targets: Tensor,
) -> Tensor:
    """Each row's legal tokens, or None; [R, H]; the row of each target [N]; targets [N] -> [N, 1 or 2]"""
    if legal is None:
        return network.kernels.scores(network, hidden, targets, temperature, entropy)
    columns, forbidden = legal_columns(legal, hidden.device)
    logits = network.logits(hidden, columns).masked_fill(forbidden, -math.inf)
    return token_scores(logits, rows, torch.searchsorted(columns, targets), temperature, entropy)
