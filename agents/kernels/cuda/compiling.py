"""Compiled layers. Layers of one kind share a graph for any number of tokens, which torch also caches on disk."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._dynamo.exc import TorchDynamoException
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import Pool

_OPTIONS: Any = {
    # It would compile a layer again whenever the number of tokens crossed one of its thresholds.
    "triton.mix_order_reduction": False,
    # No trials on the device: they wait for all of it, which is an error while another thread captures a graph.
    "triton.autotune_pointwise": False,
    "deterministic": True,
}


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return layer.forward(*args, **kwargs)


class LayerCompiler:
    def __init__(self, backend: str | Callable = "inductor") -> None:
        options = _OPTIONS if backend == "inductor" else None
        self._forward = torch.compile(_forward, dynamic=True, backend=backend, options=options)

    def __call__(self, view: nn.Module) -> None:
        """Have each layer of a view, never of a user's model, run compiled."""
        for layer in view.modules():
            indices = isinstance(layer, GradientCheckpointingLayer) and {
                index for part in layer.modules() if (index := getattr(part, "layer_idx", None)) is not None
            }
            if indices and len(indices) == 1:
                # A copy, since a layer that referred to itself would keep its weights until the collector ran.
                layer.forward = partial(self._run, copy.copy(layer), indices.pop())

    def _run(self, layer: nn.Module, index: int, *args: Any, attend: Any, **kwargs: Any) -> Any:
        if isinstance(attend, Pool):  # chosen out here, because a graph that read the index would serve one layer only
            attend = attend.layer(index)
        try:
            return self._forward(layer, *args, attend=attend, **kwargs)
        except TorchDynamoException as error:
            warnings.warn(f"the model runs uncompiled, and so more slowly: {error}", stacklevel=1)
            self._forward = _forward
            return _forward(layer, *args, attend=attend, **kwargs)
