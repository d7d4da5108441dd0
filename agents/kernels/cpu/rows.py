"""What a layer does to each row between its products, each in one pass: norm, rotation, storing keys, the gate."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..linear import require_first_order
from .launching import Kernel, Operation
from .vectors import FLOAT, LANES, exp, full, function, if_less, inlined, load, load_pairs, store, store_pairs, total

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
    index: int, out: Any, x: Any, weight: Any, rows: int, stride: int, heads: int, width: int, apart: int, eps: float
) -> None:
    """The heads' weights lie `apart`, which is 0 if they share them."""
    for row in _rows(index, rows):
        for head in range(heads):
            source, target = x + (row * stride + head * width), out + (row * heads + head) * width
            inverse = _inverse_rms(source, width, eps)
            for at in range(0, width, LANES):
                store(target + at, load(source + at) * inverse * load(weight + (head * apart + at)))


@Kernel
def _norm_backward(
    index: int, to_x: Any, to_weights: Any, to_out: Any, x: Any, weights: Any,
    rows: int, width: int, groups: int, eps: float,
) -> None:  # fmt: skip
    """Each block of rows sums into a row of `to_weights` of its own."""
    for row in _rows(index, rows):
        start, group = row * width, row % groups
        weight, to_weight = weights + group * width, to_weights + (index * groups + group) * width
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
    """`x / rms(x) * weight`.  [T, W] or [T, heads, W], and [W] or [heads, W]"""

    @staticmethod
    def compute(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x, out, (rows, *heads, width) = _dense_rows(x), x.new_empty(x.shape), x.shape
        _norm(
            _blocks(rows), out, x, weight, rows, x.stride(0), math.prod(heads), width, width * (weight.dim() - 1), eps
        )
        return out

    @staticmethod
    def gradients(to_out: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor | None, ...]:
        x, width = x.contiguous(), x.shape[-1]
        rows = x.numel() // width
        to_x, to_weight = torch.empty_like(x), x.new_zeros(_blocks(rows), *weight.shape, dtype=torch.float32)
        _norm_backward(_blocks(rows), to_x, to_weight, to_out, x, weight, rows, width, weight.numel() // width, eps)
        return to_x, to_weight.sum(0), None


@Kernel
def _rotate(
    index: int, out: Any, x: Any, cos: Any, sin: Any,
    rows: int, stride: int, heads: int, size: int, half: int, angles: int, back: int,
) -> None:  # fmt: skip
    """Turn the first `half` numbers of each head towards the next, or `back`. The rest of a head stays as it is."""
    for row in _rows(index, rows):
        source, target = x + row * stride, out + row * heads * size
        for at in range(0, half, LANES):
            one, other = row * angles + at, (row + 1) * angles - half + at
            c, d, s, t = load(cos + one), load(cos + other), load(sin + one), load(sin + other)
            if back:
                s, t = 0 - t, 0 - s
            for start in range(at, heads * size, size):
                first, second = load(source + start), load(source + (start + half))
                store(target + start, first * c - second * s)
                store(target + (start + half), second * d + first * t)
        for at in range(2 * half, size, LANES):
            for start in range(at, heads * size, size):
                store(target + start, load(source + start))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, half: int, back: bool) -> Tensor:
    x, out, (rows, heads, size) = _dense_rows(x), x.new_empty(x.shape), x.shape
    _rotate(_blocks(rows), out, x, cos, sin, rows, x.stride(0), heads, size, half, cos.shape[-1], back)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, half: int) -> Tensor:
        ctx.angles = cos, sin, half
        return _rotated(x, cos, sin, half, False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        cos, sin, half = ctx.angles
        return _rotated(grads[0], cos, sin, half, True), None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, half: int = 0) -> Any:
    """Rotary positions on the first `2 * half` numbers of each head, or on all.

    [T, heads, D], and angles [T, half or 2 * half] -> [T, heads, D]
    """
    half = half or x.shape[2] // 2
    return _Rotate.apply(x, cos, sin, half) if x.requires_grad else _rotated(x, cos, sin, half, False)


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


class GateForm(NamedTuple):
    """`g * sigmoid(slope * g + cubic * g ** 3) * (u + shift)`, with `g` at most `limit`, and `u` within it of 0."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float = math.inf
    paired: bool = False
    """Whether the `g` and `u` of a row alternate. Otherwise all its `g` come first."""


SILU = GateForm()


@inlined
def _factors(gates: Any, ups: Any, at: int, paired: int, limit: float) -> tuple[Any, Any, Any, Any]:
    """Both as they are given, and within the limit."""
    g, u = load_pairs(gates + 2 * at) if paired else (load(gates + at), load(ups + at))
    return g, u, if_less(limit, g, limit, g), if_less(limit, u, limit, if_less(u, -limit, -limit, u))


@Kernel
def _gate(
    index: int, out: Any, gates: Any, ups: Any, shares: Any, rows: int, width: int, stride: int, up_stride: int,
    offset: int, weighed: int, slope: float, cubic: float, shift: float, limit: float, paired: int,
) -> None:  # fmt: skip
    for row in _rows(index, rows):
        share = shares[row] if weighed else FLOAT(1)
        for at in range(0, width, LANES):
            _, _, g, u = _factors(gates + row * stride, ups + (row * up_stride + offset), at, paired, limit)
            store(out + (row * width + at), g * (u + shift) * share * sigmoid(g * (slope + cubic * g * g)))


@Kernel
def _gate_backward(
    index: int, to_gates: Any, to_ups: Any, to_shares: Any, to_out: Any, gates: Any, ups: Any, shares: Any,
    rows: int, width: int, stride: int, up_stride: int,
    offset: int, weighed: int, slope: float, cubic: float, shift: float, limit: float, paired: int,
) -> None:  # fmt: skip
    for row in _rows(index, rows):
        share, to_share, start = shares[row] if weighed else FLOAT(1), full(0), row * (width + offset)
        for at in range(0, width, LANES):
            raw_g, raw_u, g, u = _factors(gates + row * stride, ups + (row * up_stride + offset), at, paired, limit)
            opening = sigmoid(g * (slope + cubic * g * g))
            grad = load(to_out + (row * width + at)) * opening
            to_share += grad * g * (u + shift)
            to_g = grad * share * (u + shift) * (1 + g * (1 - opening) * (slope + 3 * cubic * g * g))
            to_g = if_less(limit, raw_g, 0, to_g)
            to_u = if_less(limit, raw_u, 0, if_less(raw_u, -limit, 0, grad * share * g))
            if paired:
                store_pairs(to_gates + (start + 2 * at), to_g, to_u)
            else:
                store(to_gates + (start + at), to_g)
                store(to_ups + (start + offset + at), to_u)
        to_shares[row] = total(to_share)


_NO_SHARES = torch.empty(0, dtype=torch.float32, device="cpu")


def _gate_operands(x: Tensor, ups: Tensor | None, shares: Tensor | None) -> tuple[Any, ...]:
    x, rows, width = _dense_rows(x), len(x), x.shape[1] // 2 if ups is None else x.shape[1]
    ups, offset = (x, width) if ups is None else (_dense_rows(ups), 0)
    weighed, shares = shares is not None, _NO_SHARES if shares is None else shares.float().contiguous()
    return x, ups, shares, rows, width, x.stride(0), ups.stride(0), offset, weighed


class Gate(Operation):
    """A gate of some form, times each row's share if there are any.

    [T, 2 * W] without `ups`, or else [T, W] and [T, W]; and [T] -> [T, W], in the dtype of `ups`
    """

    @staticmethod
    def compute(x: Tensor, ups: Tensor | None, shares: Tensor | None, form: GateForm) -> Tensor:
        operands = _gate_operands(x, ups, shares)
        out = operands[1].new_empty(operands[3:5])
        _gate(_blocks(len(x)), out, *operands, *form)
        return out

    @staticmethod
    def gradients(
        to_out: Tensor, x: Tensor, ups: Tensor | None, shares: Tensor | None, form: GateForm
    ) -> tuple[Tensor | None, ...]:
        to_x, to_shares = x.new_empty(x.shape), x.new_empty(len(x), dtype=torch.float32)
        to_ups = to_x if ups is None else ups.new_empty(ups.shape)
        _gate_backward(_blocks(len(x)), to_x, to_ups, to_shares, to_out, *_gate_operands(x, ups, shares), *form)
        return to_x, None if ups is None else to_ups, None if shares is None else to_shares, None


def gate(x: Tensor, shares: Tensor | None = None, form: GateForm = SILU) -> Tensor:
    return Gate.run(x, None, shares, form)
