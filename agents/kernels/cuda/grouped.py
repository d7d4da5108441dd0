# pyright: basic, reportArgumentType=false, reportOperatorIssue=false, reportAttributeAccessIssue=false
"""Every expert's product in one launch, whose size does not depend on where the tokens go.

Rows are read and written where they lie. These are custom operators, so compiled layers and CUDA graphs can hold them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...model.experts import Routing


@triton.jit
def multiply(
    out: tensor, x: tensor, weights: tensor, order: tensor, starts: tensor,
    E: constexpr, N: constexpr, K: constexpr, SHARED: constexpr, BY_ROWS: constexpr,
    EXPERTS: constexpr, ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """A program for each block of columns of each tile of an expert's rows. Those past the last tile do nothing."""
    blocks: constexpr = (N + COLUMNS - 1) // COLUMNS
    tile, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    each = tl.arange(0, EXPERTS)
    tiles = (tl.load(starts + each + 1, each < E, 0) - tl.load(starts + each, each < E, 0) + ROWS - 1) // ROWS
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int64), 0)
    if expert < E:
        at = tl.load(starts + expert) + (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        live = at < tl.load(starts + expert + 1)
        choice, total = tl.load(order + at, live, 0), tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, K, DEPTH):
            depth = start + tl.arange(0, DEPTH)
            left = tl.load(
                x + choice[:, None] // SHARED * K + depth[None, :], live[:, None] & (depth < K)[None, :], 0.0
            )
            place = column[None, :] * K + depth[:, None] if BY_ROWS else depth[:, None] * N + column[None, :]
            right = tl.load(weights + expert * N * K + place, (depth < K)[:, None] & (column < N)[None, :], 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")  # float32 would default to 10 bits
        tl.store(out + choice[:, None] * N + column[None, :], total, live[:, None] & (column < N)[None, :])


@triton.jit
def sum_outer(
    out: tensor, left: tensor, right: tensor, order: tensor, starts: tensor,
    M: constexpr, N: constexpr, LEFT_SHARED: constexpr, RIGHT_SHARED: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """A program for each block of each expert's `left.T @ right`, summed over that expert's rows."""
    column, row = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    expert = tl.program_id(2).to(tl.int64)
    end, total = tl.load(starts + expert + 1), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(tl.load(starts + expert), end, DEPTH):
        at = start + tl.arange(0, DEPTH)
        choice, live = tl.load(order + at, at < end, 0)[:, None], (at < end)[:, None]
        a = tl.load(left + choice // LEFT_SHARED * M + row[None, :], live & (row < M)[None, :], 0.0)
        b = tl.load(right + choice // RIGHT_SHARED * N + column[None, :], live & (column < N)[None, :], 0.0)
        total = tl.dot(tl.trans(a), b, total, input_precision="ieee")
    tl.store(out + (expert * M + row[:, None]) * N + column[None, :], total, (row < M)[:, None] & (column < N)[None, :])


def blocks(rows: float, itemsize: int) -> dict[str, int]:
    """Sizes for experts with about so many rows each. With few, the time goes to reading the weights."""
    height = 16 if rows <= 16 else 64 if rows <= 128 or itemsize > 2 else 128
    warps = 8 if height == 128 or itemsize > 2 else 4
    return {"ROWS": height, "COLUMNS": 128, "DEPTH": 128 // itemsize, "num_warps": warps, "num_stages": 3}


@torch.library.custom_op("turngym::grouped", mutates_args=())
def _product(x: Tensor, weights: Tensor, order: Tensor, starts: Tensor, choices: int) -> Tensor:
    (experts, width, depth), by_rows = weights.shape, not weights.mT.is_contiguous()
    out, sizes = x.new_empty(len(x), choices, width), blocks(len(order) / experts, x.itemsize)
    tiles = len(order) // sizes["ROWS"] + min(experts, len(order))  # Each expert may leave one of them part empty.
    tensors = out, x.contiguous(), weights.contiguous() if by_rows else weights, order, starts
    with torch.cuda.device_of(x):
        multiply[(tiles * triton.cdiv(width, sizes["COLUMNS"]),)](
            *tensors, experts, width, depth, choices // x.shape[1], by_rows, triton.next_power_of_2(experts), **sizes
        )
    return out


@_product.register_fake
def _(x: Tensor, weights: Tensor, order: Tensor, starts: Tensor, choices: int) -> Tensor:
    return x.new_empty(x.shape[0], choices, weights.shape[1])


@torch.library.custom_op("turngym::grouped_outer", mutates_args=())
def _summed_outer(left: Tensor, right: Tensor, order: Tensor, starts: Tensor, choices: int) -> Tensor:
    """[T, C or 1, M], [T, C or 1, N] -> [E, M, N]"""
    experts, height, width = len(starts) - 1, left.shape[2], right.shape[2]
    out, sizes = left.new_empty(experts, height, width), blocks(height, left.itemsize)
    grid = triton.cdiv(width, sizes["COLUMNS"]), triton.cdiv(height, sizes["ROWS"]), experts
    shared = choices // left.shape[1], choices // right.shape[1]
    with torch.cuda.device_of(left):
        sum_outer[grid](out, left.contiguous(), right.contiguous(), order, starts, height, width, *shared, **sizes)
    return out


@_summed_outer.register_fake
def _(left: Tensor, right: Tensor, order: Tensor, starts: Tensor, choices: int) -> Tensor:
    return left.new_empty(starts.shape[0] - 1, left.shape[2], right.shape[2])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, order, starts, ctx.choices = inputs
    ctx.shared = x.shape[1] == 1
    ctx.save_for_backward(x if weights.requires_grad else None, weights, order, starts)


def _gradients(ctx: Any, to_out: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, *plan = *ctx.saved_tensors, ctx.choices
    to_x = to_weights = None
    to_out = to_out if to_out.stride(1) else to_out[:, :1]  # The gradient of a sum repeats its rows.
    if ctx.needs_input_grad[0]:
        to_x = _product(to_out, weights.mT, *plan)
        to_x = to_x.sum(1, keepdim=True) if ctx.shared else to_x
    if x is not None:  # in the order in which the weights are stored, which spares autograd a copy
        to_weights = _summed_outer(to_out, x, *plan) if weights.is_contiguous() else _summed_outer(x, to_out, *plan).mT
    return to_x, to_weights, None, None, None


_product.register_autograd(_gradients, setup_context=_keep)


def product(weights: Tensor, x: Tensor, routing: Routing) -> Tensor:
    """[E, N, K], [T, C or 1, K] -> [T, C, N]"""
    return _product(x, weights, routing.order, routing.starts, routing.choices.shape[1])
