"""Mixtures of experts on the fast path: tokens are sorted once, and each expert multiplies its own as a group.

No shape depends on where the tokens go, so the host never waits for a device. This serves every module that is written
to transformers' experts interface.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .view import base_weights, low_rank_factors

_RANK_STEP = 32
"""An adapter's rank is padded to a multiple of this, to suit the kernels."""


class Routing(NamedTuple):
    """T tokens have each chosen C of E experts. A token's choices are numbered from `C * token`."""

    choices: Tensor
    """[T, C]"""
    order: Tensor
    """The choices' numbers, sorted by expert.  [T * C]"""
    starts: Tensor
    """Where in that order each expert's begin, and where the last one's end.  [E + 1]"""

    @classmethod
    def of(cls, choices: Tensor, experts: int) -> Self:
        ranked, order = choices.flatten().sort(stable=True)
        return cls(choices, order, torch.searchsorted(ranked, torch.arange(experts + 1, device=choices.device)))


Grouped = Callable[[Tensor, Routing], Tensor]
"""Rows times the matrices of their chosen experts. One row may serve all choices.  [T, C or 1, K] -> [T, C, N]"""


class ExpertKernels(Protocol):
    def grouped(self, weights: Tensor, bias: Tensor | None, dtype: torch.dtype, frozen: bool) -> Grouped:
        """The product in `dtype` with weights [E, N, K], which may be a transposed view, plus a bias [E, N].

        A `frozen` one serves many passes and has no gradient.
        """
        ...


class Experts:
    """The forward pass of one module of a view, which keeps this as its attribute `stacks`."""

    def __init__(self, module: Any, kernels: ExpertKernels, dtype: torch.dtype, frozen: bool) -> None:
        self.kernels, self._dtype, self._frozen = kernels, dtype, frozen
        self._up = "gate_up_proj" if module.has_gate else "up_proj"
        self._transposed, self._biased = module.is_transposed, module.has_bias
        self.weights, self._factors = base_weights(module), low_rank_factors(module)
        self.stock = object.__new__(type(module))
        """A copy, since a module that referred to itself would keep its weights until the collector ran."""
        vars(self.stock).update(vars(module))
        self.gate: Callable[[Tensor, Tensor], Tensor] | None = None
        """A kernel for the activation, times each row's share.  [R, N], [R] -> [R, I]"""
        names = (self._up, "down_proj") if frozen else ()
        self.bases = {name: self._base(name) for name in names}
        self._adapters = {name: self._low_rank(name) for name in names}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], [T, C], [T, C] -> [T, H]"""
        count = len(self.weights["down_proj"])
        routing, shares = Routing.of(top_k_index, count), top_k_weights.flatten()
        inner = self._project(self._up, hidden_states.to(self._dtype)[:, None], routing).flatten(0, 1)
        # Weighed before the second product, whose output the router's gradient would otherwise have to keep.
        if self.gate:
            inner = self.gate(inner, shares)
        else:
            inner = self.stock._apply_gate(inner) if self.stock.has_gate else self.stock.act_fn(inner)
            inner = (inner * shares[:, None]).to(self._dtype)
        out = self._project("down_proj", inner.unflatten(0, top_k_index.shape), routing).sum(1)
        if self._biased:
            spread = out.new_zeros(len(out), count).scatter_add(1, top_k_index.long(), top_k_weights.to(out.dtype))
            out = out.addmm(spread, self.weights["down_proj_bias"].to(out.dtype))
        return out.to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, routing: Routing) -> Tensor:
        out = (self.bases[name] if self._frozen else self._base(name))(x, routing)
        for down, up in self._adapters[name] if self._frozen else self._low_rank(name):
            out = out + up(down(x, routing), routing)
        return out

    def _base(self, name: str) -> Grouped:
        weights = self.weights[name].mT if self._transposed else self.weights[name]
        bias = self.weights[f"{name}_bias"] if self._biased and name == self._up else None
        return self.kernels.grouped(weights, bias, self._dtype, self._frozen)

    def _low_rank(self, name: str) -> list[list[Grouped]]:
        """Each adapter as two thin products. Merged, it would need a gradient of the whole stack."""
        pairs = []
        for factors in self._factors.get(name, ()):
            left, right, scale = factors()
            down, up = (left.mT, right.mT) if self._transposed else (right, left)
            spare = -down.shape[1] % _RANK_STEP
            padded = pad(down, (0, 0, 0, spare)), pad(up * scale, (0, spare))
            pairs.append([self.kernels.grouped(each.contiguous(), None, self._dtype, self._frozen) for each in padded])
        return pairs


def adopt_experts(view: nn.Module, kernels: ExpertKernels, dtype: torch.dtype, frozen: bool) -> None:
    for module in view.modules():
        if _fits(module):
            experts = vars(module)["stacks"] = Experts(module, kernels, dtype, frozen)
            module.forward = experts.forward


def experts_of(view: nn.Module) -> list[Experts]:
    return [vars(module)["stacks"] for module in view.modules() if "stacks" in vars(module)]


def share_stacks(views: Iterable[nn.Module]) -> None:
    """Have frozen views of models with experts in common keep one laid-out copy of those."""
    seen: dict[tuple[int, ...], dict[str, Grouped]] = {}
    for experts in (experts for view in views for experts in experts_of(view)):
        experts.bases = seen.setdefault(tuple(each.data_ptr() for each in experts.weights.values()), experts.bases)


def _fits(module: Any) -> bool:
    """Whether it does only what the interface describes, in sizes that torch's grouped product takes."""
    state = vars(module)
    if "is_concatenated" not in state or "forward" in state:
        return False
    if state.get("has_post_expert_norm") or state.get("_is_expert_parallel"):
        return False
    stacks = {name: each for name, each in base_weights(module).items() if each is not None and each.dim() == 3}
    usual = all(each.itemsize > 1 and not (each.shape[1] % 8 or each.shape[2] % 8) for each in stacks.values())
    decorated = hasattr(type(module).forward, "__wrapped__")  # A subclass may have a forward pass of its own.
    return usual and decorated and len(stacks) == 2 and low_rank_factors(module).keys() <= stacks.keys()
