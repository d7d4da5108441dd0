"""The kernels that run on any device, made of torch's own operators. The others start from these."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..model.attention import Attend, Segment
from ..model.experts import Grouped, Routing
from ..model.network import Kernels, Network, Runner, token_scores
from ..model.recurrent import Pieces, ScanInputs
from ..model.view import freeze
from ..sampling.drawing import sample
from ..sampling.runner import PoolRunner
from ..types import Sampling
from .chunked_scan import chunked_scan
from .linear import Products, join_linears
from .tiled_attention import TiledAttention


class PortableKernels(Kernels):
    name = ""

    def __init__(self, device: torch.device, products: Products | None = None) -> None:
        """On a CPU, `products` multiply by a sampler's weights where they are faster than torch."""
        self.device, self.products = device, products
        self.full_speed_tokens = 2048 if device.type == "cpu" else 32768

    def serving(self, device: torch.device, dtype: torch.dtype) -> Kernels:
        return self if device == self.device else PortableKernels(device)

    def adopt(self, network: Network, frozen: bool) -> None:
        if frozen and self.device.type == "cpu":
            join_linears(network.model, network.dtype, frozen, self.products)
        if frozen:
            freeze(network.model)

    def compile(self, network: Network) -> None:
        pass

    def runner(self, network: Network, capacity: int) -> Runner:
        return PoolRunner(network, capacity)

    def store(self, keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        keys.index_copy_(0, slots, k)
        values.index_copy_(0, slots, v)

    def attention(self, network: Network, segments: Sequence[Segment]) -> Attend:
        return TiledAttention(segments, network)

    def tree_attention(self, network: Network, segments: Sequence[Segment]) -> Attend:
        return self.attention(network, segments)

    def convolve(self, rows: Tensor, windows: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        out = torch.einsum("twc,cw->tc", rows[windows], weight)
        out = out if bias is None else out + bias
        return torch.nn.functional.silu(out) if silu else out

    def scan(self, inputs: ScanInputs, delta: bool, pieces: Pieces, states: Tensor | None) -> Tensor:
        return chunked_scan(inputs, delta, pieces, states)

    def grouped(self, weights: Tensor, bias: Tensor | None, dtype: torch.dtype, frozen: bool) -> Grouped:
        return CastStack(_sorted_product, weights, bias, dtype)

    def scores(self, network: Network, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        # Only the raw logits are kept. What follows from them in float32 is made a few rows at a time, in the cache.
        def finish(raw: Tensor, targets: Tensor) -> Tensor:
            rows = torch.arange(len(raw), device=raw.device)
            return token_scores(network.traits.rule(raw.float()), rows, targets, temperature, entropy)

        size = max(1, (1 << 20 if hidden.is_cpu else 1 << 26) // network.vocabulary)
        slices = zip(network.project(hidden).split(size), targets.split(size), strict=True)
        parts: list = [checkpoint(finish, *tensors, use_reentrant=False) for tensors in slices]
        return torch.cat(parts)

    def sample(self, network: Network, hidden: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        return sample(network.logits(hidden), uniform, Sampling(temperature))


def _sorted_product(weights: Tensor, x: Tensor, routing: Routing) -> Tensor:
    choices, order, starts = routing
    rows = x.flatten(0, 1).index_select(0, order // (choices.shape[1] // x.shape[1]))
    out = torch.nn.functional.grouped_mm(rows, weights.mT, offs=starts[1:].int())
    return torch.empty_like(out).index_copy_(0, order, out).unflatten(0, choices.shape)


class CastStack:
    """A `Grouped` product by a function that takes its weights already cast, and no bias."""

    def __init__(
        self, product: Callable[..., Tensor], weights: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self._product, self._weights, self._bias = product, weights.to(dtype), None if bias is None else bias.to(dtype)

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        out = self._product(self._weights, x, routing)
        return out if self._bias is None else out + torch.nn.functional.embedding(routing.choices, self._bias)
