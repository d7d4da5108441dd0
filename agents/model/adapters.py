"""Weights that are added to a loaded model: LoRA, and what all such weights need."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import Conv1D

from ...envs import UsageError
from .towers import towers_of

_MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
"""The types of model in which peft refuses to adapt `out_proj`."""


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Weights made on the CPU within it depend on the seed alone. The global generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(torch.Generator().manual_seed(seed).get_state())  # `torch.manual_seed` seeds GPUs too.
        yield


def read_tensors(file: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read {file}: {error}") from None


def with_lora(model: Any, r: int, alpha: int, targets: list[str], section: str) -> Any:
    """`model` in a peft wrapper, with adapters in its own layers. `section` is the table that holds these settings."""
    import peft

    towers = "|".join(rf"{re.escape(name)}(\..*)?" for name in towers_of(model))
    parts = {name: part for name, part in model.named_modules() if name and not re.fullmatch(towers, name)}
    stacks = [
        f"{name}.{own}"
        for name, part in parts.items()
        for own, weight in part.named_parameters(recurse=False)
        if "experts" in name and weight.dim() == 3
    ]
    layers, weights = list[str](), list[str]()
    for target in targets:
        if target == "all-linear":
            layers += _all_linear(model, parts, bool(stacks))
        elif found := _named(stacks, target) or [each for each in stacks if _named([each.rpartition(".")[0]], target)]:
            weights += found
            layers += [name for name in _named(parts, target) if isinstance(parts[name], torch.nn.Linear)]
        elif _named(parts, target):
            layers.append(target)
        else:  # peft complains only if none of them matches.
            hint = "; its experts are stacked, and are named 'experts'" * bool(stacks)
            raise UsageError(f"{section}.target_modules: the model has no layer named {target!r}{hint}")
    usual = targets == ["all-linear"] and not stacks and model.config.model_type not in _MAMBAS
    settings = peft.LoraConfig(
        r=r,
        lora_alpha=alpha,
        target_modules="all-linear" if usual else layers,
        target_parameters=weights or None,
        exclude_modules=towers or None,
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        check_adapters(model := peft.get_peft_model(model, settings))
    except ValueError as error:
        raise UsageError(f"{section}.target_modules: {error}") from None
    return model


def _named(names: Iterable[str], target: str) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{target}")]


def _all_linear(model: Any, parts: dict[str, Any], mixture: bool) -> list[str]:
    """The linear layers that peft can adapt. In a mixture of experts, those of attention, if their names show which."""
    head, refused = model.get_output_embeddings(), ".out_proj" if model.config.model_type in _MAMBAS else ()
    linear = [name for name, part in parts.items() if isinstance(part, torch.nn.Linear | Conv1D) and part is not head]
    linear = [name for name in linear if not name.endswith(refused)]
    return [name for name in linear if mixture and ("attn" in name or "attention" in name)] or linear


def check_adapters(model: Any) -> None:
    """Only a view of a model's layers is run, so an adapter must lie in those."""
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise UsageError("adapters that add to the prompt, or wait for tokens in it, are not supported: use LoRA")
