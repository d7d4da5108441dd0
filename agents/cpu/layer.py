"""The Llama family's decoder layer as a dozen kernels, where the stock code takes some fifty operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..attention import Attend
from ..view import is_hooked
from .rows import Gate, Norm, rotate
from .vectors import LANES

_KINDS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer", "SmolLM3DecoderLayer"}


def fuse_layers(view: nn.Module) -> None:
    for layer in view.modules():
        if _fits(layer):
            layer.forward = _Layer(layer).forward


def _fits(layer: Any) -> bool:
    """Whether it is a stock layer, apart from adapters on its projections."""
    if type(layer).__name__ not in _KINDS or not type(layer).__module__.startswith("transformers.models."):
        return False
    config, parts = layer.self_attn.config, dict(layer.named_modules())
    del parts[""]
    return (
        config.hidden_act == "silu"
        and not (
            config.hidden_size % LANES or config.intermediate_size % LANES or layer.self_attn.head_dim % (2 * LANES)
        )
        and not is_hooked(layer)
        and all(
            type(part).__module__ == type(layer).__module__
            for name, part in parts.items()
            if "_proj" not in name and name != "mlp.act_fn"
        )
    )


def _together(*members: Any) -> Callable[[Tensor], Tensor]:
    families = {vars(member).get("family") for member in members}
    if len(families) == 1 and (family := families.pop()) and len(family.sizes) == len(members):
        return family
    return members[0] if len(members) == 1 else partial(_side_by_side, members)


def _side_by_side(members: tuple[nn.Module, ...], x: Tensor) -> Tensor:
    return torch.cat([member(x) for member in members], 1)


def _norm(module: Any, x: Tensor) -> Tensor:
    return Norm.run(x, module.weight, module.variance_epsilon)


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self.index, self.scale, self.size = attention.layer_idx, attention.scaling, attention.head_dim
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self.rotates = getattr(attention, "use_rope", True)
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        self.head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
        self.qkv, self.out = (
            _together(attention.q_proj, attention.k_proj, attention.v_proj),
            _together(attention.o_proj),
        )
        self.up, self.down = _together(mlp.gate_proj, mlp.up_proj), _together(mlp.down_proj)

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], attend: Attend, **_: Any
    ) -> Tensor:
        """[1, T, H] -> [1, T, H]"""
        x = hidden.squeeze(0)
        length, (cos, sin) = x.shape[0], position_embeddings
        q, k, v = self.qkv(_norm(self.norms[0], x)).view(length, -1, self.size).split_with_sizes(self.heads, 1)
        if self.head_norms:
            q, k = _norm(self.head_norms[0], q), _norm(self.head_norms[1], k)
        if self.rotates:
            cos, sin = cos.contiguous(), sin.contiguous()
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        x = self.out(attend(self.index, q, k, v, self.scale, self.window, None).view(length, -1)).add_(x)
        return self.down(Gate.run(self.up(_norm(self.norms[1], x)))).add_(x).unsqueeze(0)
