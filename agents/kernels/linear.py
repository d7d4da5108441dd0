"""A view's linear layers on a CPU: those with one input are one product, on weights laid out for the processor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..model.experts import share_stacks
from ..model.view import is_hooked, low_rank_factors, master_weights

_SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj", "g_proj", "q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_qkvz", "in_proj_z"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
"""Sibling layers that usually read one input. Where they do not, each still gets its own result."""
_AMD = torch.cpu.get_capabilities().get("sse4a", False)


class Products(Protocol):
    """Matrix products by kernels of our own."""

    def serve(self, weights: Sequence[Tensor], dtype: torch.dtype) -> bool: ...

    def pack_rows(self, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor: ...

    def multiply(self, right: Tensor, bias: Tensor | None, left: Tensor, onto: Tensor | None) -> Tensor: ...

    def linear(self, x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, onto: Tensor | None) -> Tensor: ...


def require_first_order() -> None:
    """For a backward pass that records no graph, where a second derivative would silently come out wrong."""
    if torch.is_grad_enabled():
        raise RuntimeError("the fast path has no second derivatives: load the agent with plain=True")


def join_linears(module: nn.Module, dtype: torch.dtype, frozen: bool, products: Products | None) -> None:
    """Have each large linear layer of a view computed by a `Family`, which the layer keeps as its attribute `family`.

    A `frozen` view casts and lays out its weights only once.
    """
    linear = {name: child for name, child in module.named_children() if _joins(child)}
    for name, child in module.named_children():
        if name not in linear:
            join_linears(child, dtype, frozen, products)
    alike = [[name for name in names if name in linear] for names in _SAME_INPUT]
    alike = [names for names in alike if len({linear[name].in_features for name in names}) == 1]  # not cross-attention
    families = [[linear.pop(name) for name in names] for names in alike]
    for members in families + [[alone] for alone in linear.values()]:
        family = Family(members, partial(_Product, dtype=dtype, frozen=frozen, products=products))
        for index, member in enumerate(members):
            for part in member.modules():
                vars(part)["family"] = family
            member.forward = partial(family.part, index)


def share_layouts(views: Iterable[nn.Module]) -> None:
    """Have frozen views of models with weights in common keep one laid-out copy of those."""
    share_stacks(views := list(views))
    seen: dict[tuple[int, ...], _Product] = {}
    for module in (module for view in views for module in view.modules()):
        if family := vars(module).get("family"):
            family.base = seen.setdefault(tuple(each["weight"].data_ptr() for each in family.base.members), family.base)


def together(*members: Any) -> Any:
    """A function of `x` and `onto` that gives these layers' outputs side by side."""
    families = {vars(member).get("family") for member in members}
    if len(families) == 1 and (family := families.pop()) and family.members == [*map(id, members)]:
        return family
    return partial(_side_by_side, members)


def _side_by_side(members: tuple[nn.Module, ...], x: Tensor, onto: Tensor | None = None) -> Tensor:
    out = members[0](x) if len(members) == 1 else torch.cat([member(x) for member in members], -1)
    return out if onto is None else out + onto


def _joins(module: Any) -> bool:
    """Whether it is a large linear layer, bare or under one plain LoRA adapter."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        plain = type(module) is nn.Linear and not low_rank_factors(module)
        return plain and min(master_weights(module)["weight"].shape) >= 128
    changed = module.disable_adapters or module.merged or module.lora_variant or any(module.lora_bias.values())
    one = len(module.lora_A) == 1 and list(module.lora_A) == module.active_adapters
    return one and not changed and not is_hooked(*list(module.modules())[1:]) and _joins(module.base_layer)


class Family:
    """Linear layers that read the same input. Calling it gives their outputs side by side."""

    def __init__(self, members: list[Any], product: Callable[[list[Any]], _Product]) -> None:
        self._product, self.members = product, [*map(id, members)]
        self.base = product([master_weights(getattr(member, "base_layer", member)) for member in members])
        self.sizes = [len(member["weight"]) for member in self.base.members]
        self._loras = {
            index: (master_weights(member.lora_A[name]), master_weights(member.lora_B[name]), member.scaling[name])
            for index, member in enumerate(members)
            for name in getattr(member, "lora_A", ())
        }
        self._kept = self._adapter() if self.base.frozen and self._loras else None
        self._input: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def __call__(self, input: Tensor, onto: Tensor | None = None) -> Tensor:
        """`onto` is added to the output."""
        if not self._loras:
            return self.base(input, onto)
        down, up = self._kept or self._adapter()
        return up(down(input), self.base(input, onto))

    def operands(self) -> list[Tensor] | None:
        """Of a frozen family: all that it reads, besides its inputs. None unless turngym's kernels do all its work."""
        laid_out = [product.laid_out for product in (self.base, *(self._kept or ()))]
        if not all(by_kernels for by_kernels, _, _ in laid_out):
            return None
        return [tensor for _, *tensors in laid_out for tensor in tensors if tensor is not None]

    def part(self, index: int, input: Tensor) -> Tensor:
        """One member's output. The first to be called computes for all that are then given the same input."""
        if len(self.sizes) == 1:
            return self(input)
        if input is not self._input or index not in self._parts:
            # The parts of a plain `split` could not be changed in place. Nothing changes the whole, so this is safe.
            self._parts = dict(enumerate(self(input).unsafe_split_with_sizes(self.sizes, -1)))
        self._input = input if len(self._parts) > 1 else None
        return self._parts.pop(index)

    def _adapter(self) -> list[_Product]:
        """The members' adapters as one, with its rank padded to suit the kernels."""
        down = torch.cat([a["weight"] for a, _, _ in self._loras.values()])
        ups = {index: b["weight"] * scale for index, (_, b, scale) in self._loras.items()}
        up = torch.block_diag(*(ups.get(index, down.new_zeros(size, 0)) for index, size in enumerate(self.sizes)))
        spare = -len(down) % 32
        factors = nn.functional.pad(down, (0, 0, 0, spare)), nn.functional.pad(up, (0, spare))
        return [self._product([{"weight": each, "bias": None}]) for each in factors]


class _Product:
    """By turngym's own kernels where they are the fastest, else by oneDNN or torch."""

    def __init__(
        self, members: list[Mapping[str, Any]], dtype: torch.dtype, frozen: bool, products: Products | None
    ) -> None:
        self.members, self.dtype, self.frozen, self._products = members, dtype, frozen, products

    def __call__(self, input: Tensor, onto: Tensor | None = None) -> Tensor:
        if self.frozen:
            products, weight, bias = self.laid_out
            if products:
                return products.multiply(weight, bias, input, onto)
            linear = _onednn_linear if weight.is_mkldnn else nn.functional.linear
        else:
            weights, bias = [member["weight"] for member in self.members], self._bias()
            if products := self._kernels(weights):
                return products.linear(input, weights, bias, onto)
            by_onednn = _AMD and self.dtype == torch.float32 and torch.backends.mkldnn.is_available()
            linear, weight = _OneDnnLinear.apply if by_onednn else nn.functional.linear, _joined(weights, self.dtype)
        out: Any = linear(input, weight, bias)
        return out if onto is None else out.add_(onto)

    @cached_property
    def laid_out(self) -> tuple[Products | None, Tensor, Tensor | None]:
        """The kernels, if they serve; the weights; the bias. With `choices`, the output layer never needs these."""
        weights, bias = [member["weight"] for member in self.members], self._bias()
        if products := self._kernels(weights):
            return products, products.pack_rows(weights, self.dtype), None if bias is None else bias.clone()
        weight, onednn = _joined(weights, self.dtype), torch.ops.mkldnn
        if torch.backends.mkldnn.is_available() and (self.dtype == torch.float32 or onednn._is_mkldnn_bf16_supported()):
            weight = onednn._reorder_linear_weight(weight, 32)  # twice as fast for a decode step's few rows
        return None, weight, bias

    def _kernels(self, weights: list[Tensor]) -> Products | None:
        return self._products if self._products and self._products.serve(weights, self.dtype) else None

    def _bias(self) -> Tensor | None:
        if all(member["bias"] is None for member in self.members):
            return None
        biases = [torch.zeros(len(each["weight"])) if each["bias"] is None else each["bias"] for each in self.members]
        return _joined(biases, self.dtype)


def _joined(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    return parts[0].to(dtype) if len(parts) == 1 else torch.cat([part.to(dtype) for part in parts])


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    """torch multiplies float32 with MKL, which on AMD's processors reaches half of oneDNN's rate."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _onednn_linear(input, weight, bias).detach()  # as a view, it could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        (input, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, grads[0].flatten(0, -2)
        return (
            _onednn_linear(grads[0], weight.T) if wanted[0] else None,
            _onednn_linear(rows.T, input.flatten(0, -2).T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )
