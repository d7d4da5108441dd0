"""The frozen lower blocks of a model, run once for all the passes of a step. For ppo those are six."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..agents import ModelAgent, TokenSequence
from ..agents.hardware import free_memory
from ..agents.network import Network
from ..agents.tree import Tree
from .scoring import Scorer, States, _context


class TrunkScorer(Scorer):
    """Keeps what the first `depth` blocks make of each sequence, until `forget` or until a tenth of memory is used."""

    def __init__(self, agent: ModelAgent, token_budget: int | None, depth: int) -> None:
        super().__init__(agent, token_budget)
        self._depth = depth
        self._kept: dict[int, tuple[TokenSequence, Tensor, np.ndarray]] = {}
        """By identity: a sequence, the states [T, H] of a tree that held it, and its rows in those."""
        self.forget()

    def forget(self) -> None:
        self._kept, self._room = {}, free_memory(self.agent.device) // 10

    def _tree_states(self, network: Network, sequences: list[TokenSequence], places: list[np.ndarray]) -> States:
        tree = Tree.pack([_context(sequence) for sequence in sequences])
        *lower, last = blocks_of(network.model)[: self._depth]
        forward = last.forward
        network.narrows &= self._depth < len(blocks_of(network.model))

        def keep(*arguments: Any, **options: Any) -> Tensor:
            states = forward(*arguments, **options)
            if not states.requires_grad and states.nbytes <= self._room:
                self._room -= states.nbytes
                copy = states[0].clone()  # The next block may write into its input.
                self._kept |= {id(each): (each, copy, path) for each, path in zip(sequences, tree.paths, strict=True)}
            return states

        def recall(*arguments: Any, **options: Any) -> Tensor:
            known = [self._kept[id(sequence)] for sequence in sequences]
            states = known[0][1].new_empty(len(tree.tokens), known[0][1].shape[1])
            for (_, source, rows), path in zip(known, tree.paths, strict=True):
                states[path] = source[rows]
            return states[None]

        is_known = all(id(sequence) in self._kept for sequence in sequences)
        for block in lower if is_known else ():
            block.forward = lambda hidden, *arguments, **options: hidden
        last.forward = recall if is_known else keep
        return super()._tree_states(network, sequences, places)

    def is_sound(self) -> bool:
        """Whether the upper blocks need nothing else from the lower, such as their keys, and nothing below trains."""
        probe = [TokenSequence([*range(8)], [0] + [1] * 7)]
        try:
            with torch.enable_grad():
                first, again = (self(probe).hidden.detach() for _ in range(2))
            return bool(self._kept) and torch.equal(first, again)
        except Exception:  # blocks that take or give more than one tensor
            return False
        finally:
            self.forget()


def scorer_for(agent: ModelAgent, token_budget: int | None, rescores: bool) -> Scorer:
    """`rescores` says that a step makes more than one pass over its episodes."""
    trains = [any(weight.requires_grad for weight in block.parameters()) for block in blocks_of(agent.model)]
    depth = [*trains, True].index(True)
    if rescores and depth and agent.fast and (scorer := TrunkScorer(agent, token_budget, depth)).is_sound():
        return scorer
    return Scorer(agent, token_budget)


def blocks_of(model: Any) -> list[nn.Module]:
    """The decoder's blocks, from the lowest up; none if they cannot be found."""
    return [*next((each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)), ())]
