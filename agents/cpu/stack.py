"""A model's layers as kernels. In a sampler's pass, Python records one layer and the layers like it replay that.

Python would otherwise take a third of a pass of a few tokens, while the other threads fell asleep.
"""

from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..view import is_hooked
from .launching import Tape
from .layer import Layer, fits


def fuse(view: Any, frozen: bool) -> bool:
    """Have a view's layers run as kernels where they can. True if its forward pass then takes `wanted` rows."""
    layers = {module: Layer(module) for module in view.modules() if fits(module)}
    for module, layer in layers.items():
        module.forward = layer.forward
    decoder = getattr(view, "model", None)
    if not layers or list(layers) != list(getattr(decoder, "layers", ())):
        return False
    first = next(iter(layers))
    family = type(first).__module__
    if not type(view).__module__ == type(decoder).__module__ == family or _is_watched(view, decoder):
        return False
    if frozen:
        vars(decoder)["layers"] = [_Stack(list(layers.values()))]
    return True


def _is_watched(view: nn.Module, decoder: Any) -> bool:
    """Whether a hook would miss a layer's call, or see only some of its rows."""
    return is_hooked(decoder.layers) or any(
        each._forward_hooks or each._forward_pre_hooks for each in (view, decoder, decoder.norm)
    )


class _Stack:
    """Stands in for all the layers of a frozen view."""

    def __init__(self, layers: list[Layer]) -> None:
        self._layers = layers

    @cached_property
    def _groups(self) -> list[tuple[list[Layer], list[list[int]]]]:
        """Neighbours that differ only in their weights, and the addresses of those; none if torch does some work."""
        operands = {layer: layer.operands() or (None, []) for layer in self._layers}
        groups = [list(alike) for _, alike in groupby(self._layers, lambda layer: operands[layer][0])]
        return [(alike, [[each.data_ptr() for each in operands[layer][1]] for layer in alike]) for alike in groups]

    def __call__(
        self, hidden: Tensor, *, position_embeddings: Any, attend: Any, wanted: Any = None, **_: Any
    ) -> Tensor:
        hidden, angles = hidden.contiguous(), [each.contiguous() for each in position_embeddings]
        pool = attend.addresses
        for layers, weights in self._groups:
            count = len(layers) - (layers[-1].last and wanted is not None) if weights[0] and pool else 0
            if count:
                with Tape() as tape:
                    out = layers[0].forward(hidden, position_embeddings=angles, attend=attend)
                ends = [hidden.data_ptr(), out.data_ptr()]  # each layer writes where the one before it read
                rows = [[*weights[at], *pool[layers[at].index], ends[at % 2], ends[~at % 2]] for at in range(count)]
                tape.replay(np.array(rows))
                hidden = out if count % 2 else hidden
            for layer in layers[count:]:
                hidden = layer.forward(hidden, position_embeddings=angles, attend=attend, wanted=wanted)
        return hidden
