"""Views that only sample: each weight is cast once and, on a CPU, laid out for the processor's matrix kernels."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .view import masters

_SAME_INPUT = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def freeze(view: nn.Module, dtype: torch.dtype) -> None:
    """Fix a view at the current weights. It can no longer be trained through."""
    packs = torch.backends.mkldnn.is_available() and (
        dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    for module in view.modules():
        if packs:
            _pack_children(module, dtype)
        if not isinstance(module.__dict__.get("forward"), partial):
            module.__dict__["_parameters"] = dict(module._parameters)
            module.__dict__.update(module._parameters)  # plain attributes are found without `__getattr__`
        module.__dict__.update(module._modules)


def _pack_children(module: nn.Module, dtype: torch.dtype) -> None:
    linear = {name: child for name, child in module.named_children() if _worth_packing(child)}
    families = [[linear.pop(name) for name in names] for names in _SAME_INPUT if linear.keys() >= set(names)]
    for family in families + [[alone] for alone in linear.values()]:
        packed = _Packed([masters(member) for member in family], dtype)
        for index, member in enumerate(family):
            member.forward = partial(packed.forward, index)


def _worth_packing(module: nn.Module) -> bool:
    return (
        type(module) is nn.Linear and masters(module)["weight"].is_cpu and min(masters(module)["weight"].shape) >= 128
    )


class _Packed:
    """Linear layers as one product on oneDNN's blocked layout, which is twice as fast for a decode step's few rows.

    The first of them to be called computes for all, and the others take their part if they are given the same input.
    """

    def __init__(self, members: list[Mapping[str, Any]], dtype: torch.dtype) -> None:
        self.members, self.dtype, self.sizes = members, dtype, [len(member["weight"]) for member in members]
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        self._input: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def forward(self, index: int, input: Tensor) -> Tensor:
        if input is not self._input or index not in self._parts:
            if self.weight is None:  # on first use: with `choices`, the output layer is never needed whole
                self._pack()
            out = torch.ops.mkldnn._linear_pointwise.default(input, self.weight, self.bias, "none", [], "")
            if len(self.sizes) == 1:
                return out
            self._parts = dict(enumerate(out.split_with_sizes(self.sizes, -1)))
        self._input = input if len(self._parts) > 1 else None
        return self._parts.pop(index)

    def _pack(self) -> None:
        weight = torch.empty(sum(self.sizes), self.members[0]["weight"].shape[1], dtype=self.dtype)
        for part, member in zip(weight.split_with_sizes(self.sizes), self.members, strict=True):
            part.copy_(member["weight"])
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
        if any(member["bias"] is not None for member in self.members):
            biases = [torch.zeros(len(m["weight"])) if m["bias"] is None else m["bias"] for m in self.members]
            self.bias = torch.cat(biases).to(self.dtype)
