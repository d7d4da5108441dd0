"""The parts of Qwen4 that look back along a sequence: its indexer, its n-gram embeddings and their convolution."""

import copy
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..attention import Index
from ..recurrent import Recurrence, calling

_CLASS = re.compile(r"Qwen4(?:Moe|Exp)?Text(\w+)")


def part_of_qwen4(module: nn.Module) -> str | None:
    """The name of a stock class of its language model, such as `Attention`."""
    found = module.__module__.startswith("transformers.") and _CLASS.fullmatch(type(module).__name__)
    return found[1] if found else None


def adopt_qwen4(module: Any) -> None:
    # Copies, since a layer that referred to itself would keep its weights until the collector ran.
    match part_of_qwen4(module):
        case "Attention":
            forward = calling(type(module).forward, {"build_attention_mask_from_topk": lambda *_, **__: None})
            module.forward = partial(forward, copy.copy(module))
        case "QSAIndexer":
            rotate = inspect.unwrap(type(module).forward).__globals__["apply_rotary_pos_emb"]
            module.forward = partial(_index, copy.copy(module), rotate)
        case "NGramEmbedding":
            module.forward = partial(_embed_ngrams, copy.copy(module))
        case "PLELayer":
            module._short_conv = partial(_convolve, module.conv1d, module.layer_idx)


@torch.no_grad()  # A choice of keys has no gradient.
def _index(
    indexer: Any,
    rotate: Callable[..., Tensor],
    *,
    hidden_states: Tensor,
    position_embeddings: Any,
    recur: Recurrence,
    **_: Any,
) -> Index:
    """A group's key is the mean of its tokens' keys, turned to the position of the first."""
    size, (cos, sin) = indexer.compress_ratio, (each[0] for each in position_embeddings)
    heads = indexer.index_qk_proj(hidden_states)[0].unflatten(1, (-1, indexer.index_head_dim))
    q = rotate(indexer.q_layernorm(heads[:, :-1]), cos=cos, sin=sin)
    rows, windows = recur.ancestors(indexer.layer_idx, "index", torch.cat([heads[:, -1], cos, sin], 1), size)
    keys, cos, sin = rows.split([heads.shape[2], cos.shape[1], sin.shape[1]], 1)
    k = indexer.k_layernorm(keys[windows].float().mean(1, keepdim=True).to(heads.dtype))
    return Index(q, rotate(k, cos=cos[windows[:, 0]], sin=sin[windows[:, 0]])[:, 0], size, indexer.token_budget // size)


def _embed_ngrams(table: Any, input_ids: Tensor, _cache: None, *, recur: Recurrence, **_: Any) -> Tensor:
    """Each token's n-gram goes through the stock layer as a sequence of its own.  [1, T] -> [1, T, E]"""
    end = table.eos_token_id  # which is what lies before a sequence, where `ancestors` gives zeros
    rows, windows = recur.ancestors(table.layer_idx, "ngram", input_ids.T - end, table.ngram_size)
    return table.forward(rows[windows, 0] + end, None)[None, :, -1]


def _convolve(conv: Any, layer: int, x: Tensor, _cache: None, *, recur: Recurrence, **_: Any) -> Tensor:
    """[1, T, C] -> [1, T, C]"""
    weight, (dilation,) = conv.weight[:, 0], conv.dilation
    rows, windows = recur.ancestors(layer, "dilated", x[0], (weight.shape[1] - 1) * dilation + 1)
    return recur.kernels.convolve(rows, windows[:, ::dilation], weight, conv.bias, True)[None]
