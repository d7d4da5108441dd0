"""The attention function that stock models call on the fast path, and the description of a flat batch.

The model sees one row of tokens from many sequences. Which keys each token may read is ours to know, and reaches every
layer through the keyword `attend`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from .network import Network

ATTENTION = "turngym"
_WORTH_LEAVING = 64
"""The fewest rows that it pays to leave out of the last layer."""
_HARMLESS = {"position_ids", "use_cache", "dropout", "cache_position", "output_attentions", "output_router_logits"}


class Run(NamedTuple):
    """Consecutive tokens of one sequence in a flat batch. The runs of a batch lie one after another."""

    slots: np.ndarray
    """Where the key of each token of the sequence is, from its first token to the last of this run."""
    new: int
    """How many of those, at the end, are in this batch."""


class Attend(Protocol):
    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """Attention for the new tokens.  [T, heads, D], [T, kv_heads, D], [T, kv_heads, Dv] -> [T, heads, Dv]"""
        ...


class UnsupportedError(Exception):
    """The model needs something that the fast path does not implement."""


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None = None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attend is None or attention_mask is not None:
        raise UnsupportedError("its attention takes a mask of its own")
    for name in others.keys() - _HARMLESS:
        if others[name] is not None and others[name] is not False:
            raise UnsupportedError(f"its attention takes {name!r}")
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    q, k, v = q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1)
    return attend(module.layer_idx, q, k, v, scale, sliding_window, softcap)[None], None


AttentionInterface.register(ATTENTION, _attention)


def run_flat(network: Network, tokens: Sequence[int], runs: Sequence[Run], attend: Attend, rows: Any = None) -> Tensor:
    """The final hidden states of a flat batch, at all its rows or at some.  -> [T, H] or [N, H]"""
    positions = np.concatenate([np.arange(len(run.slots) - run.new, len(run.slots)) for run in runs])
    ids, positions = torch.from_numpy(np.stack([np.asarray(tokens), positions])).to(network.device)
    body = partial(network.body, input_ids=ids[None], position_ids=positions[None], use_cache=False, attend=attend)
    if rows is not None and network.narrows and 0 < len(rows) <= len(tokens) - _WORTH_LEAVING:
        wanted, rows = np.unique(rows, return_inverse=True)
        body = partial(body, wanted=torch.from_numpy(wanted))
    hidden = body()[0][0]
    return hidden if rows is None else hidden[torch.as_tensor(rows, dtype=torch.int64)]
