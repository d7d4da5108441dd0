"""Heads that read the hidden state before each action. They stay in float32."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...agents.model.adapters import read_tensors, seeded
from ..algorithms.config import AlgorithmConfig

FILE = "heads.safetensors"
_CHUNK = 2**24
"""Most Q values alive at once, for each head."""


class Heads(nn.Module):
    """None at all: what most algorithms have."""

    def forward(self, hidden: Tensor, actions: Tensor) -> dict[str, Tensor]:
        """[N,H], [N] -> {name: [N,...]}"""
        return {}

    def after_update(self, updates: int, config: AlgorithmConfig) -> None:
        """Called after each optimizer step, with their number so far."""

    def guide(self, beta: float) -> Callable[[Tensor, Tensor], Tensor] | None:
        """What steers sampling, if anything: a function from logits [n,V] and hidden states [n,H] to new logits."""
        return None

    def save(self, folder: Path) -> None:
        if state := self.state_dict():
            save_file(state, folder / FILE)

    def load(self, folder: Path) -> None:
        if self.state_dict():
            self.load_state_dict(read_tensors(folder / FILE))


class ValueHead(Heads):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.value = _head(width, 1)

    def forward(self, hidden: Tensor, actions: Tensor) -> dict[str, Tensor]:
        return {"values": self.value(hidden.float())[:, 0]}


class ILQLHeads(Heads):
    """V, and one or two Q heads as wide as the vocabulary, each with a target that follows it slowly."""

    def __init__(self, width: int, vocabulary: int, count: int) -> None:
        super().__init__()
        self.value = _head(width, 1)
        self.qs = nn.ModuleList(_head(width, vocabulary) for _ in range(count))
        self.targets = copy.deepcopy(self.qs).requires_grad_(False)
        self._rows = max(1, _CHUNK // vocabulary)

    def forward(self, hidden: Tensor, actions: Tensor) -> dict[str, Tensor]:
        hidden = hidden.float()
        if len(hidden) <= self._rows:
            q, q_logprobs = self._taken(hidden, actions)
        else:
            chunks = zip(hidden.split(self._rows), actions.split(self._rows), strict=True)
            parts: list[Any] = [checkpoint(self._taken, *chunk, use_reentrant=False) for chunk in chunks]
            q, q_logprobs = map(torch.cat, zip(*parts, strict=True))
        with torch.no_grad():
            target_q = torch.stack([_one_output(target, hidden, actions) for target in self.targets]).amin(0)
        return {"values": self.value(hidden)[:, 0], "q": q, "q_logprobs": q_logprobs, "target_q": target_q}

    def _taken(self, hidden: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return taken(torch.stack([head(hidden) for head in self.qs], -2), actions)

    def after_update(self, updates: int, config: AlgorithmConfig) -> None:
        if updates % config.steps_for_target_q_sync == 0:
            for target, source in zip(self.targets.parameters(), self.qs.parameters(), strict=True):
                target.lerp_(source.detach(), config.alpha)

    def guide(self, beta: float) -> Callable[[Tensor, Tensor], Tensor] | None:
        def steer(logits: Tensor, hidden: Tensor) -> Tensor:
            hidden = hidden.float()
            return guided(logits, torch.stack([head(hidden) for head in self.targets]), self.value(hidden), beta)

        return steer if beta else None


def taken(qs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's Q of the action, and its log-softmax there.  [...,heads,V], [...] -> [...,heads], [...,heads]"""
    q = qs.take_along_dim(actions[..., None, None], -1)[..., 0]
    return q, q - qs.logsumexp(-1)


def guided(logits: Tensor, target_qs: Tensor, values: Tensor, beta: float) -> Tensor:
    """ILQL's sampling scores.  [n,V], [heads,n,V], [n,1] -> [n,V]"""
    return logits.float().log_softmax(-1) + beta * (target_qs.amin(0) - values)


def heads_for(model: Any, config: AlgorithmConfig, seed: int) -> Heads:
    """New heads of the kind that the algorithm names, on the model's device."""
    if config.record.heads is None:
        return Heads()
    vocabulary, width = model.get_output_embeddings().weight.shape
    with seeded(seed), torch.device("meta" if model.device.type == "meta" else "cpu"):
        heads = ValueHead(width) if config.record.use_critic else ILQLHeads(width, vocabulary, 1 + config.two_qs)
    return heads.to(model.device)


def saved_heads(folder: Path) -> Heads:
    """The heads that steer a saved model's sampling: those of ILQL, or none."""
    file = folder.expanduser() / FILE
    state = read_tensors(file) if file.is_file() else {}
    if "qs.0.2.weight" not in state:
        return Heads()
    with torch.device("meta"):
        heads = ILQLHeads(state["qs.0.0.weight"].shape[1], len(state["qs.0.2.bias"]), 1 + ("qs.1.2.bias" in state))
    heads.load_state_dict(state, assign=True)
    return heads


def _head(width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, outputs))


def _one_output(head: Any, hidden: Tensor, index: Tensor) -> Tensor:
    """`head(hidden)` at one column for each row, without the others.  [N,H], [N] -> [N]"""
    first, activation, last = head
    return (activation(first(hidden)) * last.weight[index]).sum(1) + last.bias[index]
