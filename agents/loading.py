"""From a name, a folder or a live object to an agent."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedModel

from ..envs import UsageError
from .chat import Chat
from .engine import Engine
from .generating import GenerateStepper
from .hardware import pick_device, pick_dtype
from .model_agent import ModelAgent
from .token_agent import TokenAgent
from .view import unwrap


def load_agent(
    model: Any,
    tokenizer: Any = None,
    *,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    trainable: bool = True,
    chat_template: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    memory_fraction: float = 0.8,
    plain: bool = False,
    pool_tokens: int | None = None,
) -> Any:
    """An agent from a hub name, a folder, a live model, or any object with MemGen's `generate`.

    `dtype` is the precision of computation. Weights that are loaded to be `trainable` are kept in float32 beside that;
    a live model keeps its own, and its device unless one is named. `plain` passes over the fast path, and
    `pool_tokens` sets the size of its pool, which otherwise takes `memory_fraction` of the free memory.
    """
    if isinstance(model, str | os.PathLike):
        name, where = _locate(model), pick_device(device)
        model = _load_model(name, torch.float32 if trainable else pick_dtype(dtype, where)).to(where)
        tokenizer = name if tokenizer is None else tokenizer
    elif device != "auto":
        model.to(pick_device(device))
    if tokenizer is None and (tokenizer := getattr(model, "tokenizer", None)) is None:
        raise UsageError("a live model needs its tokenizer: load_agent(model, tokenizer)")
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _open(AutoTokenizer, _locate(tokenizer))

    stock = unwrap(model)
    if not isinstance(stock, PreTrainedModel):
        if not hasattr(model, "generate"):
            raise UsageError(f"a {type(model).__name__} is neither a transformers model nor has a `generate` method")
        chat = Chat(tokenizer, chat_template, chat_template_kwargs)
        return TokenAgent(chat, Engine(lambda: GenerateStepper(model, chat), lambda: lambda: None))
    ends = getattr(getattr(stock, "generation_config", None), "eos_token_id", None)
    ends = ends if isinstance(ends, list) else [] if ends is None else [ends]
    chat = Chat(tokenizer, chat_template, chat_template_kwargs, ends, stock.config.is_encoder_decoder)
    return ModelAgent(model, chat, pick_dtype(dtype, stock.device), memory_fraction, plain, pool_tokens)


def _locate(name: str | os.PathLike[str]) -> str:
    path = Path(name).expanduser()
    if not path.is_dir() and (isinstance(name, os.PathLike) or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UsageError(f"there is no model folder {name}")
    return str(path if path.is_dir() else name)


def _load_model(name: str, dtype: torch.dtype) -> Any:
    if (Path(name) / "adapter_config.json").is_file():
        from peft import PeftConfig, PeftModel

        base = _open(PeftConfig, name).base_model_name_or_path
        return PeftModel.from_pretrained(_load_model(_locate(base), dtype), name, is_trainable=True)
    kind = AutoModelForSeq2SeqLM if _open(AutoConfig, name).is_encoder_decoder else AutoModelForCausalLM
    return _open(kind, name, dtype=dtype)


def _open(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, **options)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot load the model {name!r}, as a folder or from the hub: {cause}") from error
