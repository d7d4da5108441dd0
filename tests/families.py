"""Tiny models of today's families, in the classes that their checkpoints are published in."""

import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT |= {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
_HYBRID = _TEXT | {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _HYBRID | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_WINDOWS = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_LATENT = _TEXT | {"num_key_value_heads": 4, "kv_lora_rank": 16, "v_head_dim": 16, "qk_nope_head_dim": 16}
_LATENT |= {"qk_rope_head_dim": 16}
_INDEXED = {"layer_types": ["linear_attention", "indexed_attention"], "indexer_n_heads": 32, "indexer_head_dim": 16}
_INDEXED |= {"indexer_kv_heads": 1, "indexer_budget": 16, "indexer_compress_ratio": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_CONV = _TEXT | {"layer_types": ["conv", "full_attention"]}

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 16, "patch_size": 4}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"num_position_embeddings": 16}

FAMILIES = {
    "Llama": ("llama", _TEXT, None),
    "Qwen3": ("qwen3", _TEXT, None),
    "Qwen3 MoE": ("qwen3_moe", _TEXT | _EXPERTS, None),
    "Qwen3-VL": ("qwen3_vl", _TEXT | _MROPE, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "Qwen3-Next": ("qwen3_next", _DELTA | _SHARED, None),
    "Qwen3.5": ("qwen3_5", _DELTA, _QWEN_VISION),
    "Qwen3.5 MoE": ("qwen3_5_moe", _DELTA | _SHARED, _QWEN_VISION),
    "Qwen4": ("qwen4", _DELTA | _INDEXED, _QWEN_VISION),
    "Gemma 3": ("gemma3", _WINDOWS, _VISION),
    "Gemma 4": ("gemma4", _WINDOWS | {"global_head_dim": 16, "hidden_size_per_layer_input": 8}, _VISION),
    "Mistral 3": ("mistral3", _TEXT | {"model_type": "mistral"}, _VISION | {"model_type": "pixtral"}),
    "SmolVLM": ("idefics3", _TEXT | {"model_type": "llama"}, _VISION),
    "gpt-oss": ("gpt_oss", _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}, None),
    "LFM2": ("lfm2", _CONV, None),
    "LFM3": ("lfm3", _CONV, None),
    "Granite 4": (
        "granitemoehybrid",
        _HYBRID | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
        | {"num_local_experts": 4, "shared_intermediate_size": 32},
        None,
    ),
    "Nemotron-H": (
        "nemotron_h",
        _TEXT | {"layers_block_type": ["linear_attention", "mlp", "full_attention"], "num_hidden_layers": 3}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16},
        None,
    ),
    "OLMo hybrid": ("olmo_hybrid", _DELTA, None),
    "Kimi Linear": (
        "kimi_linear",
        _HYBRID | _LATENT | _EXPERTS | {"linear_head_dim": 16, "linear_num_heads": 2, "num_local_experts": 4},
        None,
    ),
}  # fmt: skip
"""By name: the model type, its language model's config, and any vision tower's."""


def model(name, tokenizer):
    """In float32. Recurrent states decay slowly and convolutions are strong, so that a wrong state or window shows."""
    kind, text, vision = FAMILIES[name]
    ids = {"bos_token_id": None, "pad_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    text = text | ids | {"vocab_size": len(tokenizer)}
    whole = {"text_config": text, "vision_config": vision, "pad_token_id": 0} if vision else text
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        auto = AutoModelForImageTextToText if vision else AutoModelForCausalLM
        made = auto.from_config(AutoConfig.for_model(kind, **whole), dtype=torch.float32)
        for path, weight in made.named_parameters():
            if path.endswith("A_log"):
                weight.uniform_(-4, -2)
            elif "conv" in path and weight.dim() == 3:
                weight.normal_(0, 0.5)
        made.get_input_embeddings().weight[0].normal_(0, 0.2)  # As zeros, it would tie all of an indexer's scores.
    return made


def folder(path, name, tokenizer=None):
    tokenizer = tokenizer or tiny.tokenizer()
    model(name, tokenizer).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)
