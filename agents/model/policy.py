"""What a learner needs to know of an agent: which weights train, what its actions are, and how they were computed.

This is where *inserts* join training. An insert is a run of embeddings that stands in a sequence in place of tokens.
Each has negative ids that follow from its content, so the prefix cache and the tree share it as they share tokens.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from ..types import TokenSequence
from .network import Network

Fit = Callable[[Network, int], None]
"""Readies a network for a pass over this many tokens, so that its activations fit in memory."""
ActionHead = Callable[[Tensor, Sequence[TokenSequence], float, Any], Tensor]
"""Hidden states [N, H], their sequences, the temperature, a reference or None -> log-probs and entropies [N, 2]"""


class AddedWeights(Protocol):
    """A module that trains beside a frozen model, and is saved in its place."""

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None: ...

    def load(self, folder: str | os.PathLike[str]) -> None: ...


class Policy:
    """The usual policy: the model's own weights train, the actions are its sampled tokens, and nothing is inserted."""

    added: AddedWeights | None = None
    """The weights that train, if they are not the model's."""
    activations = 1
    """What a pass keeps of each token, as a multiple of what the model alone keeps."""
    most_turns: int | None = None
    """Of one episode that are learned from."""
    actions: Callable[[TokenSequence], TokenSequence] | None = None
    """If the actions are not tokens: gives a sequence whose mask and log-probs are those of the actions."""
    head: ActionHead | None = None
    """What scores such actions, in place of the output layer."""

    def __init__(self, network: Callable[[Any], Network]) -> None:
        self.network = network

    def with_inserts(self, units: Sequence[Sequence[TokenSequence]]) -> Sequence[Sequence[TokenSequence]]:
        """Sequences with the ids of their inserts among their tokens, for counting. No insert is computed."""
        return units

    def read(self, sequences: list[TokenSequence], reference: Any, fit: Fit) -> tuple[Network, list[TokenSequence]]:
        """The sequences with their inserts, and the network that reads them: the policy's, or that of a `reference`."""
        return self.network(reference), sequences

    def metrics(self, episodes: Sequence[Sequence[TokenSequence]]) -> dict[str, float]:
        return {}
