"""A model's layers as kernels. In a sampler's pass, Python records one layer, and the layers like it replay that.

Python would otherwise take a third of a pass of a few tokens, while the other threads fell asleep.
"""

from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...model.view import is_hooked
from .launching import Tape
from .layer import Layer, fits, norm


def fuse(view: Any, frozen: bool) -> bool:
    """Have a view's layers run as kernels where they can. True if its forward pass then takes `wanted` rows."""
    layers = {module: Layer(module) for module in view.modules() if fits(module)}
    for module, layer in layers.items():
        module.forward = layer.forward
    decoder: Any = getattr(view, "model", None)
    if not layers or list(layers) != list(getattr(decoder, "layers", ())):
        return False
    stock = len({type(each).__module__ for each in (view, decoder, decoder.norm, *layers)}) == 1
    if not stock or is_hooked(view, decoder, decoder.norm, *layers):
        return False
    view.forward = _Stack(decoder, view.lm_head, list(layers.values()), frozen).forward
    return True


class _Stack:
    def __init__(self, decoder: Any, head: Any, layers: list[Layer], frozen: bool) -> None:
        self._decoder, self._head, self._layers, self._frozen = decoder, head, layers, frozen

    def forward(
        self,
        *,
        position_ids: Tensor,
        attend: Any,
        input_ids: Any = None,
        inputs_embeds: Any = None,
        wanted: Any = None,
        **_: Any,
    ) -> Tensor:
        hidden = self._decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        angles = [each.contiguous() for each in self._decoder.rotary_emb(hidden, position_ids)]
        inputs, modules = {"position_embeddings": angles, "attend": attend}, list(self._decoder.layers)
        narrowed = [] if wanted is None else [modules.pop()]
        if self._frozen and self._groups and (pool := getattr(attend, "addresses", None)):
            hidden, left = hidden.clone(memory_format=torch.contiguous_format), len(modules)
            for layers, weights in self._groups:
                addresses = [[*some, *pool[layer.index]] for layer, some in zip(layers, weights, strict=True)]
                hidden, left = _replay(layers[0], addresses[:left], hidden, inputs), left - len(layers)
        else:
            for module in modules:
                hidden = module(hidden, **inputs)
        for module in narrowed:
            hidden = module(hidden, wanted=wanted, **inputs)
        return self._head(norm(self._decoder.norm, hidden[0])[None])

    @cached_property
    def _groups(self) -> list[tuple[list[Layer], list[list[int]]]]:
        """Neighbours that differ only in their weights, and the addresses of those. Empty if torch does some work."""
        found: dict[Layer, Any] = {layer: layer.operands() for layer in self._layers}
        if None in found.values():
            return []
        groups = [list(alike) for _, alike in groupby(self._layers, lambda layer: found[layer][0])]
        return [(alike, [[each.data_ptr() for each in found[layer][1]] for layer in alike]) for alike in groups]


def _replay(first: Layer, addresses: list[list[int]], hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
    """Run `first`, and the layers after it, given each one's tensors. Each writes where the one before it read."""
    if not addresses:
        return hidden
    with Tape() as tape:
        out = first.forward(hidden, **inputs)
    ends = hidden.data_ptr(), out.data_ptr()
    tape.replay(np.array([[*row, ends[at % 2], ends[~at % 2]] for at, row in enumerate(addresses)]))
    return out if len(addresses) % 2 else hidden
