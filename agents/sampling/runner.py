"""Runs flat batches through the model, keeping their keys and values in a pool with a slot per token."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.attention import AttentionRule, Segment
from ..model.network import Network, Runner
from ..model.recurrent import Recurrence


class PoolRunner(Runner):
    """Its pool is freed with it."""

    max_tokens = 1024

    def __init__(self, network: Network, capacity: int) -> None:
        self.network, self.capacity, self._size = network, capacity, 0
        self.pool: dict[int, tuple[Tensor, Tensor]] = {}
        """For each layer, keys and values [slots, kv_heads, D], which grow with use up to the capacity."""
        self._index_keys: dict[int, Tensor] = {}

    def forward(
        self, tokens: list[int], segments: list[Segment], rows: list[int], recur: Recurrence | None = None
    ) -> Tensor:
        slots = np.concatenate([segment.slots[-segment.new :] for segment in segments])
        if (needed := int(slots.max()) + 1) > self._size:
            self._size = min(self.capacity, max(2 * needed, 4096))
            for layer, (keys, values) in self.pool.items():
                self.pool[layer] = grown(keys, self._size), grown(values, self._size)
            for layer, keys in self._index_keys.items():
                self._index_keys[layer] = grown(keys, self._size)
        written = torch.from_numpy(slots).to(self.network.device)
        attention = self.network.kernels.attention(self.network, segments)
        return self.network.flat(tokens, segments, _Pooled(self, written, attention), rows, recur)

    def store(self, layer: int, written: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Put a layer's new keys and values in their slots, and give all of its pool."""
        if layer not in self.pool:
            self.pool[layer] = grown(k[:0], self._size), grown(v[:0], self._size)
        self.network.kernels.store(*self.pool[layer], written, k, v)
        return self.pool[layer]

    def store_index(self, layer: int, written: Tensor, k: Tensor) -> Tensor:
        """The same for the keys of its indexer."""
        if layer not in self._index_keys:
            self._index_keys[layer] = grown(k[:0], self._size)
        return self._index_keys[layer].index_copy_(0, written, k)


class _Pooled(NamedTuple):
    """Attention to the pool, which first takes in the pass's own keys and values."""

    runner: PoolRunner
    written: Tensor
    attention: Any

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
        if index := rule.indexer:
            rule = rule._replace(indexer=index._replace(k=self.runner.store_index(layer, self.written, index.k)))
        return self.attention(layer, q, *self.runner.store(layer, self.written, k, v), rule)

    def only(self, rows: Tensor) -> _Pooled:
        return self._replace(attention=self.attention.only(rows))

    @property
    def addresses(self) -> dict[int, tuple[int, int]]:
        """Of each layer's keys and values; none before the first pass."""
        return {layer: (keys.data_ptr(), values.data_ptr()) for layer, (keys, values) in self.runner.pool.items()}


def grown(pool: Tensor, size: int) -> Tensor:
    larger = pool.new_empty(size, *pool.shape[1:])
    larger[: len(pool)] = pool
    return larger
