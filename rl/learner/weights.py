"""Which weights train, the reference that they are compared with, and the memory that all this takes."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ...agents.model.adapters import read_tensors, seeded, with_lora
from ...agents.model.hardware import free_memory, pick_device, pick_dtype
from ...agents.model.opening import end_ids, model_kind, open_whole
from ...agents.model.towers import towers_of, under_own_names
from ...envs import UsageError
from ..config.saved import is_adapter
from ..config.settings import TrainConfig
from .copies import rebuilt
from .frozen_blocks import blocks_of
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

    @property
    def checkpoint_size(self) -> int:
        """Bytes: the weights that train with two moments each, and the frozen ones of a model that is saved whole."""
        whole = isinstance(self.model, transformers.PreTrainedModel) and not hasattr(self.model, "peft_config")
        saved = [*self.model.parameters(), *self.heads.parameters()] if whole else self.trainable.values()
        return sum(weight.numel() * (12 if weight.requires_grad else 4) for weight in saved)


def prepare(model: Any, config: TrainConfig, dtype: torch.dtype) -> Weights:
    """Freeze, copy and adapt `model` as the settings ask. New weights depend on the seed alone."""
    adapted, lora = hasattr(model, "peft_config"), config.lora
    if adapted:
        _train_adapters(model, config)
    elif lora:
        model.requires_grad_(False)
    else:
        _require_saveable(model)
        for tower in towers_of(model).values():
            tower.requires_grad_(False)
        if config.algorithm.num_layers_unfrozen >= 0:
            _freeze_trunk(model, config.algorithm.num_layers_unfrozen)
    reference = frozen_copy(model, dtype) if config.algorithm.use_reference else None
    heads = heads_for(model, config.algorithm, config.seed)
    if lora and not adapted:
        with seeded(config.seed):
            model = with_lora(model, lora.r, lora.alpha, lora.target_modules, "lora")
    weights = Weights(model, heads, reference)
    if not weights.trainable:
        raise UsageError("no weight of the model is left to train")
    # A whole model is saved, and then opened, in the precision of its first weight, even if that one is frozen.
    for parameter in weights.trainable.values() if lora or adapted else model.parameters():
        parameter.data = parameter.data.float()
    return weights


def _train_adapters(model: Any, config: TrainConfig) -> None:
    """Go on training the adapters that `model` came with."""
    if not hasattr(model, "get_base_model"):
        raise UsageError(
            "this model has adapters in its layers, perhaps from an earlier Trainer, but no peft wrapper to save them; "
            "give that trainer's agent.model, or load the model again"
        )
    if list(model.peft_config) != ["default"]:
        raise UsageError(f"only one adapter, named default, can train; this model has {', '.join(model.peft_config)}")
    if config.lora and (rank := getattr(model.active_peft_config, "r", None)) != config.lora.r:
        raise UsageError(f"the model's own adapters go on training, and their rank is {rank}; set lora.r to that")
    model.requires_grad_(False)
    model.set_requires_grad("default")


def _require_saveable(model: Any) -> None:
    """transformers refuses to save a model whose generation settings contradict each other."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.generation_config.save_pretrained(folder)
        except ValueError as error:
            raise UsageError(f"the model could not be saved after training: {error}") from None


def stop_at(model: Any, ends: Iterable[int]) -> None:
    """Make `generate` stop where the model is taught to. A base model's settings lack its template's end of turn."""
    known = end_ids(model.generation_config)
    if added := sorted(set(ends).difference(known)):
        model.generation_config.eos_token_id = [*known, *added]


def check_memory(config: TrainConfig, ranks: int = 1) -> None:
    """Refuse a run whose weights and optimizer cannot fit, before loading any."""
    if not isinstance(config.model, str | Path) or is_adapter(config.model) or config.wraps_model:
        return
    device = pick_device(config.device)
    dtype = pick_dtype(config.dtype, device)
    try:
        kind, shape = model_kind(str(Path(config.model).expanduser()))
        with torch.device("meta"):
            model = kind.from_config(shape, dtype=dtype if config.lora else torch.float32)
    except ValueError:
        return  # `load_agent` says what is wrong with the model.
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
    if needed > (free := free_memory(device)):
        line = f"training {trained / 1e6:,.1f}M weights takes at least {needed / _GIB:.1f} GiB"
        remedies = [
            (not config.lora, f"train adapters with --lora.r 16 (about {size * dtype.itemsize / _GIB * 1.05:.1f} GiB)"),
            (weights.reference is not None and not config.lora, "drop the reference with --algorithm.kl-coef 0"),
            (bool(config.lora) and dtype == torch.float32, "compute in --dtype bfloat16"),
            (ranks > 1 and not config.shard, "divide it among the ranks with --shard"),
            (True, "choose a smaller model"),
        ]
        advice = ", or ".join(remedy for applies, remedy in remedies if applies)
        raise UsageError(f"{config.model} does not fit: {line}, and {device} has {free / _GIB:.1f} GiB free; {advice}")


@torch.no_grad()
def load_weights(model: Any, folder: Path) -> None:
    """Copy the trained weights of a saved model into `model`. Only safetensors are read."""
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if hasattr(model, "peft_config"):
        import peft

        saved = under_own_names(read_tensors(folder / "adapter_model.safetensors"), trained)
        report: Any = peft.set_peft_model_state_dict(model, saved)
        # An adapter in a tower has never had a gradient, so it changes nothing and may be dropped.
        towers = tuple(f"base_model.model.{name}." for name in towers_of(model))
        unexpected = [name for name in report.unexpected_keys if not name.startswith(towers)]
        for name in sorted(trained.keys() & report.missing_keys) + unexpected:
            raise KeyError(name)
        return
    # Through `from_pretrained`, since transformers renames and regroups the weights of some families when it saves.
    # With our own config: another family's would be read as this family's defaults, which are billions of weights.
    options = {"config": model.config, "dtype": torch.float32, "use_safetensors": True}
    kind, saved_type = type(model), model_kind(str(folder))[1].model_type
    if saved_type != model.config.model_type and saved_type == model.config.get_text_config().model_type:
        kind, options["config"] = transformers.AutoModelForCausalLM, model.config.get_text_config()
    saved = under_own_names(dict(open_whole(kind, folder, **options).named_parameters()), trained)
    for name, parameter in trained.items():
        parameter.copy_(saved[name])


def _freeze_trunk(model: Any, unfrozen: int) -> None:
    """Freeze all that comes before the top blocks. An output layer that is tied to the embeddings stays frozen."""
    if not (blocks := blocks_of(model)):
        raise UsageError(f"cannot find the blocks of {type(model).__name__}; set algorithm.num_layers_unfrozen to -1")
    parameters = list(model.parameters())
    lower = {id(parameter) for block in blocks[: max(0, len(blocks) - unfrozen)] for parameter in block.parameters()}
    # With no more blocks than that, nothing is frozen, so that a small model's embeddings can learn.
    for parameter in parameters[: max((at + 1 for at, each in enumerate(parameters) if id(each) in lower), default=0)]:
        parameter.requires_grad_(False)


def frozen_copy(model: Any, dtype: torch.dtype) -> Any:
    """A second module tree over the same frozen weights, with copies of the others in the compute precision."""
    trained = {
        name: each.detach().to(dtype, copy=True) for name, each in model.named_parameters() if each.requires_grad
    }
    return rebuilt(model, trained).requires_grad_(False)
