"""The frozen lower blocks of a model, run once for all the passes of a step. For ppo those are six."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...agents import TokenSequence
from ...agents.model.hardware import free_memory
from ...agents.model.network import Network
from ...agents.model.tree import Tree


class FrozenBlocks:
    """Keeps what the first `depth` blocks make of each sequence, until `forget` or until a tenth of memory is used."""

    def __init__(self, depth: int, device: torch.device) -> None:
        self.depth, self._device = depth, device
        self.kept: dict[int, tuple[TokenSequence, Tensor, np.ndarray]] = {}
        """By identity: a sequence, the states [T, H] of a tree that held it, and its rows in those."""
        self.forget()

    def forget(self) -> None:
        self.kept, self._room = {}, self.depth and free_memory(self._device) // 10

    def attach(self, network: Network, tree: Tree, sequences: list[TokenSequence]) -> None:
        """Have the network's pass over this tree recall those states if all are known, and else keep them."""
        if not self.depth:
            return
        *lower, last = blocks_of(network.model)[: self.depth]
        forward = last.forward
        network.narrows &= self.depth < len(blocks_of(network.model))

        def keep(*arguments: Any, **options: Any) -> Tensor:
            states = forward(*arguments, **options)
            if not states.requires_grad and states.nbytes <= self._room:
                self._room -= states.nbytes
                copy = states[0].clone()  # The next block may write into its input.
                self.kept |= {id(each): (each, copy, path) for each, path in zip(sequences, tree.paths, strict=True)}
            return states

        def recall(*arguments: Any, **options: Any) -> Tensor:
            known = [self.kept[id(sequence)] for sequence in sequences]
            states = known[0][1].new_empty(len(tree.tokens), known[0][1].shape[1])
            for (_, source, rows), path in zip(known, tree.paths, strict=True):
                states[path] = source[rows]
            return states[None]

        is_known = all(id(sequence) in self.kept for sequence in sequences)
        for block in lower if is_known else ():
            block.forward = lambda hidden, *arguments, **options: hidden
        last.forward = recall if is_known else keep


def blocks_of(model: Any) -> list[nn.Module]:
    """The decoder's blocks, from the lowest up; none if they cannot be found."""
    return [*next((each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)), ())]
