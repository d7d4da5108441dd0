"""The weights of a memory. Weaver and trigger are module trees of their own over base weights that are never copied."""

import copy
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ...envs import UsageError
from ..model.adapters import read_tensors, seeded, with_lora
from .config import FORMAT, RECORD, MemoryConfig

WEIGHTS = "memory.safetensors"


class Queries(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.vectors, self.norm = nn.Parameter(torch.randn(count, width)), nn.LayerNorm(width)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self) -> Tensor:
        return self.scale * self.norm(self.vectors)


class Weaver(nn.Module):
    """Reads the reasoner's input embeddings and then a set of queries. Its states at the queries become latents."""

    def __init__(self, base: Any, reasoner: Any, config: MemoryConfig) -> None:
        super().__init__()
        self.lm, width, outer = _adapted(base, config), embedding_width(base), embedding_width(reasoner)
        lengths = {"prompt": config.prompt_latents_len, "inference": config.inference_latents_len}
        self.queries = nn.ModuleDict({kind: Queries(count, width) for kind, count in lengths.items()})
        self.inward, self.outward = nn.Linear(outer, width), nn.Linear(_state_width(base), outer)
        if base is reasoner:  # so that it can read the text from the first step
            nn.init.eye_(self.inward.weight)
            nn.init.zeros_(self.inward.bias)


class Trigger(nn.Module):
    """Reads the tokens, without latents. Its head has a logit for skipping and one for inserting."""

    def __init__(self, base: Any, config: MemoryConfig) -> None:
        super().__init__()
        self.lm, self.head = _adapted(base, config), nn.Linear(_state_width(base), 2)
        # A new trigger tosses a fair coin when sampled, and when greedy changes nothing: it always inserts.
        nn.init.zeros_(self.head.weight)
        self.head.bias.data = torch.tensor([0.0, 1e-4])


class Memory(nn.Module):
    """Exactly the part that `config.train` names has `requires_grad`. New weights depend on the seed alone."""

    def __init__(self, reasoner: Any, weaver: Any, trigger: Any, config: MemoryConfig, seed: int) -> None:
        super().__init__()
        self.config = config
        with seeded(seed):
            self.weaver = Weaver(weaver, reasoner, config)
            self.trigger = Trigger(trigger, config) if config.trigger else None
        self.to(reasoner.device)
        for name, parameter in self.own().items():
            parameter.data = parameter.data.float()
            parameter.requires_grad_(name.startswith(config.train))
        self._names = {"reasoner": _name(reasoner)}
        for key, base in ("weaver_model", weaver), ("trigger_model", trigger):
            self._names |= {} if base is reasoner else {key: _name(base)}

    def own(self) -> dict[str, nn.Parameter]:
        """All weights but the base models'."""
        return {name: each for name, each in self.named_parameters() if ".lm." not in name or ".lora_" in name}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the memory's own weights, and the names of the models that they belong to."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: each.detach() for name, each in self.own().items()}, folder / WEIGHTS)
        settings = self.config.model_dump(exclude={"train", "weights", "weaver_model", "trigger_model"}) | self._names
        record = {"format": FORMAT, "reasoner": settings.pop("reasoner"), "settings": settings}
        (folder / RECORD).write_text(json.dumps(record, indent=1))
        shutil.copymode(folder / RECORD, folder / WEIGHTS)  # safetensors lets only the owner read

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Take a saved memory's weights. Only the weaver's are taken if either side has no trigger."""
        file = Path(folder).expanduser() / WEIGHTS
        saved, own = read_tensors(file), self.own()
        parts = ("weaver", "trigger") if self.trigger and "trigger.head.bias" in saved else ("weaver",)
        names = sorted(name for name in {*own, *saved} if name.startswith(parts))
        for name in names:
            there, here = (list(side[name].shape) if name in side else "absent" for side in (saved, own))
            if there != here:
                raise UsageError(f"{file} is for other models or [memory] settings: its {name} is {there}, not {here}")
        self.load_state_dict({name: saved[name] for name in names}, strict=False)


def frozen_twin(model: Any) -> Any:
    """Another module tree over the same storage, none of it trainable, so that a user's model stays as it is."""
    shared = {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()}
    return copy.deepcopy(model, shared | {id(each): each for each in model.buffers()})


def embedding_width(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[1]


def _state_width(model: Any) -> int:
    return model.get_output_embeddings().weight.shape[1]


def _name(model: Any) -> str:
    name = model.name_or_path
    return os.path.abspath(name) if os.path.isdir(name) else name


def _adapted(base: Any, config: MemoryConfig) -> Any:
    usual = ["q_proj", "v_proj"]
    has_usual = {*usual} <= {name.rpartition(".")[2] for name, _ in base.named_modules()}
    targets = config.target_modules or (usual if has_usual else ["all-linear"])
    return with_lora(frozen_twin(base), config.r, config.alpha, targets, "memory").get_base_model()
