"""Llama 4 scales its queries by their position, which it takes to be the row's number plus the length of its cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Positions(NamedTuple):
    """A cache that keeps nothing, and has for each row the length that makes up the row's position."""

    positions: Tensor

    def get_seq_length(self, _layer: int) -> Tensor:
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return k, v


def tempered_layer(layer: Any, *inputs: Tensor, position_ids: Tensor, **options: Any) -> Tensor:
    return layer.forward(*inputs, position_ids=position_ids, **options | {"cache": _Positions(position_ids[0])})
