"""AdamW over float32 masters, with clipping folded into its single pass over memory."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ...agents.model.towers import under_own_names
from ..config.sections import OptimizerConfig


class Optimizer:
    def __init__(self, parameters: dict[str, nn.Parameter], config: OptimizerConfig) -> None:
        self.parameters, self.config = parameters, config
        self.adamw: Any = torch.optim.AdamW(
            parameters.values(),
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def step(self, lr: float) -> float:
        """Apply the gradients and clear them. Returns their norm; if that is not finite, nothing else has changed."""
        total = self._norm()
        norm, limit = float(total), self.config.max_grad_norm
        if math.isfinite(norm):
            self.adamw.param_groups[0]["lr"] = lr
            # The fused kernel divides by `grad_scale`, which is meant for loss scaling and serves as well to clip.
            self.adamw.grad_scale = total / limit if 0 < limit < norm else None
            self.adamw.step()
        self.clear()
        return norm

    def clear(self) -> None:
        self.adamw.zero_grad()

    @property
    def _own(self) -> dict[str, nn.Parameter]:
        """The parameters that this process counts and saves."""
        return self.parameters

    def _norm(self) -> torch.Tensor:
        gradients = [parameter.grad for parameter in self._own.values() if parameter.grad is not None]
        return torch.nn.utils.get_total_norm(gradients, foreach=True)

    def own_rows(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        return whole

    def save(self, file: Path) -> None:
        state = self.adamw.state
        named = ((name, state[parameter]) for name, parameter in self._own.items() if parameter in state)
        save_file({f"{name}/{key}": value for name, moments in named for key, value in moments.items()}, file)

    def load(self, file: Path) -> None:
        """If the run was sharded, further files beside this one hold the later rows of each moment."""
        self.adamw.state.clear()
        files = [file, *sorted(file.parent.glob(f"{file.stem}-*{file.suffix}"))]
        pieces = [under_own_names(load_file(each), self.parameters) for each in files]
        for path, value in pieces[0].items():
            name, _, key = path.rpartition("/")
            parameter = self.parameters[name]
            if value.dim():
                value = self.own_rows(name, torch.cat([piece[path] for piece in pieces if path in piece]))
                if value.shape != parameter.shape:
                    raise RuntimeError(f"{path} has the shape {list(value.shape)}, not {list(parameter.shape)}")
            self.adamw.state[parameter][key] = value.to(parameter.device, copy=True)


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. It is `lr` at the end of the warm-up, and `min_lr` one past the last step."""
    peak = config.lr or 0.0
    if step <= config.warmup_steps:
        return peak * step / config.warmup_steps
    done = (step - config.warmup_steps - 1) / (steps - config.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    return peak * left + config.min_lr * (1 - left)
