"""From a name, a folder or a live object to an agent."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import (
    GenerationConfig,
    PreTrainedModel,
)

from ..envs import UsageError
from .chat.chat import Chat
from .memory.config import memory_settings
from .memory.generate_adapter import GenerateStepper
from .model.adapters import check_adapters
from .model.hardware import pick_device, pick_dtype
from .model.opening import end_ids, load_model, load_tokenizer, locate, model_kind
from .model.view import unwrap
from .model_agent import ModelAgent
from .remote.api import ApiAgent, is_api
from .sampling.engine import Engine
from .token_agent import TokenAgent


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
    memory: Any = None,
    seed: int = 0,
    base_url: str | None = None,
    api_key_env: str | None = None,
    max_requests: int = 32,
    reasoning_effort: str | None = None,
    extra_body: dict[str, Any] | None = None,
) -> Any:
    """An agent from a hub name, a folder, a live model, any object with MemGen's `generate`, or "openai:NAME".

    `dtype` is the precision of computation. Weights that are loaded to be `trainable` are kept in float32 beside that;
    a live model keeps its own, and its device unless one is named. `plain` passes over the fast path, and
    `pool_tokens` sets the size of its pool, which otherwise takes `memory_fraction` of the free memory.
    `memory` holds the settings of a latent memory, whose new weights come from `seed`; a saved one's folder needs none.
    An API is asked at `base_url`, `max_requests` at a time, with the key in the environment variable `api_key_env`.
    Each request to it holds `reasoning_effort` and the fields of `extra_body`.
    """
    if is_api(model) and memory is None:
        return ApiAgent(model, base_url, api_key_env, max_requests, reasoning_effort, extra_body)
    if not 0 < memory_fraction <= 1:
        raise UsageError(f"memory_fraction must be above 0 and at most 1, not {memory_fraction}")
    if (memory := memory_settings(model, memory)) is not None:
        from .memory.agent import with_memory

        chat = {"chat_template": chat_template, "chat_template_kwargs": chat_template_kwargs}
        pool = {"memory_fraction": memory_fraction, "plain": plain, "pool_tokens": pool_tokens}
        load = partial(load_agent, dtype=dtype, device=device, trainable=False, **chat, **pool)
        return with_memory(model, tokenizer, memory, seed, load)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(locate(tokenizer))
    if isinstance(model, str | os.PathLike):
        name, where = locate(model), pick_device(device)
        computed = pick_dtype(dtype, where)
        model = load_model(name, torch.float32 if trainable else computed).to(where)
        tokenizer = load_tokenizer(name) if tokenizer is None else tokenizer
    check_adapters(model)
    stock = unwrap(model)
    if not isinstance(stock, PreTrainedModel) and not hasattr(model, "generate"):
        raise UsageError(f"a {type(model).__name__} is neither a transformers model nor has a `generate` method")
    if tokenizer is None and (tokenizer := getattr(model, "tokenizer", None)) is None:
        raise UsageError("a live model needs its tokenizer: load_agent(model, tokenizer)")
    if device != "auto" and isinstance(model, torch.nn.Module):
        model.to(pick_device(device))

    ends = end_ids(getattr(stock, "generation_config", None))
    if not isinstance(stock, PreTrainedModel):
        chat = Chat(tokenizer, chat_template, chat_template_kwargs, ends)
        return TokenAgent(chat, Engine(lambda: GenerateStepper(model, chat), lambda: lambda: None))
    chat = Chat(tokenizer, chat_template, chat_template_kwargs, ends, stock.config.is_encoder_decoder)
    known = getattr(stock.get_input_embeddings(), "num_embeddings", len(tokenizer))
    if tokenizer.vocab_size > known:
        raise UsageError(f"the tokenizer has {len(tokenizer)} tokens and the model {known}: they are not a pair")
    return ModelAgent(model, chat, pick_dtype(dtype, stock.device), memory_fraction, plain, pool_tokens)


def load_outline(model: Any, tokenizer: Any, template: str | None, variables: Any) -> tuple[str, Any, Chat]:
    """A named model's location, config and chat, without its weights."""
    shape = generation = model_kind(name := locate(model))[1]
    with suppress(OSError):
        generation = GenerationConfig.from_pretrained(name)
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(locate(tokenizer or name))
    return name, shape, Chat(tokenizer, template, variables, end_ids(generation))
