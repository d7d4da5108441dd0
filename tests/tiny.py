"""Tiny random models and tokenizers, built in memory."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

from turngym.agents import load_agent

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

_SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_GQA = _SMALL | {"num_key_value_heads": 2}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": _GQA,
    "smollm3": _GQA | {"no_rope_layers": [1, 0]},
    "qwen2": _GQA,
    "olmo": _GQA,
    "qwen3": _GQA | {"head_dim": 16},
    "gemma2": _GQA
    | {"head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "mistral": _GQA | {"sliding_window": 9},
    "mixtral": _GQA | {"num_local_experts": 4},
    "granite": _GQA | {"logits_scaling": 0.25, "attention_multiplier": 0.5, "embedding_multiplier": 3.0},
    "cohere": _GQA | {"logit_scale": 4.0},
    "phimoe": _GQA | {"num_local_experts": 4, "sliding_window": 20},
    "gpt_oss": _GQA | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "lfm2": _GQA | {"layer_types": ["conv", "full_attention"]},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "phi3": _GQA,
    "t5": {
        "d_model": 32,
        "d_ff": 64,
        "d_kv": 8,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
    },
}


def tokenizer(words=(), template=CHATML, specials=(), merges=()):
    """A token for each byte and each of `merges`; or with `words`, for each of those and the roles. Pad is EOS."""
    if words:
        vocabulary = dict.fromkeys([*SPECIALS, "<unk>", "system", "user", "assistant", *words])
        core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(vocabulary)}, "<unk>"))
        core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    else:
        vocabulary = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
        core = Tokenizer(models.BPE({token: id for id, token in enumerate(vocabulary)}, list(merges)))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([*SPECIALS, *specials])
    end = "<|im_end|>"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, pad_token=end, chat_template=template)


_tokenizer = tokenizer


def model(family="llama", tokenizer=None, seed=0, **config):
    """A float32 model of two layers."""
    tokenizer = tokenizer or _tokenizer()
    ids = {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = AutoConfig.for_model(family, **(ids | FAMILIES[family] | config))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        return kind.from_config(config, dtype=torch.float32)


def agent(family="llama", tokenizer=None, config=None, **options):
    """An agent that computes in float32. `options` go to `load_agent`, and `config` to the model."""
    tokenizer = tokenizer or _tokenizer()
    return load_agent(model(family, tokenizer, **(config or {})), tokenizer, **({"dtype": "float32"} | options))


def folder(path, family="llama", tokenizer=None, **config):
    """Save a model with its tokenizer, and give the folder's name."""
    tokenizer = tokenizer or _tokenizer()
    model(family, tokenizer, **config).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)
