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


class Mask(NamedTuple):
    """Which earlier tokens a query sees: those in the `window` that ends with it, and in its own `chunk`."""

    window: int | None = None
    chunk: int | None = None

    def hides(self, query_at: Any, key_at: Any) -> Any:
        """For arrays of positions that broadcast together."""
        hidden = key_at > query_at
        if self.window:
            hidden |= key_at <= query_at - self.window
        if self.chunk:
            hidden |= key_at < query_at - query_at % self.chunk
        return hidden


class Index(NamedTuple):
    """A sequence is cut into groups of `size` tokens. A query sees the `kept` best of them, and its own.

    A group's score is `relu(q @ k)`, summed over heads. A query's own group competes too once it is complete.
    """

    q: Tensor
    """[T, heads, D]"""
    k: Tensor
    """Of the group that each token would end; like attention's keys, for the new tokens or for all slots.  [T, D]"""
    size: int
    kept: int


class AttentionRule(NamedTuple):
    """How a layer turns the products of its queries and keys into weights."""

    scale: float
    mask: Mask = Mask()
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, a score that joins every softmax and has no value.  [heads]"""
    indexer: Index | None = None


class Attend(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        """Attention for the new tokens.  [T, heads, D], [T, kv_heads, D], [T, kv_heads, Dv] -> [T, heads, Dv]"""
        ...


class HeadShape(NamedTuple):
    """What one layer asks of attention."""

    queries: int
    keys: int
    size: int
    value_size: int
    mask: Mask
    softcap: float | None
    has_sinks: bool
    index_size: int
    """Of an indexer's keys; 0 without one."""

    @property
    def slot_size(self) -> int:
        """Numbers that the pool holds for one token."""
        return self.keys * (self.size + self.value_size) + self.index_size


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
    s_aux: Tensor | None = None,
    indices: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attend is None or attention_mask is not None or not isinstance(indices, Index | None):
        raise UnsupportedError("its attention takes a mask of its own")
    for name in others.keys() - _HARMLESS:
        if others[name] is not None and others[name] is not False:
            raise UnsupportedError(f"its attention takes {name!r}")
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    # A layer that learns of its window or chunk only through a mask is told here, by `adopt_attention_layers`.
    mask = Mask(sliding_window) if sliding_window else vars(module).get("flat_mask", Mask())
    q, k, v = q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1)
    return attend(module.layer_idx, q, k, v, AttentionRule(scale, mask, softcap, s_aux, indices))[None], None


AttentionInterface.register(ATTENTION, _attention)
