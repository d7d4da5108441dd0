"""The recurrence of `model/recurrent.py` from matrix products, for any device.

Pieces are cut into chunks. Within a chunk the recurrence has a closed form, and chunks at one depth run as a batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..model.recurrent import Pieces, ScanInputs

Chunks = Callable[[ScanInputs, np.ndarray, np.ndarray, Tensor], tuple[Tensor, Tensor]]
"""Inputs with a query and key for every head, N first rows, N lengths, states [N, H, K, V] -> outputs, new states"""


def chunked_scan(inputs: ScanInputs, delta: bool, pieces: Pieces, states: Tensor | None) -> Tensor:
    def run(inputs: ScanInputs, starts: np.ndarray, lengths: np.ndarray, states: Tensor) -> tuple[Tensor, Tensor]:
        offsets = np.arange(lengths.max())
        rows, real = starts[:, None] + np.minimum(offsets, lengths[:, None] - 1), offsets < lengths[:, None]
        q, k, v, g, beta = (each[rows].transpose(1, 2) for each in inputs)
        counts = torch.from_numpy(real).to(v.device)[:, None, :, None]  # Padding neither decays nor writes.
        out, states = _chunk(q, k, v, g * counts, beta[..., None] * counts, states, delta)
        return out.transpose(1, 2)[real.nonzero()], states

    # With a decay for each row, a chunk takes size * size * K numbers.
    return scan_by_depth(run, 64 if inputs.g.shape[2] == 1 else 16, inputs, pieces, states)


def scan_by_depth(run: Chunks, size: int, inputs: ScanInputs, pieces: Pieces, states: Tensor | None) -> Tensor:
    """Cut the pieces into chunks of at most `size` tokens, and `run` those of each depth together."""
    (_, groups, depth), (_, heads, width) = inputs.k.shape, inputs.v.shape
    q, k = (each.repeat_interleave(heads // groups, 1) for each in inputs[:2])
    inputs = inputs._replace(q=q, k=k)
    empty = inputs.v.new_zeros(heads, depth, width)
    first = [empty if states is None or source < 0 else states[source] for source in pieces.sources]
    latest: dict[int, Tensor] = {}
    outputs, places = [], []
    for level in _levels(pieces, size):
        indices, starts, lengths = np.array(level).T
        before = [latest.get(index, latest.get(pieces.parents.item(index), first[index])) for index, _, _ in level]
        out, after = run(inputs, starts, lengths, torch.stack(before))
        latest.update(zip(indices, after.unbind(), strict=True))
        outputs.append(out)
        places += [np.arange(start, start + length) for _, start, length in level]
    if states is not None:  # Only now, since a piece may overwrite what another reads.
        states[pieces.targets] = torch.stack([latest[index] for index in range(len(pieces.rows))])
    return torch.cat(outputs)[np.concatenate(places).argsort()]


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
