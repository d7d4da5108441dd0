"""Copies of a model as it trains, for whoever samples from it or saves it meanwhile."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class ModelCopier:
    """The weights of a model that lies whole on one device."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def copy(self, dtype: torch.dtype | None, device: Any, *, to_run: bool = False, wanted: bool = True) -> Any:
        """A stock model with copies of the weights that train, which later updates leave alone.

        Every rank calls this, and those where it is not `wanted` get None. The frozen weights under adapters are
        certain to be there only in a copy that is made `to_run`.
        """
        trained = ((name, weight) for name, weight in self.model.named_parameters() if weight.requires_grad)
        if not wanted:
            return None
        return rebuilt(self.model, {name: weight.detach().to(device, dtype, copy=True) for name, weight in trained})


def rebuilt(model: Any, tensors: dict[str, Tensor]) -> Any:
    """A second module tree, with `tensors` in place of the weights of those names. It shares the others."""
    weights = {
        id(weight): nn.Parameter(tensors[name], weight.requires_grad) if name in tensors else weight
        for name, weight in model.named_parameters()
    }
    return copy.deepcopy(model, weights)
