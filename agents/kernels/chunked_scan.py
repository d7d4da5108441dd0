"""The recurrence of `model/recurrent.py` from matrix products, for any device.

Pieces are cut into chunks. Within a chunk the recurrence has a closed form, and chunks at one depth run as a batch.
"""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ..model.recurrent import Pieces, ScanInputs


def chunked_scan(inputs: ScanInputs, delta: bool, pieces: Pieces, states: Tensor | None) -> Tensor:
    q, k, v, g, beta = inputs
    count, heads, width = v.shape
    size = 64 if g.shape[2] == 1 else 16  # With a decay for each row, a chunk takes size * size * K numbers.
    q, k = (x.repeat_interleave(heads // k.shape[1], 1) for x in (q, k))
    padded = [torch.cat([x, torch.zeros_like(x[:1])]) for x in (q, k, v, g, beta[..., None])]
    levels = _levels(pieces, size)
    # Read before any is written, since a piece may overwrite its source.
    empty = v.new_zeros(heads, k.shape[2], width)
    first = [empty if states is None or source < 0 else states[source] for source in pieces.sources]
    latest: dict[int, Tensor] = {}
    outputs, places = [], []
    for level in levels:
        indices, starts, lengths = np.array(level).T
        offsets = np.arange(lengths.max())
        rows = np.where(offsets < lengths[:, None], starts[:, None] + offsets, count)
        before = [latest.get(index, latest.get(pieces.parents[index], first[index])) for index in indices]
        out, after = _chunk(*(x[rows].transpose(1, 2) for x in padded), torch.stack(before), delta)
        latest.update(zip(indices, after.unbind(), strict=True))
        outputs.append(out.transpose(1, 2).flatten(0, 1))
        places.append(rows.reshape(-1))
    if states is not None:
        states[pieces.targets] = torch.stack([latest[index] for index in range(len(pieces.rows))])
    return torch.cat(outputs)[np.concatenate(places).argsort()[:count]]


def _levels(pieces: Pieces, size: int) -> list[list[tuple[int, int, int]]]:
    """For each depth, its chunks: the piece, the first row and the length."""
    levels, depths = defaultdict[int, list[tuple[int, int, int]]](list), {-1: 0}
    for index, (row, length, parent) in enumerate(zip(pieces.rows, pieces.lengths, pieces.parents, strict=True)):
        depths[index] = depths[parent]
        for start in range(row, row + length, size):
            levels[depths[index]].append((index, start, min(size, row + length - start)))
            depths[index] += 1
    return [levels[depth] for depth in sorted(levels)]


def _chunk(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, delta: bool
) -> tuple[Tensor, Tensor]:
    """Inputs are [N, H, C, *], and states [N, H, K, V]. Gives the outputs, and the states after the chunks."""
    g = g.cumsum(2)
    later = torch.ones(g.shape[2], g.shape[2], dtype=torch.bool, device=g.device).triu(1)
    decay = (g[:, :, :, None] - g[:, :, None]).masked_fill(later[..., None], -math.inf).exp()

    def against_keys(x: Tensor) -> Tensor:
        return (x @ k.mT) * decay[..., 0] if g.shape[3] == 1 else (x[:, :, :, None] * k[:, :, None] * decay).sum(4)

    if delta:
        wanted = beta * (v - (k * g.exp()) @ state)
        written = torch.linalg.solve_triangular(beta * against_keys(k), wanted, upper=False, unitriangular=True)
    else:
        written = beta * v
    out = (q * g.exp()) @ state + against_keys(q) @ written
    return out, state * g[:, :, -1:].exp().mT + (k * (g[:, :, -1:] - g).exp()).mT @ written
