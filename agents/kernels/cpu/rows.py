"""What a layer does to each row between its products, each in one pass: norm, rotation, storing keys, the gate."""

import math
from typing import Any

import torch
from torch import Tensor

from ..linear import require_first_order
from .launching import Kernel, Operation
from .vectors import FLOAT, LANES, exp, full, function, if_less, inlined, load, store, total

_BLOCK = 16
"""Rows that a thread claims at a time."""


def _blocks(rows: int) -> int:
    return -(-rows // _BLOCK)


def _dense_rows(x: Tensor) -> Tensor:
    """[T, W] or [T, heads, W], with each of the T rows in one piece. They may lie apart."""
    return x if x.stride()[1:] == (x.shape[-1], 1)[3 - x.dim() :] else x.contiguous()


@function
def _rows(index: int, rows: int) -> range:
    return range(index * _BLOCK, min(rows, (index + 1) * _BLOCK))


@function
def _inverse_rms(x: Any, width: int, eps: float) -> Any:
    squares = full(0)
    for at in range(0, width, LANES):
        squares += load(x + at) * load(x + at)
    return FLOAT(1 / math.sqrt(total(squares) / width + eps))


@Kernel
def _norm(
    index: int, out: Any, x: Any, weight: Any, rows: int, stride: int, heads: int, width: int, eps: float
) -> None:
    for row in _rows(index, rows):
        for head in range(heads):
            source, target = x + (row * stride + head * width), out + (row * heads + head) * width
            inverse = _inverse_rms(source, width, eps)
            for at in range(0, width, LANES):
                store(target + at, load(source + at) * inverse * load(weight + at))


@Kernel
def _norm_backward(
    index: int, to_x: Any, to_weight: Any, to_out: Any, x: Any, weight: Any, rows: int, width: int, eps: float
) -> None:
    """Each block of rows sums into a row of `to_weight` of its own."""
    to_weight += index * width
    for row in _rows(index, rows):
        start = row * width
        inverse, along = _inverse_rms(x + start, width, eps), full(0)
        for at in range(0, width, LANES):
            to_one = load(to_out + (start + at)) * load(x + (start + at)) * inverse
            store(to_weight + at, load(to_weight + at) + to_one)
            along += to_one * load(weight + at)
        shrink = FLOAT(total(along) * inverse / width)
        for at in range(0, width, LANES):
            grad = load(to_out + (start + at)) * load(weight + at) - load(x + (start + at)) * shrink
            store(to_x + (start + at), grad * inverse)


class Norm(Operation):
    """`x / rms(x) * weight`.  [T, W] or [T, heads, W], and [W]"""

    @staticmethod
    def compute(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, out, (rows, *heads, width) = _dense_rows(x), x.new_empty(x.shape), x.shape
        _norm(_blocks(rows), out, x, weight, rows, x.stride(0), math.prod(heads), width, eps)
        return out

    @staticmethod
    def gradients(to_out: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor | None, ...]:
        x, width = x.contiguous(), weight.numel()
        rows = x.numel() // width
        to_x, to_weight = torch.empty_like(x), x.new_zeros(_blocks(rows), width, dtype=torch.float32)
        _norm_backward(_blocks(rows), to_x, to_weight, to_out, x, weight, rows, width, eps)
        return to_x, to_weight.sum(0), None


@Kernel
def _rotate(
    index: int, out: Any, x: Any, cos: Any, sin: Any, rows: int, stride: int, width: int, size: int, sign: int
) -> None:
    """Turn the first half of each head towards its second half, or with `sign` -1, back."""
    for row in _rows(index, rows):
        for at in range(0, size // 2, LANES):
            c, s = load(cos + (row * size + at)), load(sin + (row * size + at)) * sign
            for start in range(at, width, size):
                source, target = x + (row * stride + start), out + (row * width + start)
                first, second = load(source), load(source + size // 2)
                store(target, first * c - second * s)
                store(target + size // 2, second * c + first * s)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    rows, heads, size = x.shape
    out = x.new_empty(rows, heads, size)
    _rotate(_blocks(rows), out, x, cos, sin, rows, x.stride(0), heads * size, size, sign)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.cos, ctx.sin = cos, sin
        return _rotated(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        return _rotated(grads[0].contiguous(), ctx.cos, ctx.sin, -1), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """Rotary positions. The rows of `x` may lie apart.  [T, heads, D], [T, D], [T, D] -> [T, heads, D]"""
    return _Rotate.apply(x, cos, sin) if x.requires_grad else _rotated(x, cos, sin, 1)


@Kernel
def _put(
    index: int, keys: Any, values: Any, slots: Any, k: Any, v: Any,
    rows: int, k_stride: int, v_stride: int, k_width: int, v_width: int,
) -> None:  # fmt: skip
    for row in _rows(index, rows):
        for at in range(0, k_width, LANES):
            store(keys + (slots[row] * k_width + at), load(k + (row * k_stride + at)))
        for at in range(0, v_width, LANES):
            store(values + (slots[row] * v_width + at), load(v + (row * v_stride + at)))


def put(keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
    """`keys[slots], values[slots] = k, v`.  Pools [S, heads, D or Dv], [T], rows [T, heads, D or Dv]"""
    k, v, (rows, heads, size) = _dense_rows(k), _dense_rows(v), k.shape
    _put(_blocks(rows), keys, values, slots, k, v, rows, k.stride(0), v.stride(0), heads * size, heads * v.shape[2])


@inlined
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(if_less(x, -60, 60, 0 - x)))


@Kernel
def _gate(index: int, out: Any, x: Any, rows: int, width: int) -> None:
    for row in _rows(index, rows):
        for at in range(0, width, LANES):
            source = x + (2 * row * width + at)
            gate = load(source)
            store(out + (row * width + at), gate * load(source + width) * sigmoid(gate))


@Kernel
def _gate_backward(index: int, to_x: Any, to_out: Any, x: Any, rows: int, width: int) -> None:
    for row in _rows(index, rows):
        for at in range(0, width, LANES):
            source, target = x + (2 * row * width + at), to_x + (2 * row * width + at)
            gate = load(source)
            opening = sigmoid(gate)
            grad = load(to_out + (row * width + at)) * opening
            store(target, grad * load(source + width) * (1 + gate * (1 - opening)))
            store(target + width, grad * gate)


class Gate(Operation):
    """SiLU of each row's first half, times its second.  [T, 2 * W] -> [T, W]"""

    @staticmethod
    def compute(x: Tensor) -> Tensor:
        rows, width = x.shape
        out = x.new_empty(rows, width // 2)
        _gate(_blocks(rows), out, x, rows, width // 2)
        return out

    @staticmethod
    def gradients(to_out: Tensor, x: Tensor) -> tuple[Tensor | None, ...]:
        to_x = torch.empty_like(x)
        _gate_backward(_blocks(len(x)), to_x, to_out, x, *to_out.shape)
        return (to_x,)
