"""Runs flat batches through the model, keeping their keys and values in a pool with a slot per token."""

import numpy as np
import torch
from torch import Tensor

from .attention import Run, run_flat
from .network import Network
from .tree import attention_for


class Runner:
    """The portable runner. Its pool is freed with it."""

    max_tokens = 1024
    """Of one pass."""

    def __init__(self, network: Network, capacity: int) -> None:
        self.network, self.capacity = network, capacity
        self.pool: dict[int, tuple[Tensor, Tensor]] = {}
        """For each layer, keys and values [slots, kv_heads, D], which grow with use up to the capacity."""

    def forward(self, tokens: list[int], runs: list[Run], rows: list[int]) -> Tensor:
        """Store the keys of the runs' new `tokens`, and give the final hidden states at `rows` of them.  -> [N, H]"""
        attention = attention_for(runs, self.network)
        slots = np.concatenate([run.slots[-run.new :] for run in runs])
        written, needed = torch.from_numpy(slots).to(self.network.device), int(slots.max()) + 1

        def attend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
        ) -> Tensor:
            keys, values = self.pool.get(layer) or (k[:0], v[:0])
            if len(keys) < needed:
                size = min(self.capacity, max(2 * needed, 4096))
                keys, values = self.pool[layer] = grown(keys, size), grown(values, size)
            keys.index_copy_(0, written, k)
            values.index_copy_(0, written, v)
            return attention(layer, q, keys, values, scale, window, softcap)

        return run_flat(self.network, tokens, runs, attend)[rows]


def grown(pool: Tensor, size: int) -> Tensor:
    larger = pool.new_empty(size, *pool.shape[1:])
    larger[: len(pool)] = pool
    return larger
