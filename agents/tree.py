"""Sequences packed depth-first into a prefix tree, in which a shared token appears once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .attention import Attend, Run, run_flat
from .network import Network
from .tiled_attention import TiledAttention
from .types import common_length


def attention_for(runs: Sequence[Run], network: Network) -> Attend:
    """Attention of the runs' new tokens to keys and values that are given for every slot."""
    return network.cpu_kernels.attention.LaneAttention(runs) if network.cpu_kernels else TiledAttention(runs, network)


@dataclass
class Tree:
    tokens: list[int]
    runs: list[Run]
    """A run's slots are indices into `tokens`."""
    paths: list[np.ndarray]
    """For each sequence, where each of its tokens lies."""

    @classmethod
    def pack(cls, sequences: Sequence[list[int]]) -> Tree:
        path, before = np.empty(0, np.int64), []
        tree = cls([], [], [path] * len(sequences))
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            tokens, shared = sequences[index], common_length(before, sequences[index])
            if new := len(tokens) - shared:
                path = np.concatenate([path[:shared], np.arange(len(tree.tokens), len(tree.tokens) + new)])
                tree.tokens += tokens[shared:]
                tree.runs.append(Run(path, new))
            tree.paths[index], before = path, tokens
        return tree

    def hidden(self, network: Network, rows: np.ndarray | None = None) -> Tensor:
        """The final hidden state of each token, or of those at `rows`.  -> [T, H] or [N, H]"""
        attend = network.kernels.tree_attention(self.runs) if network.kernels else attention_for(self.runs, network)
        return run_flat(network, self.tokens, self.runs, attend, rows)
