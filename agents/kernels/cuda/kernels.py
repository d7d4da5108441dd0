"""The kernels as one model uses them. They serve it only after matching the portable code on this very device."""

import importlib.util
import random
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...model.attention import Attend, AttentionRule, HeadShape, Index, Segment, UnsupportedError
from ...model.experts import Grouped, Routing, experts_of
from ...model.network import Kernels, Network, Runner
from ...model.probe import full_precision
from ...model.recurrent import Pieces, Recurrence, ScanInputs, StatePool
from ...model.tree import Tree
from ..portable import CastStack, PortableKernels
from ..tiled_attention import TiledAttention
from . import grouped, head, recurrent
from .attention import SlotAttention, TreeAttention, tile_length
from .compiling import LayerCompiler
from .runner import GraphRecorder, KernelRunner

_WORTH_COMPILING = 100_000_000
"""Weights. A smaller model gains too little in a run to win the compilation back."""


class CudaKernels(PortableKernels):
    def __init__(self, network: Network) -> None:
        """Raises `UnsupportedError` if anything gives another result than the portable code."""
        super().__init__(network.device)
        self.dtype, self.tile = network.dtype, tile_length(network.model.config)
        for experts in experts_of(network.model):  # so that the trials below run the products that will serve
            experts.kernels = self
        self.recorder: Any = GraphRecorder if not network.traits.state_size and _can_be_recorded(network) else None
        self.name = " with Triton kernels" + " and CUDA graphs" * bool(self.recorder)
        self._has_fla = self.dtype != torch.float32 and bool(importlib.util.find_spec("fla"))  # It rounds float32.
        large = network.model.num_parameters() >= _WORTH_COMPILING
        self.compiler = LayerCompiler() if self.recorder and large else None
        with torch.inference_mode(False), torch.enable_grad(), full_precision():
            for heads in set(network.traits.layers.values()):
                self._prove_attention(network, heads)
            self._prove_head(network)
            if experts_of(network.model):
                self._prove_experts()
        self._prove_runner(network)
        if network.traits.state_size:
            self._prove_scan(network)

    def serving(self, device: torch.device, dtype: torch.dtype) -> Kernels:
        return self if (device, dtype) == (self.device, self.dtype) else PortableKernels(device)

    def compile(self, network: Network) -> None:
        if self.compiler:
            self.compiler(network.model)

    def runner(self, network: Network, capacity: int) -> Runner:
        if network.traits.state_size:
            return super().runner(network, capacity)
        return KernelRunner(network, capacity, self.recorder)

    def attention(self, network: Network, segments: Sequence[Segment]) -> Attend:
        if torch.is_grad_enabled():  # The backward kernel needs a whole tree.
            return super().attention(network, segments)
        return SlotAttention(segments, self.device, self.tile)

    def tree_attention(self, network: Network, segments: Sequence[Segment]) -> TreeAttention:
        return TreeAttention(segments, self.device, self.tile)

    def scan(self, inputs: ScanInputs, delta: bool, pieces: Pieces, states: Tensor | None) -> Tensor:
        if states is not None:
            return recurrent.scan_pool(inputs, delta, pieces, states)
        if self._has_fla:
            return recurrent.scan_tree(inputs, delta, pieces, self.dtype)
        return super().scan(inputs, delta, pieces, states)

    def grouped(self, weights: Tensor, bias: Tensor | None, dtype: torch.dtype, frozen: bool) -> Grouped:
        return CastStack(grouped.product, weights, bias, dtype)

    def scores(self, network: Network, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        if (rule := network.traits.rule).offset is None:
            return head.scores(network.project(hidden), targets, rule.scale, rule.cap, temperature)[:, : 1 + entropy]
        return super().scores(network, hidden, targets, temperature, entropy)

    def _prove_attention(self, network: Network, heads: HeadShape) -> None:
        trunk = [0] * 70
        tree = Tree.pack([trunk + [1] * 9, [*trunk, 2], [3] * 5])
        shapes = (heads.queries, heads.size), (heads.keys, heads.size), (heads.keys, heads.value_size)
        shapes = [(len(tree.tokens), *shape) for shape in shapes] + [(heads.queries,)] * heads.has_sinks
        keys = torch.arange(len(tree.tokens), device=self.device).cos()[:, None]
        index = Index(keys[:, None], keys, 4, 5) if heads.index_size else None

        def run(attend: Attend, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
            return attend(0, q, k, v, AttentionRule(heads.size**-0.5, heads.mask, heads.softcap, sinks, index))

        portable, ours = TiledAttention(tree.segments, network), self.tree_attention(network, tree.segments)
        self._compare("attention", partial(run, ours), partial(run, portable), shapes)

    @torch.no_grad()
    def _prove_scan(self, network: Network) -> None:
        """Run a tree through the model, with and without a pool, and compare each layer's recurrence."""
        tree, checking = Tree.pack([[0] * 70 + [1] * 9, [0] * 70 + [2], [3] * 5]), PortableKernels(self.device)
        pieces, portable = Pieces.cut(tree.segments), PortableKernels(self.device)

        def both(*given: Any) -> Tensor:
            self._require_close("recurrence", self.scan(*given), expected := portable.scan(*given))
            return expected

        vars(checking)["scan"] = both
        for pool in None, StatePool(len(pieces.rows)):
            attend = portable.attention(network, tree.segments)
            network.flat(tree.tokens, tree.segments, attend, recur=Recurrence(checking, pieces, pool))

    def _prove_head(self, network: Network) -> None:
        rule, targets = network.traits.rule, torch.tensor([0, network.vocabulary - 1], device=self.device)

        def portable(raw: Tensor) -> Tensor:
            policy = torch.distributions.Categorical(logits=rule(raw) / 0.5)
            return torch.stack([policy.log_prob(targets), policy.entropy()], 1)

        if rule.offset is None:
            shapes = [(len(targets), network.vocabulary)]
            self._compare("head", lambda raw: head.scores(raw, targets, rule.scale, rule.cap, 0.5), portable, shapes)

    def _prove_experts(self) -> None:
        routing = Routing.of(torch.arange(40, device=self.device).view(20, 2) ** 2 % 5, 5)

        def run(kernels: Kernels, x: Tensor, weights: Tensor) -> Tensor:
            return kernels.grouped(weights, None, x.dtype, False)(x, routing)

        portable = PortableKernels(self.device)
        self._compare("experts", partial(run, self), partial(run, portable), [(20, 1, 72), (5, 136, 72)])

    def _compare(self, name: str, ours: Callable, portable: Callable, shapes: Sequence[tuple[int, ...]]) -> None:
        """Results and gradients on random inputs, against the portable code in float32."""
        generator = torch.Generator().manual_seed(0)  # the run's own random stream stays as it is

        def random_tensor(shape: Sequence[int]) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(self.device, self.dtype)

        inputs = [random_tensor(shape).requires_grad_() for shape in shapes]
        got, expected = ours(*inputs), portable(*(x.float() for x in inputs))
        grad = random_tensor(got.shape)
        got, expected = ((out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))) for out in (got, expected))
        for pair in zip(got, expected, strict=True):
            self._require_close(name, *pair)

    @torch.inference_mode()
    def _prove_runner(self, network: Network) -> None:
        """Decode a sequence, through a bucket's plain pass, capture and replay, and compare with plain passes."""
        tokens = random.Random(0).choices(range(network.vocabulary), k=9)
        slots = torch.arange(len(tokens), device="cpu").numpy()
        if self.recorder:
            runners = [KernelRunner(network, len(tokens), recorder) for recorder in (self.recorder, None)]
            for start, end in (0, 5), (5, 8), (8, 9):
                batch = tokens[start:end], [Segment(slots[:end], end - start)], [end - start - 1]
                self._require_close("graph", *(runner.forward(*batch) for runner in runners))

    def _require_close(self, name: str, ours: Tensor, expected: Tensor) -> None:
        tolerance = 1e-3 if self.dtype == torch.float32 else 3e-2
        if not (ours.float() - expected.float()).norm() <= tolerance * expected.float().norm():
            raise UnsupportedError(f"the {name} kernel does not match the portable code")


@torch.no_grad()
def _can_be_recorded(network: Network) -> bool:
    """Whether a pass runs on a GPU without the host waiting for it, which no graph can."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        if not q.dtype == k.dtype == v.dtype == network.dtype:
            raise UnsupportedError("its attention has a precision of its own")
        return q.new_zeros(*q.shape[:2], v.shape[2])

    ids = torch.arange(2, device=network.device)[None]
    inputs = {"input_ids": ids, "position_ids": ids, "use_cache": False, "attend": attend}
    network.body(**inputs)
    if not ids.is_cuda:
        return False
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        network.body(**inputs)
    except RuntimeError:  # as where experts are picked in Python
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True
