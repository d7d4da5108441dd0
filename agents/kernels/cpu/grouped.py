"""Every expert's product in one launch. Rows are read and written where they lie, so none is copied to sort it.

A sampler's weights are packed into panels once. In training, a thread packs those that it needs into its own cache.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...model.experts import Routing
from ..linear import require_first_order
from .launching import Kernel
from .products import BLOCK, PANEL, panel_of_rows, step_of_columns, suits, tile
from .vectors import FEATURES, INDEX, LANES, ROWS, function, is_half, listed, load, prefetch, scratch, spaced, store

_PACKED, _ROWS, _COLUMNS = range(3)
"""How a stack lies in memory: as panels, as [E, N, K], or as [E, K, N]."""
_DEPTH = 128
"""Rows that a weight gradient sums at a time."""


def serves(weights: Tensor, dtype: torch.dtype, frozen: bool) -> bool:
    """A matrix unit, which torch uses, is faster with the many rows of an update."""
    wanted = frozen or dtype == torch.float32 or "+amx-bf16" not in FEATURES
    return wanted and suits(_stored(weights)[0])


def _stored(weights: Tensor) -> tuple[Tensor, int]:
    return (weights, _ROWS) if weights.is_contiguous() else (weights.mT, _COLUMNS)


@function
def _pack(out: Any, matrix: Any, layout: int, first: int, end: int, panels: int, depth: int) -> None:
    """A range of one expert's panels."""
    if layout == _ROWS:
        for panel in range(first, end):
            panel_of_rows(out + (panel - first) * PANEL * depth, matrix + panel * PANEL * depth, depth)
        return
    width = panels * PANEL
    for start in range(0, depth, LANES):
        for panel in range(first, end):
            for row in range(start, start + LANES, 2):
                at = matrix + (row * width + panel * PANEL)
                prefetch(at + LANES * width)
                prefetch(at + (LANES + 1) * width)
                step_of_columns(out + ((panel - first) * depth + row) * PANEL, at, at + width, True)


@Kernel
def _pack_all(expert: int, out: Any, weights: Any, layout: int, panels: int, depth: int) -> None:
    start = expert * panels * PANEL * depth
    _pack(out + start, weights + start, layout, 0, panels, panels, depth)


@Kernel
def _multiply(
    index: int, out: Any, x: Any, weights: Any, packed: Any, bias: Any, order: Any, starts: Any,
    layout: int, biased: int, shared: int, panels: int, depth: int, cuts: int, block: int,
) -> None:  # fmt: skip
    """One expert's rows, times one of `cuts` ranges of its panels. A row of `x` is `shared` by that many choices."""
    expert, cut, size = index // cuts, index % cuts, depth * PANEL
    begin, end = cut * panels // cuts, (cut + 1) * panels // cuts
    if starts[expert] == starts[expert + 1]:
        return
    right = scratch(0 if layout == _PACKED else (end - begin) * size, x)
    if layout == _PACKED:
        right = packed + (expert * panels + begin) * size
    else:
        _pack(right, weights + expert * panels * size, layout, begin, end, panels, depth)
    sources, bias = scratch(block + ROWS, INDEX), bias + expert * panels * PANEL
    for first in range(starts[expert], starts[expert + 1], block):
        rows = min(block, starts[expert + 1] - first)
        for row in range(rows + ROWS):
            sources[row] = order[first + min(row, rows - 1)] // shared
        pace = -(-PANEL // -(-rows // ROWS))  # at which the tiles, between them, prefetch the next panel
        for panel in range(begin, end):
            ahead, column = right + (min(panel + 1, end - 1) - begin) * size, panel * PANEL
            for row in range(0, rows, ROWS):
                b = right + (panel - begin) * size
                low, high = tile(x, listed(depth, sources + row), False, b, depth // 2, ahead, pace)
                ahead += pace * depth
                for i in range(ROWS):
                    if row + i < rows:
                        at, one, other = out + (order[first + row + i] * panels * PANEL + column), low[i], high[i]
                        if biased:
                            one, other = one + load(bias + column), other + load(bias + (column + LANES))
                        store(at, one)
                        store(at + LANES, other)


@function
def _gather(out: Any, source: Any, rows: Any, count: int, panels: int) -> None:
    """Panels of the `count` rows that begin at the offsets `rows`."""
    for row in range(0, count, 2):
        first, second = source + rows[row], source + rows[min(row + 1, count - 1)]
        for panel in range(panels):
            at = panel * PANEL
            step_of_columns(out + (panel * _DEPTH + row) * PANEL, first + at, second + at, row + 1 < count)
        prefetch(first + panels * PANEL)
        prefetch(second + panels * PANEL)


@Kernel
def _sum_outer(
    index: int, out: Any, left: Any, right: Any, order: Any, starts: Any,
    left_shared: int, right_shared: int, height: int, panels: int, cuts: int,
) -> None:  # fmt: skip
    """A range of the columns of `left.T @ right`, over one expert's rows. An expert without any gets zeros."""
    expert, cut, width, word = index // cuts, index % cuts, panels * PANEL, 2 if is_half(left) else 1
    begin, count = cut * panels // cuts, (cut + 1) * panels // cuts - cut * panels // cuts
    a, b = scratch(_DEPTH * PANEL, left), scratch(count * _DEPTH * PANEL, right)
    lefts, rights = scratch(_DEPTH, INDEX), scratch(_DEPTH, INDEX)
    out += expert * height * width + begin * PANEL
    for first in range(starts[expert], max(starts[expert + 1], starts[expert] + 1), _DEPTH):
        rows = min(_DEPTH, starts[expert + 1] - first)
        for row in range(rows):
            choice = order[first + row]
            lefts[row], rights[row] = choice // left_shared * height, choice // right_shared * width
        _gather(b, right + begin * PANEL, rights, rows, count)
        for top in range(0, height, PANEL):
            _gather(a, left + top, lefts, rows, 1)
            for panel in range(count):
                for row in range(0, PANEL, ROWS):
                    at = out + ((top + row) * width + panel * PANEL)
                    for i in range(ROWS):
                        prefetch(at + (i * width + PANEL))
                    steps = (rows + 1) // 2
                    low, high = tile(a + row * word, spaced(word, ROWS), True, b + panel * _DEPTH * PANEL, steps, b, 0)
                    for i in range(ROWS):
                        one, other = low[i], high[i]
                        if first > starts[expert]:
                            one, other = one + load(at + i * width), other + load(at + (i * width + LANES))
                        store(at + i * width, one)
                        store(at + (i * width + LANES), other)


def _compact(x: Tensor, routing: Routing) -> tuple[Tensor, int]:
    """The distinct rows in one piece, and how many choices share each. The gradient of a sum repeats its rows."""
    if x.shape[:2] not in (routing.choices.shape, (len(routing.choices), 1)):
        raise TypeError(f"rows {tuple(x.shape)} do not go with choices {tuple(routing.choices.shape)}")
    x = x if x.stride(1) else x[:, :1]
    return x.contiguous(), routing.choices.shape[1] // x.shape[1]


def _cuts(panels: int, panel_bytes: int, experts: int) -> int:
    """Into how many ranges an expert's panels are cut, so that each fits the cache and every thread has work."""
    return min(panels, max(-(-panels * panel_bytes // BLOCK), -(-4 * torch.get_num_threads() // experts)))


def _product(x: Tensor, weights: Tensor, bias: Tensor | None, routing: Routing, packed: Tensor | None = None) -> Tensor:
    (experts, width, depth), (x, shared) = weights.shape, _compact(x, routing)
    if x.shape[2] != depth or len(routing.starts) != experts + 1 or (packed is not None and x.dtype != packed.dtype):
        raise TypeError(f"{x.dtype} rows {tuple(x.shape)} do not go with experts {tuple(weights.shape)}")
    out, panels = x.new_empty(*routing.choices.shape, width), width // PANEL
    weights, layout = _stored(weights) if packed is None else (packed, _PACKED)
    # Packed panels need no room in the cache, and each cut interrupts their prefetching.
    cuts = _cuts(panels, (packed is None) * depth * PANEL * x.itemsize, min(experts, len(routing.order)) or 1)
    block = max(1, BLOCK // (depth * x.itemsize * (2 if packed is None else 1) * ROWS)) * ROWS
    tensors = x if packed is None else packed, out if bias is None else bias.contiguous(), routing.order, routing.starts
    _multiply(experts * cuts, out, x, weights, *tensors, layout, bias is not None, shared, panels, depth, cuts, block)
    return out


def _summed_outer(left: Tensor, right: Tensor, routing: Routing) -> Tensor:
    """[T, C or 1, M], [T, C or 1, N] -> [E, M, N] in float32"""
    (left, left_shared), (right, right_shared) = _compact(left, routing), _compact(right, routing)
    experts, height, panels = len(routing.starts) - 1, left.shape[2], right.shape[2] // PANEL
    out = left.new_empty(experts, height, right.shape[2], dtype=torch.float32)
    cuts, shared = _cuts(panels, _DEPTH * PANEL * right.itemsize, experts), (left_shared, right_shared)
    _sum_outer(experts * cuts, out, left, right, routing.order, routing.starts, *shared, height, panels, cuts)
    return out


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights)
        ctx.routing = routing
        return _product(x, weights, bias, routing)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        (x, weights), (to_out,), routing = ctx.saved_tensors, grads, ctx.routing
        to_x = to_weights = to_bias = None
        if ctx.needs_input_grad[0]:
            to_x = _product(to_out, weights.mT, None, routing)  # Autograd sums it over the choices that share a row.
        if x is not None:  # in the order in which the weights are stored, which spares autograd a copy
            by_rows = weights.is_contiguous()
            to_weights = _summed_outer(to_out, x, routing) if by_rows else _summed_outer(x, to_out, routing).mT
        if ctx.needs_input_grad[2]:
            to_bias = to_out.new_zeros(weights.shape[:2], dtype=torch.float32)
            to_bias.index_add_(0, routing.choices.flatten(), to_out.flatten(0, 1).float())
        return to_x, to_weights, to_bias, None


class Stack:
    """A `Grouped` product. The weights are cast as they are packed, and no copy is kept for the backward pass."""

    def __init__(self, weights: Tensor, bias: Tensor | None, dtype: torch.dtype, frozen: bool) -> None:
        self._weights, self._bias, self._dtype, self._frozen = weights, bias, dtype, frozen
        if frozen and bias is not None:
            self._bias = bias.clone()

    def __call__(self, x: Tensor, routing: Routing) -> Any:
        if self._frozen:
            return _product(x, self._weights, self._bias, routing, self._packed)
        return _Grouped.apply(x, self._weights, self._bias, routing)

    @cached_property
    def _packed(self) -> Tensor:
        experts, width, depth = self._weights.shape
        out = torch.empty(self._weights.numel(), dtype=self._dtype)
        _pack_all(experts, out, *_stored(self._weights), width // PANEL, depth)
        return out
