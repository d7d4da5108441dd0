"""The plan for attention over a prefix tree, at a cost that follows what each sequence can see and not the pool's size.

Queries are cut into tiles. A tile lists the keys that its queries can see, shared ones once, and tiles of like size are
padded into blocks, each of which is one batched matrix product.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from ..model.attention import Mask, Segment

# Costs are counted in query-key pairs. The two limits keep a block's scores and keys in the processor's cache.
_BLOCK_COST = 8000
_MOST_PAIRS = 1 << 16
_MOST_KEYS = 1 << 13


@dataclass
class _Tile:
    queries: int = 0
    keys: int = 0
    pieces: list[tuple[int, Segment, int]] = field(default_factory=list)
    """Each segment's first row in the flat batch, the segment, and how many keys it shares with the piece before it."""


def _pieces(segments: Sequence[Segment], key_cost: int) -> Iterator[tuple[int, Segment]]:
    """The segments in prefix order, long ones cut to where reading keys again costs what masking wastes."""
    rows = accumulate((segment.new for segment in segments), initial=0)
    for row, (slots, new) in sorted(zip(rows, segments, strict=False), key=lambda item: item[1].slots.tobytes()):
        while new:
            seen = len(slots) - new
            count = math.ceil(new / math.ceil(new / max(48, math.isqrt(2 * seen * key_cost))))
            yield row, Segment(slots[: seen + count], count)
            row, new = row + count, new - count


def _tiles(segments: Sequence[Segment], key_cost: int) -> list[_Tile]:
    """Let neighbouring pieces share a tile while that is cheaper than reading their common keys twice."""
    tiles: list[_Tile] = []
    for row, segment in _pieces(segments, key_cost):
        shared, length = 0, len(segment.slots)
        if tiles:
            tile, before = tiles[-1], tiles[-1].pieces[-1][1].slots
            # Two paths of a tree never meet again once they part.
            shared = int(np.count_nonzero(before[:length] == segment.slots[: len(before)]))
            together = (tile.keys + length - shared) * (key_cost + tile.queries + segment.new)
            if together > tile.keys * (key_cost + tile.queries) + length * (key_cost + segment.new):
                shared = 0
        if not shared:
            tiles.append(_Tile())
        tiles[-1].pieces.append((row, segment, shared))
        tiles[-1].queries += segment.new
        tiles[-1].keys += length - shared
    return tiles


class Block:
    """B tiles, padded to Q queries and K keys."""

    def __init__(self, tiles: list[_Tile]) -> None:
        count, queries = len(tiles), max(tile.queries for tile in tiles)
        keys = -(-max(tile.keys for tile in tiles) // 32) * 32  # few shapes, since a kernel is generated for each
        self.rows = np.full((count, queries), -1)
        """Of each query in the flat batch; -1 is padding."""
        self.slots = np.full((count, keys), tiles[0].pieces[0][1].slots[0])
        self._query_at, self.key_at = np.zeros((count, queries), np.int32), np.zeros((count, keys), np.int32)
        self._on_path = np.zeros((count, queries, keys), bool)
        self._on_path[:, :, 0] = True  # padding queries see one key, so that they stay finite
        for index, tile in enumerate(tiles):
            query = key = 0
            path = np.zeros(keys, bool)
            for row, segment, shared in tile.pieces:
                length, new = len(segment.slots), slice(query, query + segment.new)
                own = slice(key, key + length - shared)
                path &= self.key_at[index] < shared
                path[own] = True
                self.slots[index, own], self.key_at[index, own] = segment.slots[shared:], np.arange(shared, length)
                self.rows[index, new] = np.arange(row, row + segment.new)
                self._query_at[index, new] = np.arange(length - segment.new, length)
                self._on_path[index, new] = path
                query, key = new.stop, own.stop

    def unseen(self, mask: Mask) -> np.ndarray:
        """Which keys each query may not see.  -> [B, Q, K]"""
        return ~self._on_path | mask.hides(self._query_at[:, :, None], self.key_at[:, None, :])


def plan(segments: Sequence[Segment], key_cost: int) -> list[Block]:
    """Tile `segments`, where gathering a key costs as much as `key_cost` pairs.

    Tiles share a block while padding them to one shape costs less than another block would.
    """
    blocks: list[list[_Tile]] = [[]]
    queries = keys = 0
    for tile in sorted(_tiles(segments, key_cost), key=lambda tile: (-(tile.queries**2).bit_length(), -tile.keys)):
        apart = len(blocks[-1]) * keys * (key_cost + queries) + tile.keys * (key_cost + tile.queries) + _BLOCK_COST
        queries, keys = max(queries, tile.queries), max(keys, tile.keys)
        gathered = (len(blocks[-1]) + 1) * keys
        too_large = gathered > _MOST_KEYS or gathered * queries > _MOST_PAIRS
        if blocks[-1] and (too_large or gathered * (key_cost + queries) > apart):
            blocks.append([])
            queries, keys = tile.queries, tile.keys
        blocks[-1].append(tile)
    return [Block(tiles) for tiles in blocks]
