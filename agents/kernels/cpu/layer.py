"""The Llama family's decoder layer as a dozen kernels, where the stock code takes some fifty operators."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...model.attention import AttentionRule, Mask
from ...model.view import is_hooked
from ..linear import together
from .rows import Norm, gate, rotate
from .vectors import LANES

_KINDS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer", "SmolLM3DecoderLayer"}


def fits(layer: Any) -> bool:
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
        and not is_hooked(*parts.values())
        and all(
            type(part).__module__ == type(layer).__module__
            for name, part in parts.items()
            if "_proj" not in name and name != "mlp.act_fn"
        )
    )


def norm(module: Any, x: Tensor) -> Tensor:
    return Norm.run(x, module.weight, module.variance_epsilon)


class Layer:
    def __init__(self, layer: Any) -> None:
        attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
        self.index, self.scale, self.size = attention.layer_idx, attention.scaling, attention.head_dim
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.window = getattr(attention, "sliding_window", getattr(config, "sliding_window", None))
        self.rotates = getattr(attention, "use_rope", True)
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        self.head_norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else ()
        self.qkv, self.out = (
            together(attention.q_proj, attention.k_proj, attention.v_proj),
            together(attention.o_proj),
        )
        self.up, self.down = together(mlp.gate_proj, mlp.up_proj), together(mlp.down_proj)

    def forward(
        self, hidden: Tensor, *, position_embeddings: Any, attend: Any, wanted: Tensor | None = None, **_: Any
    ) -> Tensor:
        """[1, T, H] -> [1, T, H]. A last layer may finish only `wanted` rows; the others just lend their keys."""
        x = hidden.squeeze(0)
        q, k, v = self.qkv(norm(self.norms[0], x)).view(len(x), -1, self.size).split_with_sizes(self.heads, 1)
        if self.head_norms:
            q, k = norm(self.head_norms[0], q), norm(self.head_norms[1], k)
        cos, sin = (each.contiguous() for each in position_embeddings)
        if not self.rotates:  # a turn by no angle, which leaves the queries in one piece all the same
            cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if wanted is not None:
            x, q, attend = x.index_select(0, wanted), q.index_select(0, wanted), attend.only(wanted)
        x = self.out(attend(self.index, q, k, v, AttentionRule(self.scale, Mask(self.window))).view(len(x), -1), x)
        return self.down(gate(self.up(norm(self.norms[1], x))), x).unsqueeze(0)

    def operands(self) -> tuple[Any, list[Tensor]] | None:
        """Of a frozen layer that is nothing but kernels: all that sets its work apart but weights, and the weights."""
        norms, families = self.norms + self.head_norms, (self.qkv, self.out, self.up, self.down)
        weights = [getattr(family, "operands", lambda: None)() for family in families]
        if None in weights:
            return None
        weights = [[each.weight for each in norms], *weights]
        kind = self.scale, self.window, self.rotates, [each.variance_epsilon for each in norms]
        return (kind, [[(each.shape, each.dtype) for each in some] for some in weights]), list(chain(*weights))
