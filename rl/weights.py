"""Which weights train, the reference that they are compared with, and the memory that all this takes."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ..agents.hardware import free_memory, pick_device, pick_dtype
from ..envs import UsageError
from .config import TrainConfig
from .heads import Heads, heads_for

_GIB = 2**30


@dataclass
class Weights:
    model: Any
    """A transformers or peft model, in which exactly the weights that train have `requires_grad`."""
    heads: Heads
    reference: Any
    """The model as it is before training, or None. It shares every frozen weight with `model`."""

    @property
    def trainable(self) -> dict[str, nn.Parameter]:
        named = [*self.model.named_parameters(), *self.heads.named_parameters("heads")]
        return {name: parameter for name, parameter in named if parameter.requires_grad}


def prepare(model: Any, config: TrainConfig, dtype: torch.dtype) -> Weights:
    """Freeze, copy and adapt `model` as the settings ask. New weights depend on the seed alone."""
    adapted = hasattr(model, "peft_config")
    if config.lora or adapted:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(adapted and ("lora_" in name or "modules_to_save" in name))
    elif config.algorithm.num_layers_unfrozen >= 0:
        _freeze_trunk(model, config.algorithm.num_layers_unfrozen)
    reference = frozen_copy(model, dtype) if config.algorithm.use_reference else None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        with torch.device("meta" if model.device.type == "meta" else "cpu"):
            heads = heads_for(model, config.algorithm)
        if config.lora and not adapted:
            model = _with_adapters(model, config)
    weights = Weights(model, heads.to(model.device), reference)
    if not weights.trainable:
        raise UsageError("no weight is left to train; raise algorithm.num_layers_unfrozen")
    for parameter in weights.trainable.values():
        parameter.data = parameter.data.float()
    return weights


def is_adapter(model: Any) -> bool:
    """Whether `model` names a folder of LoRA adapters, which then go on training."""
    return isinstance(model, str | Path) and (Path(model).expanduser() / "adapter_config.json").exists()


def check_memory(config: TrainConfig, ranks: int = 1) -> str | None:
    """Refuse a run whose weights and optimizer cannot fit, before loading any. Returns a line about its needs."""
    if not isinstance(config.model, str | Path) or is_adapter(config.model) or config.memory:
        return None
    try:
        shape = transformers.AutoConfig.from_pretrained(config.model)
    except Exception:
        return None  # `load_agent` says what is wrong with the name.
    device = pick_device(config.device)
    dtype = pick_dtype(config.dtype, device)
    kind = transformers.AutoModelForSeq2SeqLM if shape.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(shape, dtype=dtype if config.lora else torch.float32)
    size = sum(parameter.numel() for parameter in model.parameters())
    weights = prepare(model, config, dtype)
    trained = sum(parameter.numel() for parameter in weights.trainable.values())
    everything = nn.ModuleList([weights.model, weights.heads, weights.reference])
    # Besides what is stored: a gradient and two moments for each weight that trains, and a cast of the masters.
    stored = sum(parameter.nbytes for parameter in everything.parameters())
    needed = stored + 12 * trained
    needed += 0 if config.lora or dtype == torch.float32 else size * dtype.itemsize
    if config.shard and ranks > 1:  # Each rank loads the whole before it keeps its part.
        needed = max(stored, needed // ranks)
    free = free_memory(device)
    line = f"training {trained / 1e6:,.1f}M weights takes at least {needed / _GIB:.1f} GiB"
    if needed > free:
        remedies = [
            (not config.lora, f"train adapters with --lora.r 16 (about {size * dtype.itemsize / _GIB * 1.05:.1f} GiB)"),
            (weights.reference is not None and not config.lora, "drop the reference with --algorithm.kl-coef 0"),
            (bool(config.lora) and dtype == torch.float32, "compute in --dtype bfloat16"),
            (ranks > 1 and not config.shard, "divide it among the ranks with --shard"),
            (True, "choose a smaller model"),
        ]
        advice = ", or ".join(remedy for applies, remedy in remedies if applies)
        raise UsageError(f"{config.model} does not fit: {line}, and {device} has {free / _GIB:.1f} GiB free; {advice}")
    return f"{line}, of {free / _GIB:.1f} GiB free"


def load_weights(model: Any, folder: Path) -> None:
    """Copy the trained weights of a saved model into `model`. Only safetensors are read."""
    if hasattr(model, "peft_config"):
        import peft
        from safetensors.torch import load_file

        peft.set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"))
        return
    # Through `from_pretrained`, since transformers renames and regroups the weights of some families when it saves.
    saved = dict(type(model).from_pretrained(folder, dtype=torch.float32, use_safetensors=True).named_parameters())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(saved[name])


def _freeze_trunk(model: Any, unfrozen: int) -> None:
    """Freeze all that comes before the top blocks. An output layer that is tied to the embeddings stays frozen."""
    stacks = (module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList))
    blocks = next(stacks, None)
    if blocks is None:
        raise UsageError(f"cannot find the blocks of {type(model).__name__}; set algorithm.num_layers_unfrozen to -1")
    parameters = list(model.parameters())
    lower = {id(parameter) for parameter in blocks[: max(0, len(blocks) - unfrozen)].parameters()}
    # With no more blocks than that, nothing is frozen, so that a small model's embeddings can learn.
    for parameter in parameters[: max((at + 1 for at, each in enumerate(parameters) if id(each) in lower), default=0)]:
        parameter.requires_grad_(False)


def frozen_copy(model: Any, dtype: torch.dtype) -> Any:
    """A second module tree over the same frozen weights, with copies of the others in the compute precision."""
    copies = {
        id(each): nn.Parameter(each.detach().to(dtype, copy=True), False) if each.requires_grad else each
        for each in model.parameters()
    }
    return copy.deepcopy(model, copies)


def _with_adapters(model: Any, config: TrainConfig) -> Any:
    import peft

    assert config.lora
    targets = config.lora.target_modules
    settings = peft.LoraConfig(
        r=config.lora.r,
        lora_alpha=config.lora.alpha,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in model.modules()),
    )
    try:
        return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise UsageError(f"lora.target_modules: {error}") from None
