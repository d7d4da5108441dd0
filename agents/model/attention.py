"""The attention function that stock models call on the fast path, and the description of a flat batch.

The model sees one row of tokens from many sequences. Which keys each token may read is ours to know, and reaches every
layer through the keyword `attend`.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor
from transformers import AttentionInterface

ATTENTION = "turngym"
_HARMLESS = {
    "recur",
    "position_ids",
    "use_cache",
    "dropout",
    "cache_position",
    "output_attentions",
    "output_router_logits",
}


class Segment(NamedTuple):
    """Consecutive tokens of one sequence in a flat batch. The segments of a batch lie one after another."""

    slots: np.ndarray
    """Where the key of each token of the sequence is, from its first token to the last of this segment."""
    new: int
    """How many of those, at the end, are in this batch."""


class Attend(Protocol):
    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """Attention for the new tokens.  [T, heads, D], [T, kv_heads, D], [T, kv_heads, Dv] -> [T, heads, Dv]"""
        ...


class HeadShape(NamedTuple):
    """What one layer asks of attention."""

    queries: int
    keys: int
    size: int
    value_size: int
    window: int | None
    softcap: float | None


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
