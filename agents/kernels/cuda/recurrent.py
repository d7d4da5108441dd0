# pyright: basic, reportArgumentType=false, reportOperatorIssue=false, reportMissingImports=false
"""The recurrence of `model/recurrent.py` on a GPU.

The sampler's kernel goes a token at a time and updates the pool in place, since most of its pieces are one token long.
Training takes flash-linear-attention's chunked kernels, for all the pieces at one depth of the tree at once.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ...model.recurrent import Pieces, ScanInputs
from ..chunked_scan import scan_by_depth


@triton.jit
def forward(
    q: tensor, k: tensor, v: tensor, g: tensor, beta: tensor, out: tensor, states: tensor, plan: tensor,
    HEADS: constexpr, GROUP: constexpr, K: constexpr, K_PADDED: constexpr, V: constexpr, COLUMNS: constexpr,
    DECAYS: constexpr, DELTA: constexpr,
) -> None:  # fmt: skip
    """The grid is pieces x heads x blocks of a state's columns. A piece is its row, length, source and target."""
    piece, head = plan + tl.program_id(0) * 4, tl.program_id(1)
    rows, columns = tl.arange(0, K_PADDED), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    cells, exist = (head * K + rows[:, None]) * V + columns[None, :], (rows < K)[:, None] & (columns < V)[None, :]
    first, source = tl.load(piece), tl.load(piece + 2)
    state = tl.zeros([K_PADDED, COLUMNS], tl.float32)
    if source >= 0:
        state = tl.load(states + source * (HEADS * K * V) + cells, exist, 0.0)
    for step in range(tl.load(piece + 1)):
        at = (first + step) * HEADS + head
        key, query = (
            tl.load(k + at // GROUP * K + rows, rows < K, 0.0),
            tl.load(q + at // GROUP * K + rows, rows < K, 0.0),
        )
        state *= tl.exp(tl.load(g + at * DECAYS + rows % DECAYS))[:, None]
        error = tl.load(v + at * V + columns, columns < V, 0.0)
        if DELTA:
            error -= tl.sum(state * key[:, None], 0)
        state += key[:, None] * (error * tl.load(beta + at))[None, :]
        tl.store(out + at * V + columns, tl.sum(state * query[:, None], 0), columns < V)
    tl.store(states + tl.load(piece + 3) * (HEADS * K * V) + cells, state, exist)


def constants(inputs: ScanInputs, delta: bool) -> dict[str, int]:
    (_, groups, depth), (_, heads, width) = inputs.k.shape, inputs.v.shape
    sizes = {
        "HEADS": heads,
        "GROUP": heads // groups,
        "K": depth,
        "K_PADDED": triton.next_power_of_2(depth),
        "V": width,
    }
    return sizes | {"COLUMNS": 32, "DECAYS": inputs.g.shape[2], "DELTA": delta}


def scan_pool(inputs: ScanInputs, delta: bool, pieces: Pieces, states: Tensor) -> Tensor:
    """A launch for each depth. A piece that overwrites a source which others read counts as one deeper than they."""
    depths, reading = np.zeros(len(pieces.rows), np.int64), dict[int, int]()
    for index, (parent, source, target) in enumerate(zip(pieces.parents, pieces.sources, pieces.targets, strict=True)):
        depths[index] = max(depths[parent] + 1 if parent >= 0 else 0, reading.get(target, -1) + 1)
        reading[source] = max(depths[index], reading.get(source, 0))
    plan = np.stack([pieces.rows, pieces.lengths, pieces.sources, pieces.targets], 1)[depths.argsort()]
    inputs, sizes = ScanInputs(*(each.contiguous() for each in inputs)), constants(inputs, delta)
    out = torch.empty_like(inputs.v)
    with torch.cuda.device_of(out):
        for level in torch.from_numpy(plan).to(out.device, non_blocking=True).split(np.bincount(depths).tolist()):
            grid = len(level), sizes["HEADS"], triton.cdiv(sizes["V"], sizes["COLUMNS"])
            forward[grid](*inputs, out, states, level, **sizes)
    return out


def scan_tree(inputs: ScanInputs, delta: bool, pieces: Pieces, dtype: torch.dtype) -> Tensor:
    """Needs flash-linear-attention, whose products are in `dtype`."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda
    from fla.ops.simple_gla import chunk_simple_gla

    def run(inputs: ScanInputs, starts: np.ndarray, lengths: np.ndarray, states: Tensor) -> tuple[Tensor, Tensor]:
        bounds = np.append(0, lengths.cumsum())
        q, k, v, g, beta = (
            each[np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], lengths)][None] for each in inputs
        )
        options = {"scale": 1.0, "initial_state": states, "output_final_state": True}
        options |= {"cu_seqlens": torch.from_numpy(bounds).to(v.device), "cu_seqlens_cpu": torch.from_numpy(bounds)}
        if delta:
            kernel, g = (chunk_gated_delta_rule, g[..., 0]) if g.shape[3] == 1 else (chunk_kda, g)
            out, states = kernel(q.to(dtype), k.to(dtype), v.to(dtype), g, beta.to(dtype), **options)
        else:
            out, states = chunk_simple_gla(
                q.to(dtype), k.to(dtype), (v * beta[..., None]).to(dtype), g[..., 0], **options
            )
        return out[0].float(), states

    return scan_by_depth(run, len(inputs.v), inputs, pieces, None)
