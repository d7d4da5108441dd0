# pyright: basic, reportArgumentType=false, reportOperatorIssue=false, reportAttributeAccessIssue=false
"""Triton kernels for attention over a prefix tree. Tensors are contiguous, [tokens or slots, heads, D].

The query heads that share a key head are stacked as *lanes*: lane `n` is token `n // GROUP`, head `n % GROUP`. So each
key is read once for all of them, and a single decoded token still fills several rows of a matrix product.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor


@triton.jit
def _cells(rows: tensor, live: tensor, SIZE: constexpr, PADDED: constexpr) -> tuple:
    """The offsets of whole rows of a [*, SIZE] matrix, and which of them exist.  [R], [R] -> [R, PADDED] twice"""
    columns = tl.arange(0, PADDED)[None, :]
    return rows.to(tl.int64)[:, None] * SIZE + columns, live[:, None] & (columns < SIZE)


@triton.jit
def _load(matrix: tensor, rows: tensor, live: tensor, SIZE: constexpr, PADDED: constexpr) -> tensor:
    cells, exist = _cells(rows, live, SIZE, PADDED)
    return tl.load(matrix + cells, exist, 0.0)


@triton.jit
def _add(matrix: tensor, rows: tensor, live: tensor, terms: tensor, SIZE: constexpr, PADDED: constexpr) -> None:
    cells, exist = _cells(rows, live, SIZE, PADDED)
    tl.atomic_add(matrix + cells, terms, exist, sem="relaxed")


@triton.jit
def _dot(left: tensor, right: tensor) -> tensor:
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")  # float32 would default to 10 bits


@triton.jit
def soft_cap(x: tensor, CAP: constexpr) -> tensor:
    """`CAP * tanh(x / CAP)`, or `x` if CAP is 0."""
    if CAP != 0:
        x = CAP * (2 * tl.sigmoid(x * (2 / CAP)) - 1)
    return x


@triton.jit
def through_soft_cap(grad: tensor, capped: tensor, CAP: constexpr) -> tensor:
    """The gradient of `soft_cap`'s input, from its result and the gradient of that."""
    if CAP != 0:
        grad = grad * (1 - capped * capped * (1 / (CAP * CAP)))
    return grad


@triton.jit
def _first_seen(at: tensor, WINDOW: constexpr, CHUNK: constexpr) -> tensor:
    """The earliest position that a query at each of these sees."""
    first = at * 0
    if CHUNK != 0:
        first = at - at % CHUNK
    if WINDOW != 0:
        first = tl.maximum(first, at - WINDOW + 1)
    return first


@triton.jit
def _selected(dropped: tensor, words: int, token: tensor, key_at: tensor, visible: tensor, POOLED: constexpr) -> tensor:
    """Those of the `visible` pairs that an indexer, with groups of `POOLED` tokens, has not left out."""
    if POOLED != 0:
        group = key_at // POOLED
        word = tl.load(dropped + token.to(tl.int64) * words + group // 64, visible, 0)
        visible = visible & ((word >> (group % 64)) & 1 == 0)
    return visible


@triton.jit(do_not_specialize=["words"])
def forward(
    q: tensor, k: tensor, v: tensor, sinks: tensor, out: tensor, lse: tensor,
    tiles: tensor, table: tensor, dropped: tensor, words: int, scale: float,
    KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, D_PADDED: constexpr, DV: constexpr, DV_PADDED: constexpr,
    WINDOW: constexpr, CHUNK: constexpr, POOLED: constexpr, CAP: constexpr, LANES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Attention for a tile of one segment's queries, over the keys that `table` lists for its sequence.

    The grid is tiles x key heads x blocks of lanes. A tile is four numbers: its first row, its length (0 for
    padding), its first position, and where its sequence starts in `table`. `lse` gets each softmax's log-normaliser.
    """
    tile, kv_head, first_lane = tiles + tl.program_id(0) * 4, tl.program_id(1), tl.program_id(2) * LANES
    count = tl.load(tile + 1)
    if first_lane < count * GROUP:
        row, position, slots = tl.load(tile), tl.load(tile + 2), table + tl.load(tile + 3)
        lane = first_lane + tl.arange(0, LANES)
        live = lane < count * GROUP
        token = tl.minimum(lane // GROUP, count - 1)  # spare lanes repeat the last token, and so see some key
        rows = ((row + token) * KV_HEADS + kv_head) * GROUP + lane % GROUP
        query, query_at = _load(q, rows, live, D, D_PADDED), (position + token)[:, None]

        top, total = tl.full([LANES], -1e30, tl.float32), tl.zeros([LANES], tl.float32)
        if sinks is not None:
            top, total = tl.load(sinks + kv_head * GROUP + lane % GROUP).to(tl.float32), total + 1
        mixed = tl.zeros([LANES, DV_PADDED], tl.float32)
        for start in range(_first_seen(position, WINDOW, CHUNK), position + count, KEYS):
            key_at = start + tl.arange(0, KEYS)
            exists = key_at < position + count
            keys = tl.load(slots + key_at, exists, 0) * KV_HEADS + kv_head
            score = soft_cap(_dot(query, tl.trans(_load(k, keys, exists, D, D_PADDED))) * scale, CAP)
            visible = key_at[None, :] <= query_at
            if WINDOW + CHUNK != 0:
                visible = visible & (key_at[None, :] >= _first_seen(query_at, WINDOW, CHUNK))
            visible = _selected(dropped, words, (row + token)[:, None], key_at[None, :], visible, POOLED)
            score = tl.where(visible, score, float("-inf"))
            new_top = tl.maximum(top, tl.max(score, 1))
            weight, decay = tl.exp(score - new_top[:, None]), tl.exp(top - new_top)
            total = total * decay + tl.sum(weight, 1)
            mixed = mixed * decay[:, None] + _dot(weight, _load(v, keys, exists, DV, DV_PADDED))
            top = new_top

        cells, exist = _cells(rows, live, DV, DV_PADDED)
        tl.store(out + cells, mixed / total[:, None], exist)
        tl.store(lse + rows, top + tl.log(total), live)


@triton.jit(do_not_specialize=["words"])
def backward(
    q: tensor, k: tensor, v: tensor, lse: tensor, d_out: tensor, delta: tensor,
    d_q: tensor, d_k: tensor, d_v: tensor,
    spans: tensor, ends: tensor, positions: tensor, dropped: tensor, words: int, scale: float,
    KV_HEADS: constexpr, GROUP: constexpr, D: constexpr, D_PADDED: constexpr, DV: constexpr, DV_PADDED: constexpr,
    WINDOW: constexpr, CHUNK: constexpr, POOLED: constexpr, CAP: constexpr, LANES: constexpr, KEYS: constexpr,
) -> None:  # fmt: skip
    """Add to the float32 gradients what passes between a span of keys and a span of queries.

    The grid is spans x key heads x blocks of keys. A span is four numbers: the first and the past-the-last row of its
    keys, then of its queries. Rows lie depth-first, so query `i` sees key `j` exactly when `j <= i < ends[j]`.
    `delta` is the sum of `out * d_out` over each head.
    """
    span, kv_head = spans + tl.program_id(0) * 4, tl.program_id(1)
    key_row = tl.load(span) + tl.program_id(2) * KEYS + tl.arange(0, KEYS)
    exists, keys = key_row < tl.load(span + 1), key_row * KV_HEADS + kv_head
    key, value = _load(k, keys, exists, D, D_PADDED), _load(v, keys, exists, DV, DV_PADDED)
    end, key_at = tl.load(ends + key_row, exists, 0), tl.load(positions + key_row, exists, 0)

    d_key, d_value = tl.zeros([KEYS, D_PADDED], tl.float32), tl.zeros([KEYS, DV_PADDED], tl.float32)
    last_lane = tl.minimum(tl.load(span + 3), tl.max(end, 0)) * GROUP
    for start in range(tl.load(span + 2) * GROUP, last_lane, LANES):
        lane = start + tl.arange(0, LANES)
        live, token = lane < last_lane, lane // GROUP
        rows = (token * KV_HEADS + kv_head) * GROUP + lane % GROUP
        query, d_mixed = _load(q, rows, live, D, D_PADDED), _load(d_out, rows, live, DV, DV_PADDED)
        visible = live[None, :] & (key_row[:, None] <= token[None, :]) & (token[None, :] < end[:, None])
        if WINDOW + CHUNK != 0:
            first = _first_seen(tl.load(positions + token, live, 0), WINDOW, CHUNK)
            visible = visible & (key_at[:, None] >= first[None, :])
        visible = _selected(dropped, words, token[None, :], key_at[:, None], visible, POOLED)
        score = soft_cap(_dot(key, tl.trans(query)) * scale, CAP)  # [KEYS, LANES]
        weight = tl.exp(tl.where(visible, score - tl.load(lse + rows, live, 0.0)[None, :], float("-inf")))
        d_score = weight * (_dot(value, tl.trans(d_mixed)) - tl.load(delta + rows, live, 0.0)[None, :])
        d_score = (through_soft_cap(d_score, score, CAP) * scale).to(key.dtype)
        d_value += _dot(weight, d_mixed)
        d_key += _dot(d_score, query)
        _add(d_q, rows, live, _dot(tl.trans(d_score), key), D, D_PADDED)
    _add(d_k, keys, exists, d_key, D, D_PADDED)
    _add(d_v, keys, exists, d_value, DV, DV_PADDED)


def constants(
    q: Tensor, v: Tensor, window: int, chunk: int, pooled: int, cap: float, for_backward: bool = False
) -> dict[str, int | float]:
    """What a kernel is compiled for. Blocks shrink as heads grow, to fit the 99 KB of shared memory of smaller GPUs."""
    padded, v_padded = (max(16, triton.next_power_of_2(x.shape[2])) for x in (q, v))
    block = max(16, min(64, (1 << 14) // (max(padded, v_padded) * q.element_size())))
    if q.dtype.itemsize == 4:  # without tensor cores, a block's operands have to fit in registers
        block = min(block, 32)
    return {
        "KV_HEADS": v.shape[1],
        "GROUP": q.shape[1] // v.shape[1],
        "D": q.shape[2],
        "D_PADDED": padded,
        "DV": v.shape[2],
        "DV_PADDED": v_padded,
        "WINDOW": window,
        "CHUNK": chunk,
        "POOLED": pooled,
        "CAP": cap,
        "LANES": max(16, block // 2) if for_backward else block,
        "KEYS": block,
        "num_warps": 4,
        "num_stages": 2 if for_backward else 3,
    }
