"""The CPU's kernels as one model uses them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...model.attention import Attend, Segment
from ...model.experts import Grouped
from ...model.network import Network, Traits
from ...model.recurrent import Pieces, ScanInputs
from ...model.view import freeze
from ..linear import join_linears
from ..portable import PortableKernels
from . import attention, grouped, head, narrowing, parts, products, recurrent, rows, stack
from .vectors import LANES


class CpuKernels(PortableKernels):
    name = " with Numba kernels"

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), products)
        self.full_speed_tokens *= 2  # They keep half as much of each token as the stock layers do.
        self._forms = parts.Forms()

    @staticmethod
    def serve(traits: Traits) -> bool:
        return all(attention.serves(each.size, each.value_size, each.softcap) for each in traits.layers.values())

    def adopt(self, network: Network, frozen: bool) -> None:
        join_linears(network.model, network.dtype, frozen, self.products)
        if frozen:
            freeze(network.model)
        whole = stack.fuse(network.model, frozen)
        parts.fuse(network.model, frozen, self._forms)
        network.narrows = whole or narrowing.narrow(network.model)

    def store(self, keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        rows.put(keys, values, slots, k, v)

    def attention(self, network: Network, segments: Sequence[Segment]) -> Attend:
        return attention.LaneAttention(segments)

    def convolve(self, rows: Tensor, windows: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        return (super().convolve if rows.shape[1] % LANES else recurrent.convolve)(rows, windows, weight, bias, silu)

    def scan(self, inputs: ScanInputs, delta: bool, pieces: Pieces, states: Tensor | None) -> Tensor:
        return (super().scan if inputs.v.shape[2] % LANES else recurrent.scan)(inputs, delta, pieces, states)

    def grouped(self, weights: Tensor, bias: Tensor | None, dtype: torch.dtype, frozen: bool) -> Grouped:
        if grouped.serves(weights, dtype, frozen):
            return grouped.Stack(weights, bias, dtype, frozen)
        return super().grouped(weights, bias, dtype, frozen)

    def scores(self, network: Network, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        if head.serves(network):
            return head.scores(network, hidden, targets, temperature)[:, : 1 + entropy]
        return super().scores(network, hidden, targets, temperature, entropy)

    def sample(self, network: Network, hidden: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        return (head.sample if head.serves(network) else super().sample)(network, hidden, uniform, temperature)
