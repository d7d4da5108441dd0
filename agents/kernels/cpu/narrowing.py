"""In any family, the last layer's feed-forward part runs only for the rows whose final states are wanted."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...model.view import is_hooked

_FEED_FORWARD = "mlp", "feed_forward", "shared_mlp", "block_sparse_moe"


class _Wanted:
    rows: Tensor | None = None

    def whole_pass(self, forward: Callable, *, wanted: Tensor | None = None, **inputs: Any) -> Any:
        self.rows = wanted
        try:
            return forward(**inputs)
        finally:
            self.rows = None

    def part(self, forward: Callable, *given: Any, **named: Any) -> Any:
        """The other rows get zeros. A router's scores, which some parts give as well, are those of the wanted rows."""
        if self.rows is None or named or len(given) != 1 or given[0].dim() != 3:
            return forward(*given, **named)
        out = forward(given[0].index_select(1, self.rows))
        some, *rest = out if isinstance(out, tuple) else [out]
        every = some.new_zeros(*given[0].shape[:2], some.shape[2]).index_copy_(1, self.rows, some)
        return (every, *rest) if isinstance(out, tuple) else every

    def select(self, _head: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        return None if self.rows is None else inputs[0].index_select(1, self.rows)


def narrow(view: Any) -> bool:
    """True if the view's forward pass now takes `wanted` rows, and gives only those to its head."""
    decoder = view.get_decoder()
    layers = getattr(decoder, "layers", None)
    if not isinstance(layers, nn.ModuleList) or not layers or not (parts := _last_parts(layers[-1])):
        return False
    beside = [child for child in decoder.children() if child is not layers]
    hooked = is_hooked(*(module for module in view.modules() if not isinstance(module, nn.Embedding)))
    if hooked or any(map(_mixes_tokens, beside)):
        return False
    wanted, head = _Wanted(), view.get_output_embeddings()
    # Copies, since a module that referred to itself would keep its weights until the collector ran.
    for part in parts:
        part.forward = partial(wanted.part, copy.copy(part).forward)
    view.forward = partial(wanted.whole_pass, copy.copy(view).forward)
    head._forward_pre_hooks = type(head._forward_pre_hooks)()  # So far it was the user's model's too.
    head.register_forward_pre_hook(wanted.select)
    return True


def _mixes_tokens(module: nn.Module) -> bool:
    """On the fast path, that takes a layer's index to attend with, or a convolution."""
    return any(isinstance(each, nn.Conv1d) or "layer_idx" in vars(each) for each in module.modules())


def _last_parts(layer: nn.Module) -> list[nn.Module]:
    """The feed-forward parts of a stock layer, if it calls them after all that mixes tokens."""
    if "forward" in vars(layer) or not type(layer).__module__.startswith("transformers.models."):
        return []
    names, children = inspect.unwrap(type(layer).forward).__code__.co_names, dict(layer.named_children())
    parts = [name for name in _FEED_FORWARD if name in children and name in names]
    before = names[: min(map(names.index, parts), default=0)]
    mixers = [name for name, child in children.items() if _mixes_tokens(child)]
    return [children[name] for name in parts] if mixers and set(mixers) <= set(before) else []
