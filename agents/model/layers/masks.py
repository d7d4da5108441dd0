"""Windows and chunks. The fast path makes no masks: it reads them from the config, and checks the model against it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from ..attention import Mask, UnsupportedError
from ..view import view

MASKED_TYPES = {"sliding_attention", "chunked_attention"}
_CHECK = "turngym_masks"
_SHRUNK = {"sliding_window": 3, "attention_chunk_size": 4}


class MaskError(UnsupportedError):
    """The model's masks contradict its config, which its own cache follows."""


def configured_mask(config: Any, layer: int) -> Mask:
    window, chunk = (getattr(config, name, None) or None for name in _SHRUNK)
    if not (kinds := getattr(config, "layer_types", None)):
        return Mask(window, None if window else chunk)
    return {"sliding_attention": Mask(window), "chunked_attention": Mask(chunk=chunk)}.get(kinds[layer], Mask())


def shared_text_config(twin: Any) -> Any:
    """A view's config for its language model. A model with a tower makes masks itself, and is given that one too."""
    if (stock := vars(twin.config).get("text_config")) is not None:
        configs = (vars(module).get("config") for module in twin.modules())
        twin.config.text_config = next((each for each in configs if type(each) is type(stock)), copy.copy(stock))
    return twin.config.get_text_config()


def require_configured_masks(model: Any, tokens: Sequence[int]) -> None:
    """With windows and chunks shrunk to less than these few tokens, each layer must get the mask that we assume."""
    shrunk = {name: size for name, size in _SHRUNK.items() if getattr(model.config.get_text_config(), name, None)}
    if not shrunk:
        return
    twin = view(model, torch.float32, _CHECK)
    vars(shared_text_config(twin)).update(shrunk)
    twin.base_model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False)


def _check(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **_: Any) -> Any:
    at = torch.arange(q.shape[2], device=q.device)
    hidden = configured_mask(module.config, module.layer_idx).hides(at[:, None], at)
    if attention_mask is None or not torch.equal(attention_mask[0, 0] < 0, hidden):
        raise MaskError("its masks are not the windows that its config gives")
    return q.new_zeros(1, len(at), q.shape[1], v.shape[3]), None


AttentionInterface.register(_CHECK, _check)
AttentionMaskInterface.register(_CHECK, eager_mask)
