"""Recurrent and convolutional layers on flat batches.

The batch is cut into *pieces*, inside which no sequence branches off. A piece starts from the state that its parent
left, which is in this batch or, for the sampler, in a pool. Every layer is this one recurrence, for each head:

    S = exp(g) * S;    S += outer(k, beta * (v - k @ S));    out = q @ S

Gated delta networks have one `g` for a head, and Kimi's have one for each row of S. Mamba 2 lacks the term `k @ S`.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from .attention import Segment, UnsupportedError

LAYER_TYPES = {"linear_attention", "conv", "hybrid"}


@dataclass
class Pieces:
    """Each array has a number for each piece. A parent comes before its children, and -1 means none."""

    rows: np.ndarray
    """Its first row in the batch."""
    lengths: np.ndarray
    parents: np.ndarray
    """The piece of this batch that it continues."""
    before: np.ndarray
    """The slot of the token that it follows."""
    last: np.ndarray
    """The slot of its last token."""
    sources: np.ndarray
    targets: np.ndarray
    """Where it reads its first state and writes its last. Without a pool, these are pieces' own numbers."""

    @classmethod
    def cut(cls, segments: Sequence[Segment], after: Collection[int] = ()) -> Self:
        """The segments, cut wherever another begins, and `after` these slots."""
        written = np.concatenate([each.slots[-each.new :] for each in segments])
        firsts = np.cumsum([0, *(each.new for each in segments[:-1])])
        before = np.roll(written, 1)
        before[firsts] = [each.slots[-each.new - 1] if len(each.slots) > each.new else -1 for each in segments]
        ends = np.flatnonzero(np.isin(written, [*before[firsts], *after])) + 1
        bounds = np.unique(np.concatenate([firsts, ends, [len(written)]]))
        rows, last = bounds[:-1], written[bounds[1:] - 1]
        ending, parents = dict[int, int](), np.empty_like(rows)
        for index, (start, end) in enumerate(zip(before[rows].tolist(), last.tolist(), strict=True)):
            parents[index] = ending.get(start, -1)
            ending[end] = index
        return cls(rows, np.diff(bounds), parents, before[rows], last, parents, np.arange(len(rows)))


class ScanInputs(NamedTuple):
    """For H heads, which share G queries and keys."""

    q: Tensor
    k: Tensor
    """[T, G, K]"""
    v: Tensor
    """[T, H, V]"""
    g: Tensor
    """[T, H, 1 or K]"""
    beta: Tensor
    """[T, H]"""


class RecurrentKernels(Protocol):
    def convolve(self, rows: Tensor, windows: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        """Each window's rows, weighed for each channel.  [R, C], [T, W], [C, W], [C] -> [T, C]"""
        ...

    def scan(self, inputs: ScanInputs, delta: bool, pieces: Pieces, states: Tensor | None) -> Tensor:
        """The recurrence, with or without the `delta` term. A pool of `states` is [N, H, K, V].  -> [T, H, V]"""
        ...


class StatePool:
    """A sampler's states. Each tensor is made when a layer first asks for it, and grows to `size` states."""

    def __init__(self, size: int = 0) -> None:
        self.size, self.tensors = size, dict[tuple[int, str], Tensor]()

    def of(self, layer: int, kind: str, like: Tensor, *shape: int) -> Tensor:
        held = self.tensors.get((layer, kind), like.new_empty(0, *shape))
        if len(held) < self.size:
            self.tensors[layer, kind] = like.new_empty(self.size, *shape)
            self.tensors[layer, kind][: len(held)] = held
        return self.tensors[layer, kind]


class Recurrence:
    """The plan for one flat batch. It reaches every layer through the keyword `recur`."""

    def __init__(self, kernels: RecurrentKernels, pieces: Pieces, pool: StatePool | None = None) -> None:
        self.kernels, self.pieces, self.pool = kernels, pieces, pool
        self._resumed = np.flatnonzero((pieces.parents < 0) & (pieces.sources >= 0))
        self._windows: dict[int, Tensor] = {}

    def scan(self, layer: int, inputs: ScanInputs, delta: bool) -> Tensor:
        inputs = ScanInputs(*(each.float() for each in inputs))
        _, heads, width = inputs.v.shape
        states = self.pool and self.pool.of(layer, "state", inputs.v, heads, inputs.k.shape[2], width)
        return self.kernels.scan(inputs, delta, self.pieces, states)

    def convolve(self, layer: int, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        """A causal convolution over each token's ancestors. Its state is their last inputs.  [T, C] -> [T, C]"""
        return self.kernels.convolve(*self.ancestors(layer, "history", x, weight.shape[1]), weight, bias, silu)

    def ancestors(self, layer: int, kind: str, x: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Rows, and which of them are each token's last `width`, ending with its own. Before a sequence lie zeros.

        A sampler keeps what later tokens need as the layer's state of this `kind`.  [T, C] -> [R, C], [T, W]
        """
        pieces, channels = self.pieces, x.shape[1]
        if width not in self._windows:
            self._windows[width] = torch.from_numpy(self._window_rows(len(x), width)).to(x.device)
        windows, parts = self._windows[width], [x, x.new_zeros(1, channels)]
        if not self.pool:
            return torch.cat(parts), windows
        history = self.pool.of(layer, kind, x, width - 1, channels)
        rows = torch.cat([*parts, history[pieces.sources[self._resumed]].flatten(0, 1)])
        history[pieces.targets] = rows[windows[pieces.rows + pieces.lengths - 1, 1:]]
        return rows, windows

    def _window_rows(self, count: int, width: int) -> np.ndarray:
        """Rows of the batch, then one of zeros, then the resumed pieces' histories.  -> [T, W], the oldest first"""
        pieces, kept = self.pieces, width - 1
        previous = np.arange(count + 1 + len(self._resumed) * kept) - 1
        previous[count] = count
        ends = np.append(pieces.rows + pieces.lengths - 1, count)  # A parent of -1 reads the zeros.
        previous[pieces.rows] = ends[pieces.parents]
        previous[pieces.rows[self._resumed]] = count + kept * np.arange(1, len(self._resumed) + 1)
        columns = [np.arange(count)]
        for _ in range(kept):
            columns.append(previous[columns[-1]])
        return np.stack(columns[::-1], 1)


def _convolve(
    conv: Any, x: Tensor, _cache: None, index: int, activation: str | None = None, *, recur: Recurrence, **_: Any
) -> Tensor:
    if activation not in (None, "silu", "swish") or conv.dilation != (1,):
        raise UnsupportedError("its convolution is of a kind that is not implemented")
    return recur.convolve(index, x[0].T, conv.weight[:, 0], conv.bias, bool(activation)).T[None]


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, recur: Recurrence, layer: int, **options: Any
) -> tuple[Tensor, None]:
    q, k = q[0].float(), k[0].float()
    if options["use_qk_l2norm_in_kernel"]:
        q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    inputs = ScanInputs(q * q.shape[2] ** -0.5, k, v[0], g[0].reshape(*beta.shape[1:], -1), beta[0])
    return recur.scan(layer, inputs, delta=True).to(v.dtype)[None], None


def _mamba2(
    mixer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, _cache: None, *, recur: Recurrence, **_: Any
) -> Any:
    dt = softplus(dt[0] + mixer.dt_bias).clamp(*mixer.time_step_limit).float()
    x, b, c = x[0].unflatten(1, (mixer.num_heads, -1)), *(each[0].unflatten(1, (mixer.n_groups, -1)) for each in (b, c))
    inputs = ScanInputs(c, b, x, (-mixer.A_log.float().exp() * dt)[..., None], dt)
    return recur.scan(mixer.layer_idx, inputs, delta=False).addcmul(x, mixer.D[:, None]).flatten(1)[None]


_SCANS = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2,
}


def calling(function: Callable[..., Any], ours: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of a stock function that finds `ours` in place of the globals of those names."""
    stock = inspect.unwrap(function)
    return FunctionType(stock.__code__, stock.__globals__ | ours, None, stock.__defaults__, stock.__closure__)


@cache
def _flat_forward(kind: type) -> Callable[..., Tensor] | None:
    """A copy of a stock layer's `forward` that calls our functions in place of transformers'. None for other layers."""
    stock = inspect.unwrap(kind.forward)
    names = getattr(getattr(stock, "__code__", None), "co_names", ())
    if "causal_conv1d_forward" not in names or not (_SCANS.keys() & names or kind.__name__.endswith("ShortConv")):
        return None
    return calling(stock, _SCANS | {"causal_conv1d_forward": _convolve})


def adopt_recurrent_layers(view: nn.Module) -> None:
    for module in view.modules():
        if forward := _flat_forward(type(module)):
            # A copy, since a layer that referred to itself would keep its weights until the collector ran.
            module.forward = partial(forward, copy.copy(module), layer=module.layer_idx)


def require_known_recurrence(decoder: nn.Module, layer_types: Sequence[str], known: Sequence[nn.Module]) -> None:
    """A state that is weak in a short probe would go unnoticed there, so every such layer must be ours or `known`."""
    ours = [module for module in decoder.modules() if _flat_forward(type(module))]
    served = {part for module in (*ours, *known) for part in module.modules()}
    others = any(isinstance(module, nn.Conv1d) and module not in served for module in decoder.modules())
    if others or len(ours) < sum(kind in LAYER_TYPES for kind in layer_types):
        raise UnsupportedError("it has recurrent or convolutional layers of a kind that is not implemented")
