"""Kernels for the norms, gates and rotations of any family, inside layers that otherwise run their stock code.

A part is recognised by what it computes. Each form that it might have is tried beside the stock code, with random
weights and on inputs from tiny to huge, and serves only if results and gradients agree.
"""

import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import product
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...model.experts import Experts, experts_of
from ...model.view import is_hooked, master_weights
from ..linear import together
from .rows import SILU, Gate, GateForm, Norm, gate, rotate
from .vectors import LANES

_SIZES = 1e-4, 1e-2, 1.0, 1.0, 5.0, 1e2, 1e4
"""Of the rows that a part is tried on. The least shows an epsilon, and the greatest a clamp."""
_GELU = GateForm(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_MLPS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
)
"""The layers before a gate, and the one after it."""


class Forms:
    """What one model's parts were found to compute. Those of one class and with equal settings are tried once."""

    def __init__(self) -> None:
        self._found: dict[Any, Any] = {}

    def of(self, module: Any, find: Callable[..., Any], *details: Any) -> Any:
        members = module, *(each for each in module.children() if not each._parameters and not each._modules)
        key = find, details, *((type(each), _settings(each)) for each in members)
        if key not in self._found:
            self._found[key] = find(module, *details)
        return self._found[key]


def _settings(module: nn.Module) -> str:
    own = (each for each in vars(module).items() if each[0][0] != "_")
    return repr([(name, value) for name, value in own if isinstance(value, int | float | str | list | tuple)])


def fuse(view: nn.Module, frozen: bool, forms: Forms) -> None:
    """Have every part of a view that is recognised run as kernels."""
    for experts in experts_of(view):
        experts.gate = _gate_for(experts, forms)
    for module in view.modules():
        if "forward" in vars(module) or not type(module).__module__.startswith("transformers.models."):
            continue
        if forward := _norm_for(module, frozen, forms) or _mlp_for(module, forms) or _attention_for(module):
            module.forward = forward


def _plain(*activations: nn.Module) -> bool:
    return not is_hooked(*activations) and not any(each._parameters or each._modules for each in activations)


def _copy(module: Any, **attributes: Any) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **attributes)
    return twin


@torch.inference_mode(False)
@torch.enable_grad()
def _first_alike[T](stock: Callable, ours: Callable, forms: Iterable[T], *shapes: Sequence[int]) -> T | None:
    """The first form with which `ours(form, *inputs)` is `stock(*inputs)`. Inputs have a row for each size."""
    generator = torch.Generator().manual_seed(0)
    random = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    sizes = torch.tensor(_SIZES, dtype=torch.float32, device="cpu")[:, None]
    inputs = [(random(shape) * (sizes if len(shape) > 1 else 1)).requires_grad_() for shape in shapes]

    def results(function: Callable) -> list[Tensor]:
        out = function(*inputs)
        return [out, *torch.autograd.grad(out, inputs, random(out.shape, generator=generator.manual_seed(1)))]

    def close(pair: tuple[Tensor, Tensor]) -> bool:
        one, other = pair
        alike = one.shape == other.shape and one.dtype == other.dtype
        return alike and bool(((one - other).norm(dim=-1) <= 2e-5 * other.norm(dim=-1) + 1e-15).all())

    try:
        expected = results(stock)
    except Exception:  # It takes other inputs, so it is none of these forms.
        return None
    tried = ((form, zip(results(partial(ours, form)), expected, strict=True)) for form in forms)
    return next((form for form, pairs in tried if all(map(close, pairs))), None)


class _NormForm(NamedTuple):
    """A root-mean-square norm over groups of `size` numbers, times `offset + weight`."""

    eps: float
    size: int
    offset: int
    gate_first: bool
    """If it is given a gate: whether the SiLU of that multiplies its input, and not its output."""


def _scales(form: _NormForm, weight: Tensor) -> Tensor:
    weight = weight.float() + form.offset if form.offset else weight.contiguous()
    return weight if form.size == len(weight) else weight.view(-1, form.size)


def _normed(form: _NormForm, scales: Tensor, x: Tensor, gates: Tensor | None = None) -> Tensor:
    shape, width = x.shape, scales.numel()
    if gates is None and x.dim() == 4 and shape[0] == 1 and scales.dim() == 1:  # heads, read where they lie
        return Norm.run(x.squeeze(0), scales, form.eps).unsqueeze(0)
    x, gates = x.reshape(-1, width), None if gates is None else gates.reshape(-1, width)
    if gates is not None and form.gate_first:
        x = Gate.run(gates, x, None, SILU)
    x = Norm.run(x.unflatten(1, scales.shape), scales, form.eps).flatten(1)
    return (x if gates is None or form.gate_first else Gate.run(gates, x, None, SILU)).view(shape)


def _norm_form(module: Any, width: int, gated: bool) -> _NormForm | None:
    state = vars(module)
    eps, size = state.get("variance_epsilon", state.get("eps")), state.get("group_size") or width
    if not isinstance(eps, float) or size % LANES or width % size:
        return None
    return _first_alike(
        lambda weight, *rows: _copy(module, weight=weight).forward(*rows),
        lambda form, weight, *rows: _normed(form, _scales(form, weight), *rows),
        [_NormForm(eps, size, *rest) for rest in product((0, 1), (False, True)[: 1 + gated])],
        (width,),
        *[(1, len(_SIZES), width)] * (1 + gated),
    )


def _norm_for(module: Any, frozen: bool, forms: Forms) -> Callable | None:
    weights = master_weights(module)
    if list(weights) != ["weight"] or module._modules or module._buffers or getattr(weights["weight"], "ndim", 0) != 1:
        return None
    width, count = len(weights["weight"]), _input_count(type(module))
    form = forms.of(module, _norm_form, width, count == 2) if count <= 2 else None
    if not form:
        return None
    stock = _copy(module)
    kept = (stock.weight.dtype, _scales(form, stock.weight)) if frozen else None

    def forward(*rows: Any, **others: Any) -> Tensor:
        dtype, scales = kept or ((weight := stock.weight).dtype, _scales(form, weight))
        usual = len(rows) == count and not others and getattr(rows[-1], "shape", None) == rows[0].shape
        # Families differ in the dtype that they give for inputs less precise than the weight.
        if usual and rows[0].shape[-1] == width and rows[0].dtype in (dtype, torch.float32):
            return _normed(form, scales, *rows)
        return stock.forward(*rows, **others)

    return forward


@cache
def _input_count(kind: Any) -> int:
    return len(inspect.signature(kind.forward).parameters) - 1


def _gate_form(module: Any, stock: Callable, ours: Callable) -> GateForm | None:
    numbers = {name: float(value) for name, value in vars(module).items() if type(value) in (int, float)}
    slopes = [value for name, value in numbers.items() if name.endswith("alpha")]
    limits = [value for name, value in numbers.items() if name.endswith("limit")]
    clamped = product([*slopes, 1.0], [0.0], (1.0, 0.0), limits, (True, False))
    return _first_alike(stock, ours, [SILU, _GELU, *map(GateForm._make, clamped)], (1, len(_SIZES), 8 * LANES))


def _experts_form(module: Any) -> GateForm | None:
    return _gate_form(module, lambda x: module._apply_gate(x[0]), lambda form, x: gate(x[0], form=form))


def _gate_for(experts: Experts, forms: Forms) -> Callable | None:
    module = experts.stock
    width = experts.weights["down_proj"].shape[1 if module.is_transposed else 2]
    form = module.has_gate and not width % LANES and _plain(*module.children()) and forms.of(module, _experts_form)
    return partial(gate, form=form) if form else None


def _gated(form: GateForm, up: Callable, down: Callable, x: Tensor) -> Tensor:
    return down(gate(up(x.flatten(0, -2)), form=form)).unflatten(0, x.shape[:-1])


def _mlp_form(module: Any, names: tuple[str, ...]) -> GateForm | None:
    """Simple maps stand in for its linear layers. None is homogeneous, so that a factor shows wherever it stands."""

    def up(x: Tensor) -> Tensor:
        return x.flip(-1) + 1e-4

    def down(x: Tensor) -> Tensor:
        return x.flip(-1) + 1e-9

    ups = [up] if len(names) == 2 else [lambda x, at=at: up(x).chunk(2, -1)[at] for at in (0, 1)]
    stock = _copy(module, **dict(zip(names, [*ups, down], strict=True)))
    return _gate_form(module, stock.forward, lambda form, x: _gated(form, up, down, x))


def _mlp_for(module: Any, forms: Forms) -> Callable | None:
    children = module._modules
    names = next((names for names in _MLPS if children.keys() >= set(names)), None)
    if not names or module._parameters or module._buffers or _input_count(type(module)) != 1:
        return None
    *ups, down = layers = [children[name] for name in names]
    others = [each for each in module.children() if each not in layers]
    if is_hooked(*layers) or not _plain(*others) or getattr(down, "in_features", 1) % LANES:
        return None
    form = forms.of(module, _mlp_form, names)
    if not form:
        return None
    run = partial(_gated, form, together(*ups), together(down))
    return lambda *given, **named: run(*given, *named.values())


def _attention_for(module: Any) -> Callable | None:
    forward, owner = _rotating_forward(type(module)), weakref.ref(module)  # A cycle would keep the weights alive.
    return forward and (lambda *given, **named: forward(owner(), *given, **named))


@cache
def _rotating_forward(kind: Any) -> Callable | None:
    """A copy of a stock `forward` that rotates queries and keys by our kernel. None if it rotates none."""
    stock, name = inspect.unwrap(kind.forward), "apply_rotary_pos_emb"
    if name not in getattr(getattr(stock, "__code__", None), "co_names", ()) or name not in stock.__globals__:
        return None
    ours = stock.__globals__ | {name: partial(_rotate_both, stock.__globals__[name])}
    forward = FunctionType(stock.__code__, ours, None, stock.__defaults__, stock.__closure__)
    forward.__kwdefaults__ = stock.__kwdefaults__
    return forward


def _rotate_both(stock: Callable, *given: Any, **named: Any) -> Any:
    """[1, heads, T, D] twice, and [1, T, R] twice -> [1, heads, T, D] twice"""
    if len(given) == 4 and not named and [getattr(each, "ndim", 0) for each in given] == [4, 4, 3, 3]:
        q, k, cos, sin = given
        shaped = cos.shape == sin.shape and cos.shape[:2] == q.shape[::2] == k.shape[::2] and q.shape[3] == k.shape[3]
        usual = shaped and len(q) == 1 and q.dtype == k.dtype == cos.dtype == sin.dtype and not cos.requires_grad
        if usual and (half := _rotated_half(stock, q.shape[3], cos.shape[2])):
            return _turned(half, q, k, cos.contiguous(), sin.contiguous())
    return stock(*given, **named)


def _turned(half: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(rotate(x.squeeze(0).transpose(0, 1), cos, sin, half).transpose(0, 1).unsqueeze(0) for x in (q, k))


@cache
@torch.inference_mode(False)
def _rotated_half(stock: Callable, size: int, angles: int) -> int | None:
    """Half of how many numbers of a head the stock function turns, if it turns them as our kernel does."""
    generator, shape = torch.Generator().manual_seed(2), (1, 2, len(_SIZES), size)
    cos, sin = torch.randn(2, 1, len(_SIZES), angles, generator=generator, dtype=torch.float32, device="cpu")
    return _first_alike(
        lambda q, k: torch.cat(stock(q, k, cos, sin)),
        lambda half, q, k: torch.cat(_turned(half, q, k, cos, sin)),
        [half for half in (angles // 2, angles) if 2 * half <= size and not (half % LANES or size % LANES)],
        shape,
        shape,
    )
