"""A language model cut in two: a body that gives hidden states, and a head that runs only where logits are needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .cpu import cpu_kernels
from .hardware import core_share
from .heap import heap
from .linear import join_linears
from .view import freeze, masters, view


@dataclass(frozen=True)
class LogitRule:
    """What a model does after its output layer: `cap * tanh(scale * x / cap) + offset`."""

    scale: float = 1.0
    cap: float | None = None
    offset: Tensor | None = None

    def __call__(self, logits: Tensor, columns: Tensor | None = None) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap is not None:
            logits = torch.tanh(logits / self.cap) * self.cap
        if self.offset is not None:
            logits = logits + (self.offset if columns is None else self.offset[columns])
        return logits


@dataclass(frozen=True)
class Traits:
    """What the probe found out about a model."""

    rule: LogitRule
    why_plain: str | None = None
    """None if the fast path serves the model."""
    slot_size: int = 0
    """Numbers in the keys and values of one token, over all layers."""
    cached: bool = False
    """On the plain path: whether left-padded decoding through the model's own cache is right."""
    sharp_layers: frozenset[int] = frozenset()
    """Layers whose attention scores are so large that they must be kept in float32."""
    cpu_kernels: bool = False
    """Whether the CPU's kernels gave the stock model's results."""


class Network:
    """A view of a model whose forward pass stops at the output layer. `frozen` ones cannot be trained through."""

    kernels: Any = None
    """On a GPU, the `cuda.path.Kernels` that stand in for portable code."""

    def __init__(
        self, model: Any, dtype: torch.dtype, traits: Traits, attention: str | None = None, frozen: bool = False
    ) -> None:
        self.model, self.dtype, self.traits = view(model, dtype, attention), dtype, traits
        self.cpu_kernels = cpu_kernels() if attention and traits.cpu_kernels and model.device.type == "cpu" else None
        """On a CPU, the modules of `agents.cpu` that stand in for portable code."""
        if self.cpu_kernels or (frozen and model.device.type == "cpu"):
            join_linears(self.model, dtype, frozen)
        if frozen:
            freeze(self.model)
        self.narrows: bool = bool(self.cpu_kernels) and self.cpu_kernels.stack.fuse(self.model, frozen)
        """Whether `body` takes the rows that are `wanted`, and spends less on the others."""
        self.head: nn.Module = self.model.get_output_embeddings()
        self.vocabulary, self.width = next(p for p in masters(self._output_layer).values()).shape
        self.device: torch.device = masters(self._output_layer)["weight"].device
        for module in self.model.modules():
            if (
                isinstance(module, nn.Embedding)
                and module.weight is masters(self.head).get("weight")
                and module.weight.is_cpu
            ):
                module.sparse = True  # its few rows are added to the head's gradient, in place of a second whole table
        self.project = self.head.forward
        seen = self._seen = list[Tensor]()
        vocabulary = self.vocabulary

        def stop_here(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden.new_empty(len(hidden), 0, vocabulary)

        self.head.forward = stop_here

    @property
    def _output_layer(self) -> nn.Module:
        return next(module for module in self.head.modules() if isinstance(module, nn.Linear))

    def body(self, **inputs: Any) -> tuple[Tensor, Any]:
        """The view's forward pass, up to the output layer.  -> hidden states [B, T, H], what the view returns"""
        if self.device.type == "cpu":
            core_share()()
        output = self.model(**inputs)
        if self.device.type == "cpu":
            heap().bound(torch.is_grad_enabled())
        return self._seen.pop(), output

    def logits(self, hidden: Tensor, columns: Tensor | None = None) -> Tensor:
        """Logits in float32, of all tokens or of some.  [N, H], [C] -> [N, V] or [N, C]"""
        if columns is None:
            logits = self.project(hidden)
        elif type(self.head) is nn.Linear:
            weight, bias = (None if p is None else p[columns].to(hidden.dtype) for p in masters(self.head).values())
            assert weight is not None
            logits = nn.functional.linear(hidden, weight, bias)
        else:
            logits = self.project(hidden)[:, columns]
        return self.traits.rule(logits.float(), columns)


def legal_columns(legal: Sequence[tuple[int, ...]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens that any row may take, in order, and which of them each row may not.  -> [C], [N, C]"""
    distinct = {id(tokens): tokens for tokens in legal}
    row_of = {key: row for row, key in enumerate(distinct)}
    columns, where = np.unique(np.concatenate(list(distinct.values())), return_inverse=True)
    forbidden = np.ones((len(distinct), len(columns)), dtype=bool)
    forbidden[np.repeat(np.arange(len(distinct)), [len(tokens) for tokens in distinct.values()]), where] = False
    rows = torch.tensor([row_of[id(tokens)] for tokens in legal], device=device)
    return torch.from_numpy(columns).to(device), torch.from_numpy(forbidden).to(device)[rows]
