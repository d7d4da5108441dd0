"""Views of a stock transformers model: the same weights, run in our precision and with our attention.

A view is a shallow copy of the module tree, so the user's model is never changed, and dropout is always off.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

Factors = Callable[[], tuple[Tensor, Tensor, float]]
"""Gives the `left, right, scale` of an adapter that adds `scale * left @ right` to a stack of matrices."""


class _Cast(Mapping[str, Tensor | None]):
    """A module's parameters, cast whenever they are read. Gradients flow back to the masters."""

    def __init__(self, masters: Mapping[str, Tensor | None], dtype: torch.dtype) -> None:
        self.masters, self.dtype = masters, dtype

    def __getitem__(self, name: str) -> Tensor | None:
        master = self.masters[name]
        return master.to(self.dtype) if master is not None and master.is_floating_point() else master

    def __contains__(self, name: object) -> bool:
        return name in self.masters

    def __iter__(self) -> Iterator[str]:
        return iter(self.masters)

    def __len__(self) -> int:
        return len(self.masters)


class _Adapted(Mapping[str, Tensor | None]):
    """A module's parameters, with the LoRA adapters that peft's wrappers add to some of them."""

    def __init__(self, base: Mapping[str, Any], wrappers: tuple[Any, ...]) -> None:
        self.base, self.factors = base, dict[str, list[Factors]]()
        for wrapper in wrappers:
            for name in wrapper.active_adapters:
                if name in wrapper.lora_A:
                    self.factors.setdefault(wrapper.parameter_name, []).append(partial(wrapper.get_delta_factors, name))

    def __getitem__(self, name: str) -> Tensor | None:
        weight = self.base[name]
        for left, right, scale in (factors() for factors in self.factors.get(name, ())):
            delta = left.float() @ right.float() * scale  # In bfloat16, the sum would lose a small adapter.
            weight = weight + (delta if weight.dim() == 3 else delta[0].T)
        return weight

    def __contains__(self, name: object) -> bool:
        return name in self.base

    def __iter__(self) -> Iterator[str]:
        return iter(self.base)

    def __len__(self) -> int:
        return len(self.base)


def unwrap(model: Any) -> Any:
    """The transformers model inside a peft wrapper. Its layers hold the adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def view(model: Any, dtype: torch.dtype, attention: str | None = None) -> Any:
    """A view of `model` that computes in `dtype` from its current weights, with the named attention function."""
    model = unwrap(model)
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if not attention and getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        attention = "eager"  # older releases of transformers default to one that leaves the cap out
    configs: dict[int, Any] = {}

    def clone(module: Any, path: str, wrappers: tuple[Any, ...] = ()) -> nn.Module:
        twin = object.__new__(type(module))
        state = twin.__dict__
        state.update(module.__dict__, training=False, _buffers=dict(module._buffers))
        state["_forward_hooks"] = copy.copy(module._forward_hooks)
        if _wraps_parameter(module):  # whose own forward pass would change the class and the weights of its layer
            idle = module.disable_adapters or module.merged
            layer = clone(module._modules["base_layer"], path, wrappers if idle else (*wrappers, module))
            twin.__class__, state["_modules"] = _passing_through(type(module)), {"base_layer": layer}
            return twin
        state["_modules"] = {
            name: None if child is None else clone(child, f"{path}.{name}") for name, child in module._modules.items()
        }
        if wrappers:
            state["_parameters"] = _Adapted(module._parameters, wrappers)
        if isinstance(module, nn.Embedding) or hasattr(
            module, "token_adapter"
        ):  # cast the rows looked up, not the table
            twin.register_forward_hook(lambda _module, _inputs, rows: rows.to(dtype))
        elif not any(name in path for name in exact):
            state["_parameters"] = _Cast(state["_parameters"], dtype)
        if attention and isinstance(config := state.get("config"), PreTrainedConfig):
            if id(config) not in configs:
                configs[id(config)] = copy.copy(config)
                configs[id(config)]._attn_implementation_internal = attention
            state["config"] = configs[id(config)]
        return twin

    return clone(model, "")


@cache
def _passing_through(wrapper: type) -> type:
    """A subclass, since with a `forward` of its own each layer would be compiled anew."""

    def forward(self: Any, *given: Any, **named: Any) -> Any:
        return self.base_layer(*given, **named)

    return type(wrapper.__name__, (wrapper,), {"forward": forward})


def _wraps_parameter(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "ParamWrapper")


def freeze(view: nn.Module) -> None:
    """Fix a view at the current weights, cast once. It can no longer be trained through."""
    for module in view.modules():
        if not vars(module).keys() & {"family", "stacks"}:  # which keep the weights in a layout of their own
            # Vectors are copied, so that each has an address of its own, which stays put.
            cast = module._parameters.items()
            vars(module)["_parameters"] = {name: p.clone() if p is not None and p.dim() == 1 else p for name, p in cast}
            vars(module).update(module._parameters)  # plain attributes are found without `__getattr__`
        vars(module).update(module._modules)


def master_weights(module: nn.Module) -> Mapping[str, Any]:
    """The uncast parameters behind one module of a view."""
    parameters = module._parameters
    return parameters.masters if isinstance(parameters, _Cast) else parameters


def base_weights(module: nn.Module) -> Mapping[str, Any]:
    """The same, without adapters on the parameters themselves."""
    weights = master_weights(module)
    return weights.base if isinstance(weights, _Adapted) else weights


def low_rank_factors(module: nn.Module) -> dict[str, list[Factors]]:
    """Those adapters, by the name of their parameter."""
    weights = master_weights(module)
    return weights.factors if isinstance(weights, _Adapted) else {}


def is_hooked(*modules: nn.Module) -> bool:
    """Whether any has hooks, which would not run if a kernel did its work."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)
