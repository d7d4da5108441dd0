"""A language model cut in two: a body that gives hidden states, and a head that runs only where logits are needed."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn

from .attention import ATTENTION, Attend, HeadShape, Segment
from .experts import ExpertKernels, adopt_experts
from .hardware import core_share
from .heap import heap
from .layers.adoption import adopt_attention_layers
from .recurrent import Pieces, Recurrence, RecurrentKernels, adopt_recurrent_layers
from .view import master_weights, view

Embed = Callable[[Sequence[int]], Tensor]
"""The input embeddings of some ids, of tokens and of inserts.  T -> [T, H]"""

_WORTH_LEAVING = 64
"""The fewest rows that it pays to leave out of the last layer."""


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
    layers: Mapping[int, HeadShape] = field(default_factory=dict)
    state_size: int = 0
    """Numbers in the states that recurrent and convolutional layers keep for one sequence."""
    cached: bool = False
    """On the plain path: whether left-padded decoding through the model's own cache is right."""
    sharp_layers: frozenset[int] = frozenset()
    """Layers whose attention scores are so large that they must be kept in float32."""

    @property
    def fast(self) -> bool:
        return self.why_plain is None

    @property
    def slot_size(self) -> int:
        """Numbers in the keys and values of one token, over all layers."""
        return sum(each.slot_size for each in self.layers.values())


class Runner(Protocol):
    """Runs the sampler's flat batches through a network, and keeps their keys and values in a pool."""

    network: Network
    capacity: int
    """Slots in the pool, one for each token."""
    max_tokens: int
    """Of one pass."""
    asynchronous: bool = False
    """Whether a pass can be launched before the last one's tokens have reached the host."""
    drawn: Tensor | None = None
    """If so: those tokens, on the device. A negative token `-1 - i` then stands for `drawn[i]`."""

    def forward(
        self, tokens: list[int], segments: list[Segment], rows: list[int], recur: Recurrence | None = None
    ) -> Tensor:
        """Store the keys of the new `tokens`, and give the final hidden states at `rows` of them.  -> [N, H]"""
        ...


class Kernels(RecurrentKernels, ExpertKernels, Protocol):
    """How a network's arithmetic is done. One set is chosen when a model loads, and no caller asks which."""

    name: str
    """For the end of the line that says how a model is run."""
    full_speed_tokens: int
    """The size of micro-batch past which an update gains no speed."""

    def serving(self, device: torch.device, dtype: torch.dtype) -> Kernels:
        """These kernels, or portable ones if the model has moved since they were checked."""
        ...

    def adopt(self, network: Network, frozen: bool) -> None:
        """Replace what they can of a new network's view. A `frozen` one is fixed at the current weights."""
        ...

    def compile(self, network: Network) -> None:
        """Do what pays only in a long run."""
        ...

    def runner(self, network: Network, capacity: int) -> Runner: ...

    def store(self, keys: Tensor, values: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        """Write new keys and values [T, kv_heads, D] to their `slots` [T] in one layer's pool."""
        ...

    def attention(self, network: Network, segments: Sequence[Segment]) -> Attend:
        """Attention of the segments' new tokens to keys and values that are given for every slot."""
        ...

    def tree_attention(self, network: Network, segments: Sequence[Segment]) -> Attend:
        """The same for a tree that is packed depth-first, whose slots are its own rows."""
        ...

    def scores(self, network: Network, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        """Each target's log-prob and, if asked, the entropy.  [N, H], [N] -> [N, 1 or 2]"""
        ...

    def sample(self, network: Network, hidden: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The token in whose share each uniform number falls, and its log-prob.  [N, H], [N] -> [N], [N]"""
        ...


class Network:
    """A view of a model whose forward pass stops at the output layer. `frozen` ones cannot be trained through."""

    narrows = False
    """Whether `body` takes the rows that are `wanted`, and spends less on the others."""
    _inputs: Callable[[Tensor], Tensor] | None = None

    def __init__(self, model: Any, dtype: torch.dtype, traits: Traits, kernels: Kernels, frozen: bool = False) -> None:
        self.model, self.dtype, self.traits = view(model, dtype, ATTENTION if traits.fast else None), dtype, traits
        self.kernels = kernels.serving(model.device, dtype)
        if traits.fast:
            adopt_attention_layers(self.model)
            adopt_experts(self.model, self.kernels, dtype, frozen)
        self.kernels.adopt(self, frozen)
        if traits.state_size:
            adopt_recurrent_layers(self.model)
        self.head: nn.Module = self.model.get_output_embeddings()
        self.vocabulary, self.width = next(p for p in master_weights(self._output_layer).values()).shape
        self.device: torch.device = master_weights(self._output_layer)["weight"].device
        for module in self.model.modules():
            if (
                isinstance(module, nn.Embedding)
                and module.weight is master_weights(self.head).get("weight")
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

    def with_inputs(self, inputs: Callable[[Tensor], Tensor]) -> Self:
        """This network, with `inputs` ([T] -> [T, H]) in place of its table of embeddings."""
        twin = copy.copy(self)
        twin._inputs = inputs
        return twin

    def flat(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        attend: Attend,
        rows: Any = None,
        recur: Recurrence | None = None,
    ) -> Tensor:
        """The final hidden states of a flat batch, at all its rows or at some.  -> [T, H] or [N, H]"""
        positions = np.concatenate(
            [np.arange(len(segment.slots) - segment.new, len(segment.slots)) for segment in segments]
        )
        ids, positions = torch.from_numpy(np.stack([np.asarray(tokens), positions])).to(self.device)
        body = partial(self.body, input_ids=ids[None], position_ids=positions[None], use_cache=False, attend=attend)
        if self.traits.state_size:  # Without a sampler's states, the batch holds whole sequences.
            body = partial(body, recur=recur or Recurrence(self.kernels, Pieces.cut(segments)))
        if rows is not None and self.narrows and 0 < len(rows) <= len(tokens) - _WORTH_LEAVING:
            wanted, rows = np.unique(rows, return_inverse=True)
            body = partial(body, wanted=torch.from_numpy(wanted))
        hidden = body()[0][0]
        return hidden if rows is None else hidden[torch.as_tensor(rows, dtype=torch.int64)]

    def body(self, **inputs: Any) -> tuple[Tensor, Any]:
        """The view's forward pass, up to the output layer.  -> hidden states [B, T, H], what the view returns"""
        if self._inputs:
            inputs["inputs_embeds"] = self._inputs(inputs.pop("input_ids")[0])[None].to(self.dtype)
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
            weight, bias = (
                None if p is None else p[columns].to(hidden.dtype) for p in master_weights(self.head).values()
            )
            assert weight is not None
            logits = nn.functional.linear(hidden, weight, bias)
        else:
            logits = self.project(hidden)[:, columns]
        return self.traits.rule(logits.float(), columns)


def token_scores(logits: Tensor, rows: Tensor, columns: Tensor, temperature: float, entropy: bool) -> Tensor:
    """The log-prob at each row and column and, if asked, that row's entropy.  [R, C], [N], [N] -> [N, 1 or 2]"""
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(1)
    picked = logprobs[rows, columns]
    if not entropy:
        return picked[:, None]
    finite = logprobs.clamp_min(-1e4)  # so that a forbidden token adds 0, and not 0 * inf
    return torch.stack([picked, -(logprobs.exp() * finite).sum(1)[rows]], 1)


def legal_columns(legal: Sequence[tuple[int, ...]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens that any row may take, in order, and which of them each row may not.  -> [C], [N, C]"""
    distinct = {id(tokens): tokens for tokens in legal}
    row_of = {key: row for row, key in enumerate(distinct)}
    columns, where = np.unique(np.concatenate(list(distinct.values())), return_inverse=True)
    forbidden = np.ones((len(distinct), len(columns)), dtype=bool)
    forbidden[np.repeat(np.arange(len(distinct)), [len(tokens) for tokens in distinct.values()]), where] = False
    rows = torch.tensor([row_of[id(tokens)] for tokens in legal], device=device)
    return torch.from_numpy(columns).to(device), torch.from_numpy(forbidden).to(device)[rows]
