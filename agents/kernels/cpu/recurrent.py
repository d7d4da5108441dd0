"""The recurrence and the convolution of `model/recurrent.py`, a token at a time, in float32.

One head's state fits in a core's cache, so this costs less than a closed form over chunks, which pads short pieces.
The backward pass computes the states again, and nothing but the inputs is kept for it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...model.recurrent import Pieces, ScanInputs
from .chunks import clear
from .launching import Kernel, Operation
from .rows import sigmoid
from .vectors import FLOAT, LANES, full, function, inlined, load, scratch, store, total

_ROW, _LENGTH, _SOURCE, _TARGET = range(4)
_CHUNK = 8
"""Tokens whose states the backward pass holds at once."""
_ROWS, _CHANNELS = 16, 256
"""Of a convolution: what one thread takes at a time, forward and backward."""


@function
def _step(
    after: Any, before: Any, out: Any, error: Any, q: Any, k: Any, v: Any, decay: Any,
    beta: float, delta: int, depth: int, width: int, stride: int,
) -> None:  # fmt: skip
    """One token of one head. `after` may be `before`. `error` gets `v - k @ S`; `stride` is that of `decay`."""
    for at in range(0, width, LANES):
        store(error + at, load(v + at))
        store(out + at, full(0))
    for row in range(depth * delta):
        factor, line = k[row] * decay[row * stride], before + row * width
        for at in range(0, width, LANES):
            store(error + at, load(error + at) - load(line + at) * factor)
    for row in range(depth):
        kept, key, query, start = decay[row * stride], k[row] * beta, q[row], row * width
        for at in range(0, width, LANES):
            state = load(before + (start + at)) * kept + load(error + at) * key
            store(after + (start + at), state)
            store(out + at, load(out + at) + state * query)


@Kernel
def _forward(
    worker: int, out: Any, states: Any, q: Any, k: Any, v: Any, decay: Any, beta: Any, plan: Any,
    count: int, workers: int, heads: int, group: int, depth: int, width: int, decays: int, delta: int,
) -> None:  # fmt: skip
    """`states` is [N, workers, K, V]. With a worker for each head, it is a pool; with fewer, it is only workspace."""
    size, error = depth * width, scratch(width, FLOAT)
    for head in range(worker, heads, workers):
        for piece in range(count):
            fields = plan + 4 * piece
            after = states + (fields[_TARGET] * workers + worker) * size
            before = states + (fields[_SOURCE] * workers + worker) * size
            if fields[_SOURCE] < 0:
                clear(before := after, size)
            for token in range(fields[_ROW], fields[_ROW] + fields[_LENGTH]):
                at = token * heads + head
                key, value = at // group * depth, at * width
                _step(
                    after, before, out + value, error, q + key, k + key, v + value, decay + at * decays,
                    beta[at], delta, depth, width, min(1, decays - 1),
                )  # fmt: skip
                before = after


@function
def _step_back(
    to_state: Any, to_q: Any, to_k: Any, to_v: Any, to_decay: Any, to_out: Any, after: Any, before: Any, error: Any,
    q: Any, k: Any, decay: Any, beta: float, delta: int, depth: int, width: int, stride: int,
) -> Any:  # fmt: skip
    """Turn the gradient of the state after a token into that of the state before it. Returns beta's gradient."""
    clear(to_v, width)
    for row in range(depth):
        start, by_query, by_key = row * width, full(0), full(0)
        for at in range(0, width, LANES):
            grad = load(to_state + (start + at)) + load(to_out + at) * q[row]
            store(to_state + (start + at), grad)
            store(to_v + at, load(to_v + at) + grad * k[row])
            by_query, by_key = (
                by_query + load(after + (start + at)) * load(to_out + at),
                by_key + grad * load(error + at),
            )
        to_q[row], to_k[row] = total(by_query), total(by_key) * beta
    to_beta = full(0)
    for at in range(0, width, LANES):
        to_beta += load(to_v + at) * load(error + at)
        store(to_v + at, load(to_v + at) * beta)
    for row in range(depth):
        start, kept, key, by_decay, by_key = row * width, decay[row * stride], k[row] * FLOAT(delta), full(0), full(0)
        for at in range(0, width, LANES):
            state, grad = load(before + (start + at)), load(to_state + (start + at)) - load(to_v + at) * key
            store(to_state + (start + at), grad * kept)
            by_decay, by_key = by_decay + grad * state, by_key + load(to_v + at) * state
        to_decay[row * stride] += total(by_decay)
        to_k[row] -= total(by_key) * kept * delta
    return total(to_beta)


@Kernel
def _backward(
    worker: int, to_q: Any, to_k: Any, to_v: Any, to_decay: Any, to_beta: Any, to_out: Any, space: Any,
    q: Any, k: Any, v: Any, decay: Any, beta: Any, plan: Any,
    count: int, workers: int, heads: int, group: int, depth: int, width: int, decays: int, delta: int,
) -> None:  # fmt: skip
    """The pieces of `plan` are chunks, each its own target. `to_q` and `to_k` have a row for every head."""
    size, stride = depth * width, min(1, decays - 1)
    errors, out = scratch(_CHUNK * width, FLOAT), scratch(width, FLOAT)
    # A worker's space: zeros and each chunk's last state; the gradients of those; the states inside one chunk.
    states = space + (worker * (2 * count + 2 + _CHUNK) + 1) * size
    grads, inner = states + (count + 1) * size, states + (2 * count + 1) * size
    clear(states + -size, size)
    for head in range(worker, heads, workers):
        clear(grads + -size, (count + 1) * size)
        for turn in range(2 * count):  # forward through the chunks, and then back
            going_back = turn >= count
            chunk = 2 * count - 1 - turn if going_back else turn
            first, length, source = plan[4 * chunk + _ROW], plan[4 * chunk + _LENGTH], plan[4 * chunk + _SOURCE]
            before = states + source * size
            for step in range(length):
                at = (first + step) * heads + head
                key, after = at // group * depth, inner + step * size if going_back else states + chunk * size
                _step(
                    after, before, out, errors + step * width, q + key, k + key, v + at * width, decay + at * decays,
                    beta[at], delta, depth, width, stride,
                )  # fmt: skip
                before = after
            if going_back:
                grad, parent = grads + chunk * size, grads + source * size
                for step in range(length - 1, -1, -1):
                    at = (first + step) * heads + head
                    key, before = at // group * depth, inner + (step - 1) * size if step else states + source * size
                    to_beta[at] = _step_back(
                        grad, to_q + at * depth, to_k + at * depth, to_v + at * width, to_decay + at * decays,
                        to_out + at * width, inner + step * size, before, errors + step * width,
                        q + key, k + key, decay + at * decays, beta[at], delta, depth, width, stride,
                    )  # fmt: skip
                for at in range(0, size, LANES):
                    store(parent + at, load(parent + at) + load(grad + at))


def _chunked(pieces: Pieces) -> Tensor:
    counts = -(-pieces.lengths // _CHUNK)
    piece, ends = np.repeat(np.arange(len(counts)), counts), counts.cumsum()
    index = np.arange(len(piece))
    offsets = (index - (ends - counts)[piece]) * _CHUNK
    sources = np.where(offsets > 0, index - 1, np.append(ends - 1, -1)[pieces.parents[piece]])
    lengths = np.minimum(_CHUNK, pieces.lengths[piece] - offsets)
    return torch.from_numpy(np.stack([pieces.rows[piece] + offsets, lengths, sources, index], 1))


def _sizes(k: Tensor, v: Tensor, decay: Tensor) -> tuple[int, ...]:
    return v.shape[1], v.shape[1] // k.shape[1], k.shape[2], v.shape[2], decay.shape[2]


class _Scan(Operation):
    @staticmethod
    def compute(*inputs: Any) -> Tensor:
        *tensors, delta, pieces, states = inputs
        _, k, v, decay, _ = tensors
        plan = torch.from_numpy(np.stack([pieces.rows, pieces.lengths, pieces.sources, pieces.targets], 1))
        if states is None:
            states = v.new_empty(len(plan), min(v.shape[1], torch.get_num_threads()), k.shape[2], v.shape[2])
        out, workers = torch.empty_like(v), states.shape[1]
        _forward(workers, out, states, *tensors, plan, len(plan), workers, *_sizes(k, v, decay), int(delta))
        return out

    @staticmethod
    def gradients(to_out: Tensor, *inputs: Any) -> tuple[Tensor | None, ...]:
        *tensors, delta, pieces, _ = inputs
        _, k, v, decay, beta = tensors
        plan, workers = _chunked(pieces), min(v.shape[1], torch.get_num_threads())
        space = v.new_empty(workers, 2 * len(plan) + 2 + _CHUNK, k.shape[2], v.shape[2])
        to_q, to_k = (k.new_empty(*v.shape[:2], k.shape[2]) for _ in range(2))
        others = torch.empty_like(v), torch.zeros_like(decay), torch.empty_like(beta)
        sizes = len(plan), workers, *_sizes(k, v, decay), int(delta)
        _backward(workers, to_q, to_k, *others, to_out, space, *tensors, plan, *sizes)
        return *(each.unflatten(1, (k.shape[1], -1)).sum(2) for each in (to_q, to_k)), *others, None, None, None


def scan(inputs: ScanInputs, delta: bool, pieces: Pieces, states: Tensor | None) -> Tensor:
    """The width of the values must be a multiple of `LANES`."""
    return _Scan.run(*(each.contiguous() for each in inputs._replace(g=inputs.g.exp())), delta, pieces, states)


@inlined
def _weighed(rows: Any, window: Any, weight: Any, taps: int, channels: int) -> Any:
    """`weight` has a row for each tap, and then the bias."""
    value = load(weight + taps * channels)
    for tap in range(taps):
        value += load(rows + window[tap] * channels) * load(weight + tap * channels)
    return value


@Kernel
def _convolve(
    index: int, out: Any, rows: Any, windows: Any, weight: Any, count: int, taps: int, channels: int, silu: int
) -> None:
    for token in range(index * _ROWS, min(count, (index + 1) * _ROWS)):
        for at in range(0, channels, LANES):
            value = _weighed(rows + at, windows + token * taps, weight + at, taps, channels)
            store(out + (token * channels + at), value * sigmoid(value) if silu else value)


@Kernel
def _convolve_back(
    index: int, to_rows: Any, to_weight: Any, to_out: Any, rows: Any, windows: Any, weight: Any,
    count: int, taps: int, channels: int, silu: int,
) -> None:  # fmt: skip
    for token in range(count):
        window = windows + token * taps
        for at in range(index * _CHANNELS, min(channels, (index + 1) * _CHANNELS), LANES):
            grad = load(to_out + (token * channels + at))
            if silu:
                value = _weighed(rows + at, window, weight + at, taps, channels)
                gate = sigmoid(value)
                grad *= gate * (1 + value * (1 - gate))
            store(to_weight + (taps * channels + at), load(to_weight + (taps * channels + at)) + grad)
            for tap in range(taps):
                row, column = window[tap] * channels + at, tap * channels + at
                store(to_rows + row, load(to_rows + row) + grad * load(weight + column))
                store(to_weight + column, load(to_weight + column) + grad * load(rows + row))


class _Convolve(Operation):
    @staticmethod
    def compute(rows: Tensor, windows: Tensor, weight: Tensor, silu: int) -> Tensor:
        out = rows.new_empty(len(windows), rows.shape[1])
        _convolve(-(-len(out) // _ROWS), out, rows, windows, weight, *windows.shape, rows.shape[1], silu)
        return out

    @staticmethod
    def gradients(
        to_out: Tensor, rows: Tensor, windows: Tensor, weight: Tensor, silu: int
    ) -> tuple[Tensor | None, ...]:
        to_rows, to_weight = torch.zeros_like(rows, dtype=torch.float32), torch.zeros_like(weight)
        sizes = *windows.shape, rows.shape[1], silu
        _convolve_back(-(-rows.shape[1] // _CHANNELS), to_rows, to_weight, to_out, rows, windows, weight, *sizes)
        return to_rows.to(rows.dtype), None, to_weight, None


def convolve(rows: Tensor, windows: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """The number of channels must be a multiple of `LANES`."""
    weight = torch.cat([weight.T, (torch.zeros_like(weight[:, 0]) if bias is None else bias)[None]]).float()
    return _Convolve.run(rows.contiguous(), windows.contiguous(), weight.contiguous(), int(silu))
