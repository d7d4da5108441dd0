"""Weights that are added to a loaded model: LoRA, and what all such weights need."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import Conv1D

from ...envs import UsageError


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Weights made on the CPU within it depend on the seed alone. The global generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def read_tensors(file: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"cannot read {file}: {error}") from None


def with_lora(model: Any, r: int, alpha: int, targets: list[str], section: str) -> Any:
    """`model` in a peft wrapper, with adapters in its own layers. `section` is the table that holds these settings."""
    import peft

    names = [name for name, _ in model.named_modules()]
    if targets != ["all-linear"]:
        for target in targets:  # peft complains only if none of them matches.
            if not any(f".{name}".endswith(f".{target}") for name in names):
                raise UsageError(f"{section}.target_modules: the model has no layer named {target!r}")
    elif any("experts" in name and weight.dim() == 3 for name, weight in model.named_parameters()):
        # peft would adapt the fused experts too, in the way that `check_adapters` refuses.
        layers = (name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
        targets = [name for name in layers if "attn" in name or "attention" in name]
    settings = peft.LoraConfig(
        r=r,
        lora_alpha=alpha,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        check_adapters(model := peft.get_peft_model(model, settings))
    except ValueError as error:
        raise UsageError(f"{section}.target_modules: {error}") from None
    return model


def check_adapters(model: Any) -> None:
    """Only a view of a model's layers is run, so an adapter must lie in those, and leave their weights in place."""
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise UsageError("adapters that add to the prompt, or wait for tokens in it, are not supported: use LoRA")
        if getattr(adapter, "target_parameters", None):
            raise UsageError("adapters on fused experts are not supported: adapt other layers, or merge them first")
