"""Which groups of keys an indexer leaves out for each query. Every attention kernel reads the result as a mask."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.attention import Index, Segment

WORD = 64
_MOST_SCORES = 1 << 22


class Dropped(NamedTuple):
    bits: Tensor
    """Bit `g % 64` of word `g // 64` is set where a query does not see group `g`. A last row is zero.  [T + 1, W]"""
    size: int
    """The tokens in a group."""

    def hides(self, rows: np.ndarray, key_at: np.ndarray) -> Tensor:
        """For queries' rows, of which -1 sees all, and keys' positions.  [B, Q], [B, K] -> [B, Q, K]"""
        queries, groups = (torch.from_numpy(each).to(self.bits.device) for each in (rows, key_at // self.size))
        return (self.bits[queries[:, :, None], groups[:, None] // WORD] >> groups[:, None] % WORD & 1).bool()


@torch.no_grad()
def dropped_groups(index: Index | None, segments: Sequence[Segment]) -> Dropped | None:
    """None if every query sees all its groups. Of groups with equal scores the earliest is kept, in any batch."""
    if index is None or (most := max(len(each.slots) for each in segments) // index.size) <= index.kept:
        return None
    q, k, size, kept = index
    bits = q.new_zeros(len(q) + 1, most // WORD + 1, dtype=torch.int64)
    powers = 1 << torch.arange(WORD, device=q.device)
    for end, (slots, new) in zip(accumulate(each.new for each in segments), segments, strict=True):
        if (count := len(slots) // size) <= kept:
            continue
        keys = k[torch.from_numpy(slots[size - 1 :: size]).to(k.device)].float()
        groups, step = torch.arange(count, device=q.device), max(1, _MOST_SCORES // (count * q.shape[1]))
        for start in range(end - new, end, step):
            stop = min(start + step, end)
            lengths = torch.arange(start, stop, device=q.device) + (len(slots) - end + 1)
            whole = groups < lengths[:, None] // size
            scores = (q[start:stop].float() @ keys.T).relu_().sum(1).masked_fill_(~whole, -math.inf)
            dropped = whole.scatter_(1, scores.argsort(dim=1, descending=True, stable=True)[:, :kept], False)
            words = torch.nn.functional.pad(dropped, (0, -count % WORD)).unflatten(1, (-1, WORD))
            bits[start:stop, : words.shape[1]] = (words * powers).sum(2)
    return Dropped(bits, size)
