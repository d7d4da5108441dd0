"""A view's linear layers on a CPU: those with one input are one product, on weights laid out for the processor."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from .cpu import cpu_kernels
from .view import masters

_SAME_INPUT = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def join_linears(view: nn.Module, dtype: torch.dtype, frozen: bool) -> None:
    """Give each large linear layer its `family`. A `frozen` view casts and lays out its weights only once."""
    for module in view.modules():
        linear = {name: child for name, child in module.named_children() if _large(child)}
        families = [[linear.pop(name) for name in names] for names in _SAME_INPUT if linear.keys() >= set(names)]
        for members in families + [[alone] for alone in linear.values()]:
            family = Family([masters(member) for member in members], dtype, frozen)
            for index, member in enumerate(members):
                vars(member).update(family=family, forward=partial(family.part, index))


def _large(module: nn.Module) -> bool:
    return type(module) is nn.Linear and min(masters(module)["weight"].shape) >= 128


class Family:
    """Linear layers that read the same input. Calling it gives their outputs side by side."""

    def __init__(self, members: list[Mapping[str, Any]], dtype: torch.dtype, frozen: bool) -> None:
        self.members, self.dtype, self.frozen = members, dtype, frozen
        self.sizes = [len(member["weight"]) for member in members]
        self._input: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def __call__(self, input: Tensor) -> Tensor:
        if self.frozen:
            return self._packed(input)
        weights = [member["weight"] for member in self.members]
        if products := self._products(weights):
            return products.linear(input, weights, self._bias())
        return nn.functional.linear(input, _joined(weights, self.dtype), self._bias())

    def part(self, index: int, input: Tensor) -> Tensor:
        """One member's output. The first to be called computes for all that are then given the same input."""
        if len(self.sizes) == 1:
            return self(input)
        if input is not self._input or index not in self._parts:
            self._parts = dict(enumerate(self(input).split_with_sizes(self.sizes, -1)))
        self._input = input if len(self._parts) > 1 else None
        return self._parts.pop(index)

    @cached_property
    def _packed(self) -> Callable[[Tensor], Tensor]:
        """Made on first use: with `choices`, the output layer is never needed whole."""
        weights, bias = [member["weight"] for member in self.members], self._bias()
        if products := self._products(weights):
            return partial(products.multiply, products.pack_rows(weights), bias)
        weight, onednn = _joined(weights, self.dtype), torch.ops.mkldnn
        if torch.backends.mkldnn.is_available() and (self.dtype == torch.float32 or onednn._is_mkldnn_bf16_supported()):
            weight = onednn._reorder_linear_weight(weight, 32)  # twice as fast for a decode step's few rows
            return lambda input: onednn._linear_pointwise.default(input, weight, bias, "none", [], "")
        return partial(nn.functional.linear, weight=weight, bias=bias)

    def _products(self, weights: list[Tensor]) -> Any:
        kernels = cpu_kernels()
        return kernels.products if kernels and kernels.products.serve(weights, self.dtype) else None

    def _bias(self) -> Tensor | None:
        if all(member["bias"] is None for member in self.members):
            return None
        biases = [torch.zeros(len(each["weight"])) if each["bias"] is None else each["bias"] for each in self.members]
        return _joined(biases, self.dtype)


def _joined(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    return parts[0].to(dtype) if len(parts) == 1 else torch.cat([part.to(dtype) for part in parts])
