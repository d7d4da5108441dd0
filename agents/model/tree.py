"""Sequences packed depth-first into a prefix tree, in which a shared token appears once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..types import common_length
from .attention import Segment
from .network import Network


@dataclass
class Tree:
    tokens: list[int]
    segments: list[Segment]
    """A segment's slots are indices into `tokens`."""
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
                tree.segments.append(Segment(path, new))
            tree.paths[index], before = path, tokens
        return tree

    def hidden(self, network: Network, rows: np.ndarray | None = None) -> Tensor:
        """The final hidden state of each token, or of those at `rows`.  -> [T, H] or [N, H]"""
        return network.flat(self.tokens, self.segments, network.kernels.tree_attention(network, self.segments), rows)
