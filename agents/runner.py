"""Runs flat batches through the model, keeping their keys and values in a pool with a slot per token."""

import numpy as np
import torch
from torch import Tensor

from .attention import Run, run_flat
from .network import Network
from .tiles import TiledAttention


class Runner:
    """The portable runner. Its pool is freed with it."""

    max_tokens = 1024
    """Of one pass."""

    def __init__(self, network: Network, capacity: int) -> None:
        self.network, self.capacity = network, capacity
        self.pool: dict[int, tuple[Tensor, Tensor]] = {}
        """For each layer, keys and values [capacity, kv_heads, D]. On a CPU, untouched slots take no memory."""

    def forward(self, tokens: list[int], runs: list[Run], rows: list[int]) -> Tensor:
        """Store the keys of the runs' new `tokens`, and give the final hidden states at `rows` of them.  -> [N, H]"""
        attention = TiledAttention(runs, self.network.device)
        written = torch.from_numpy(np.concatenate([run.slots[-run.new :] for run in runs])).to(self.network.device)

        def attend(
            layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
        ) -> Tensor:
            if layer not in self.pool:
                self.pool[layer] = k.new_empty(self.capacity, *k.shape[1:]), v.new_empty(self.capacity, *v.shape[1:])
            keys, values = self.pool[layer]
            keys.index_copy_(0, written, k)
            values.index_copy_(0, written, v)
            return attention(layer, q, keys, values, scale, window, softcap)

        return run_flat(self.network, tokens, runs, attend)[rows]
