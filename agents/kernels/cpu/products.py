"""Linear layers in float32, and in bfloat16 on processors with AVX-512's dot product of pairs but no matrix unit.

A sampler's pass has few rows, so reading the weights takes about as long as multiplying by them. These products read
the next weights while they multiply by the last, which oneDNN's do not, and write weight gradients in float32.

The right factor is cut into *panels*, two vectors wide. A *step* of the sum takes two of a panel's rows: in float32 one
after the other, and in bfloat16 interleaved, with a pair of neighbours along the depth in each lane.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from ..linear import require_first_order
from .launching import Kernel
from .vectors import (
    FEATURES,
    LANES,
    ROWS,
    full,
    function,
    inlined,
    is_half,
    load,
    outer,
    prefetch,
    rolled,
    single_outer,
    spaced,
    store,
    store_pairs,
    store_transposed,
    zeros,
)

PANEL = 2 * LANES
_STEP = 2 * PANEL
BLOCK = 3 << 17 if LANES == 16 else 3 << 16
"""Bytes of the left factor that stay in the second-level cache while the panels pass."""


def serve(weights: Sequence[Tensor], dtype: torch.dtype) -> bool:
    return all(map(suits, weights)) and _work(dtype)


def suits(weight: Tensor) -> bool:
    """Whether the kernels can read this matrix, or this stack of them."""
    plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.dtype in (torch.float32, torch.bfloat16)
    return plain and weight.is_contiguous() and not math.gcd(*weight.shape[-2:]) % PANEL


@cache
def _work(dtype: torch.dtype) -> bool:
    """Whether they are the fastest here, and are right. A model's probe may not try them."""
    halves = "+avx512bf16" in FEATURES and "+amx-bf16" not in FEATURES
    if not (halves if dtype == torch.bfloat16 else dtype == torch.float32 and "+fma" in FEATURES):
        return False
    weight, eye = torch.arange(PANEL * PANEL, device="cpu").view(PANEL, PANEL).float(), torch.eye(PANEL, device="cpu")
    try:
        return torch.equal(multiply(pack_rows([weight], dtype), None, eye.to(dtype)), weight.T.to(dtype))
    except Exception:
        return False


@function
def panel_of_rows(out: Any, source: Any, depth: int) -> None:
    """`PANEL` rows of the source become the columns of a panel."""
    word = 2 if is_half(out) else 1
    for start in range(0, depth, word * LANES):
        for row in range(PANEL):
            prefetch(source + (PANEL * depth + start * PANEL + row * word * LANES))
        for row in range(0, PANEL, LANES):
            store_transposed(out + (start * PANEL + row * word), word * PANEL, source + (row * depth + start), depth)


@inlined
def step_of_columns(out: Any, first: Any, second: Any, paired: bool) -> None:
    """`PANEL` columns of two rows become a step of a panel. Unless they are `paired`, zeros stand for the second."""
    for lane in range(0, PANEL, LANES):
        one, other = load(first + lane), load(second + lane) if paired else full(0)
        if is_half(out):
            store_pairs(out + 2 * lane, one, other)
        else:
            store(out + lane, one)
            store(out + (PANEL + lane), other)


@inlined
def tile(a: Any, offsets: Any, packed: bool, b: Any, steps: int, ahead: Any, pace: int) -> tuple[Any, Any]:
    """The rows at `a + offsets`, or the columns of a `packed` panel, times the panel `b`.

    Meanwhile it prefetches from `ahead`, `2 * pace` numbers for each step.
    """
    low, high = zeros(), zeros()
    advance, apart = (_STEP, PANEL) if packed else (2, 1)
    for _ in range(steps):
        rolled()
        prefetch(ahead)
        prefetch(ahead + pace)
        if is_half(b):
            low, high = outer(low, a, offsets, b), outer(high, a, offsets, b + PANEL)
        else:
            low, high = single_outer(low, a, offsets, load(b)), single_outer(high, a, offsets, load(b + LANES))
            low = single_outer(low, a + apart, offsets, load(b + PANEL))
            high = single_outer(high, a + apart, offsets, load(b + (PANEL + LANES)))
        a, b, ahead = a + advance, b + _STEP, ahead + 2 * pace
    return low, high


@Kernel
def _pack_rows(panel: int, out: Any, source: Any, depth: int) -> None:
    panel_of_rows(out + panel * PANEL * depth, source + panel * PANEL * depth, depth)


@Kernel
def _pack_columns(index: int, out: Any, source: Any, rows: int, width: int, steps: int) -> None:
    """Columns stay columns."""
    first = index * PANEL
    for column in range(0, width, PANEL):
        for row in range(first, min(first + PANEL, rows), 2):
            at = source + (row * width + column)
            step_of_columns(out + (column * 2 * steps + row * PANEL), at, at + width, row + 1 < rows)


def pack_rows(weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Matrices [N, K], joined along N, as the right factor [K, N]."""
    sizes, depth = [len(weight) // PANEL for weight in weights], weights[0].shape[1]
    out = torch.empty(sum(sizes), depth // 2, PANEL, 2, dtype=dtype)
    for part, weight in zip(out.split_with_sizes(sizes), weights, strict=True):
        _pack_rows(len(part), part, weight, depth)
    return out


def pack_columns(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Matrices [K, N], joined along K, as the right factor [K, N]."""
    sizes, width = [(len(part) + 1) // 2 for part in parts], parts[0].shape[1]
    out = torch.empty(width // PANEL, sum(sizes), PANEL, 2, dtype=dtype)
    for piece, part in zip(out.split_with_sizes(sizes, 1), parts, strict=True):
        _pack_columns(-(-len(part) // PANEL), piece, part, len(part), width, sum(sizes))
    return out


@Kernel
def _multiply(
    index: int, out: Any, left: Any, right: Any, bias: Any, onto: Any, biased: int, added: int, packed: int,
    rows: int, panels: int, steps: int, block: int, cuts: int,
) -> None:  # fmt: skip
    """One block of rows, times one of `cuts` ranges of panels. A `packed` left factor is the transpose of panels."""
    first, cut, size = index // cuts * block, index % cuts, steps * _STEP
    last, word = min(first + block, rows), 2 if is_half(left) else 1
    tiles = (last - first + ROWS - 1) // ROWS
    pace = (PANEL + tiles - 1) // tiles  # at which the tiles, between them, prefetch the next panel
    end = (cut + 1) * panels // cuts
    for panel in range(cut * panels // cuts, end):
        ahead = right + min(panel + 1, end - 1) * size
        for row in range(first, last, ROWS):
            a = left + (row // PANEL * size + row % PANEL * word if packed else row * 2 * steps)
            offsets = spaced(word if packed else 2 * steps, last - row)
            low, high = tile(a, offsets, packed != 0, right + panel * size, steps, ahead, pace)
            ahead += 2 * pace * steps
            for i in range(ROWS):
                if row + i < last:
                    at, one, other = ((row + i) * panels + panel) * PANEL, low[i], high[i]
                    if biased:
                        one, other = one + load(bias + panel * PANEL), other + load(bias + (panel * PANEL + LANES))
                    if added:
                        one, other = one + load(onto + at), other + load(onto + (at + LANES))
                    store(out + at, one)
                    store(out + (at + LANES), other)


@lru_cache(maxsize=4096)
def _cut_up(rows: int, panels: int, steps: int, itemsize: int, threads: int) -> tuple[int, tuple[int, ...]]:
    """The number of pieces of work, and the sizes that `_multiply` takes."""
    blocks = max(1, -(-rows * 2 * steps * itemsize // BLOCK))
    block = max(1, -(-rows // (blocks * PANEL))) * PANEL
    blocks = -(-rows // block)
    wanted = threads * min(32, 1 + rows // 96)  # more would even out the threads, but each interrupts the prefetching
    cuts = min(panels, -(-wanted // max(1, blocks)))
    return blocks * cuts, (rows, panels, steps, block, cuts)


def multiply(right: Tensor, bias: Tensor | None, left: Tensor, onto: Tensor | None = None) -> Tensor:
    """The product, plus `bias` and `onto`.  Panels of [K, N], [N], [..., K], [..., N] -> [..., N]"""
    (*leading, depth), (panels, steps, _, _) = left.shape, right.shape
    if depth != 2 * steps or left.dtype != right.dtype:
        raise TypeError(f"a product takes {right.dtype} rows of {2 * steps}, and not {left.dtype} rows of {depth}")
    out = left.new_empty(*leading, panels * PANEL)
    count, sizes = _cut_up(math.prod(leading), panels, steps, left.itemsize, torch.get_num_threads())
    terms = out if bias is None else bias, out if onto is None else onto.contiguous()
    _multiply(count, out, left.contiguous(), right, *terms, bias is not None, onto is not None, False, *sizes)
    return out


def _multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Panels of [K, M], panels of [K, N] -> [M, N] in float32"""
    out = left.new_empty(len(left) * PANEL, len(right) * PANEL, dtype=torch.float32)
    count, sizes = _cut_up(len(out), len(right), right.shape[1], left.itemsize, torch.get_num_threads())
    _multiply(count, out, left, right, out, out, False, False, True, *sizes)
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, onto: Tensor | None, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[3:]) else None, *weights)
        return multiply(pack_rows(weights, x.dtype), bias, x, onto)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        (x, *weights), wanted, to_out = ctx.saved_tensors, ctx.needs_input_grad, grads[0].contiguous()
        rows, to_weights = to_out.view(-1, to_out.shape[-1]), [None] * len(weights)
        to_x = multiply(pack_columns(weights, to_out.dtype), None, to_out) if wanted[0] else None
        if x is not None:
            left, right = (pack_columns([each.reshape(-1, each.shape[-1]).contiguous()], x.dtype) for each in (rows, x))
            parts = left.split_with_sizes([len(weight) // PANEL for weight in weights])
            to_weights = [_multiply_transposed(part, right) for part in parts]
        return to_x, rows.sum(0) if wanted[1] else None, to_out if wanted[2] else None, *to_weights


def linear(x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, onto: Tensor | None = None) -> Any:
    """Differentiable. The weights are cast as they are packed, and no copy of them is kept for the backward pass."""
    return _Linear.apply(x, bias, onto, *weights)
