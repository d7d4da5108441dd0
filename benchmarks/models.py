"""The model folders that every system loads: random weights, and a tokenizer with one character for each token."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from .workloads import MODELS, OFFLINE, WORKLOADS

CACHE = Path(__file__).parent.parent / "build" / "benchmarks"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPECIAL = ["<|pad|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
FIRST_CHARACTER = 0x10000  # from here up there are no spaces, control characters or surrogates

BARE_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
"""Adds no token, so that a system that plays in text does exactly the work of one that is handed tokens."""
CHAT_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def spell(tokens: Iterable[int]) -> str:
    """The text that tokenises to exactly these tokens."""
    return "".join(chr(FIRST_CHARACTER + token) for token in tokens)


def folder(name: str, chat: bool = False) -> str:
    """Write the folder if it is not there yet. Only a `chat` model has roles, and can end its turn."""
    path = CACHE / (name + "-chat" * chat)
    if not (path / "tokenizer.json").exists():
        config = AutoConfig.for_model(**MODELS[name], bos_token_id=None, eos_token_id=1 if chat else None)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(path)
        special = SPECIAL if chat else []
        words = [*special, *spell(range(len(special), config.vocab_size))]
        backend = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
        backend.decoder = decoders.Fuse()
        backend.add_special_tokens(special)
        # Without `chat`, the end token is added past the model's vocabulary, where it cannot be sampled by chance.
        names = {"pad_token": SPECIAL[0], "eos_token": SPECIAL[1]} if chat else {"eos_token": SPECIAL[1]}
        template = CHAT_TEMPLATE if chat else BARE_TEMPLATE
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names).save_pretrained(path)
    return str(path)


def tokenizer_in(path: str) -> PreTrainedTokenizerFast:
    """The one that was saved. For a Qwen's config, `AutoTokenizer` would build Qwen's own around its vocabulary."""
    return PreTrainedTokenizerFast.from_pretrained(path)


if __name__ == "__main__":  # ahead of the measurements, whose memory and start-up this is no part of
    folders = [folder(WORKLOADS[name].model, chat=name in OFFLINE.values()) for name in sys.argv[1:]]
    print("\n" + json.dumps({"folders": folders}))
