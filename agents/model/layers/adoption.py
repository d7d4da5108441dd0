"""Tells a view's layers what the fast path would otherwise keep from them."""

import copy
from functools import partial
from typing import Any

from .masks import configured_mask, shared_text_config
from .qwen4 import adopt_qwen4
from .temperature import tempered_layer


def adopt_attention_layers(view: Any) -> None:
    config = shared_text_config(view)
    for module in view.get_decoder().modules():
        if "config" in vars(module) and getattr(module, "layer_idx", None) is not None:
            module.flat_mask = configured_mask(config, module.layer_idx)
        if type(module).__name__ == "Llama4TextDecoderLayer":
            # A copy, since a layer that referred to itself would keep its weights until the collector ran.
            module.forward = partial(tempered_layer, copy.copy(module))
        adopt_qwen4(module)
