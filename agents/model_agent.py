"""A transformers model in this process, as an agent: one set of weights to sample from and to train."""

from collections.abc import Callable
from typing import Any

import torch

from .chat.chat import Chat
from .kernels.choice import choose_kernels
from .model.hardware import free_memory
from .model.network import Network
from .model.policy import Policy
from .sampling.ahead import scheduler_for
from .sampling.drawing import Guide
from .sampling.engine import Engine, Stepper
from .sampling.plain import PlainStepper
from .token_agent import TokenAgent

_FEWEST_SLOTS, _MOST_SLOTS = 1 << 12, 1 << 22


class ModelAgent(TokenAgent):
    def __init__(
        self,
        model: Any,
        chat: Chat,
        dtype: torch.dtype,
        memory_fraction: float = 0.8,
        plain: bool = False,
        pool_tokens: int | None = None,
    ) -> None:
        self.model = model
        """The stock model. It holds the master weights, which an optimizer may step between rollouts."""
        self.dtype, self.memory_fraction, self.pool_tokens = dtype, memory_fraction, pool_tokens
        self.guide: Guide | None = None
        self.traits, self.kernels = choose_kernels(model, dtype, plain)
        self.compiles = True
        """Whether the kernels may compile its layers, which they do once a run is past its first update."""
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        super().__init__(chat, Engine(self._start, self._stamp), limit)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def fast(self) -> bool:
        return self.traits.fast

    @property
    def path(self) -> str:
        """A line that says how the model is run."""
        how = "fast path" if self.fast else f"plain path, because {self.traits.why_plain}"
        return f"{str(self.dtype).removeprefix('torch.')} on {self.device}, {how}{self.kernels.name}"

    @property
    def policy(self) -> Policy:
        """The one that writes the text."""
        return Policy(self.network)

    @property
    def trained_policy(self) -> Policy:
        return self.policy

    def network(self, model: Any = None, frozen: bool = False) -> Network:
        """The agent's model, or another of its architecture, set up for the chosen path."""
        network = Network(self.model if model is None else model, self.dtype, self.traits, self.kernels, frozen)
        if self.compiles and self.version:
            network.kernels.compile(network)
        return network

    def _start(self) -> Stepper:
        network = self.network(frozen=True)
        if not self.fast:
            return PlainStepper(network, self.traits.cached, self.guide)
        slots, states = self._capacity(self.traits.slot_size, self.traits.state_size)
        return scheduler_for(network.kernels.runner(network, slots), self.guide, states)

    def _capacity(self, slot_size: int, state_size: int = 0) -> tuple[int, int]:
        """How many slots, and how many float32 states, of these sizes fit. If there are both, each gets half."""
        slot, state = max(1, slot_size) * self.dtype.itemsize, state_size * 4
        room = int(free_memory(self.device) * self.memory_fraction) // (2 if state else 1)
        slots = self.pool_tokens or min(max(room // slot, _FEWEST_SLOTS), _MOST_SLOTS)
        return slots, state and max(1, (slots * slot if self.pool_tokens else room) // state)

    def _stamp(self) -> Callable[[], object]:
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        return lambda: (self.version, sum(weight._version for weight in weights))
