"""Sampling over sequences that hold inserts."""

import torch
from torch import Tensor

from ..model.attention import Segment
from ..model.network import Embed, Network, Runner
from ..model.recurrent import Recurrence


class InsertRunner(Runner):
    """Runs a pass on embeddings. They go through one buffer, so that a recorded GPU graph finds them too."""

    def __init__(self, network: Network, capacity: int, embed: Embed) -> None:
        inputs = torch.empty(0, dtype=network.dtype, device=network.device)
        self._inner = network.kernels.runner(network.with_inputs(lambda ids: inputs[: len(ids)]), capacity)
        self.network, self.capacity, self.max_tokens, self._embed = network, capacity, self._inner.max_tokens, embed
        self._inputs = inputs.resize_(self.max_tokens, network.model.get_input_embeddings().weight.shape[1]).zero_()

    def forward(
        self, tokens: list[int], segments: list[Segment], rows: list[int], recur: Recurrence | None = None
    ) -> Tensor:
        self._inputs[: len(tokens)] = self._embed(tokens)
        return self._inner.forward([0] * len(tokens), segments, rows, recur)
