"""A model with latent memory, as an agent."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...envs import UsageError, name_of
from ..kernels.linear import share_layouts
from ..model.policy import Policy
from ..model_agent import ModelAgent
from ..remote.api import is_api
from ..sampling.engine import Engine, Stepper
from ..settings import explained
from ..token_agent import TokenAgent
from ..types import Reply, Request
from .config import MemoryConfig, is_memory, read_record
from .insertions import Points
from .parts import Memory, frozen_twin
from .policies import TriggerPolicy, WeaverPolicy
from .stepper import MemorySampling, MemoryStepper


class MemoryAgent(ModelAgent):
    """`model` is the frozen reasoner, and `memory` holds the weights that train."""

    def __init__(self, hosts: dict[str, ModelAgent], config: MemoryConfig, seed: int) -> None:
        """`hosts` has, for the reasoner, the weaver and any trigger, an agent of the model that it is built on."""
        vars(self).update(vars(hosts["reasoner"]))  # what the probe and the kernels' checks found holds here too
        self.hosts, self.memory_config, self.points = hosts, config, Points(config, self.chat)
        bases = {part: host.model for part, host in hosts.items()}
        self.memory = Memory(self.model, bases["weaver"], bases.get("trigger", self.model), config, seed)
        self.model = frozen_twin(self.model)
        limit = min(filter(None, (host.max_context for host in hosts.values())), default=None)
        TokenAgent.__init__(self, self.chat, Engine(self._start, self._stamp), limit)

    @property
    def path(self) -> str:
        return f"{super().path}, with a weaver{' and a trigger' if self.memory.trigger else ''}"

    @property
    def policy(self) -> Policy:
        return WeaverPolicy(self.network, self.memory, self.hosts["weaver"], self.points, self.max_context)

    @property
    def trained_policy(self) -> Policy:
        trains_text = self.memory_config.train == "weaver"
        return self.policy if trains_text else TriggerPolicy(self.hosts["trigger"].network, self.memory)

    async def reply(self, request: Request) -> Reply:
        sampling, lengths, most = request.sampling, self.points.lengths, request.max_context
        text, trigger = self.memory_config.draws(sampling.sample_text, sampling.sample_inserts)
        temperatures: Any = {
            "temperature": sampling.temperature * text,
            "trigger_temperature": sampling.temperature * trigger,
        }
        if self.max_context:  # latents count against the model's positions, though against no budget of tokens
            taken = sum(map(self.points.taken, request.transcript.sequences[-1:]))
            to_come = lengths["prompt"] + min(self.points.most, request.max_tokens) * lengths["inference"]
            most = min(most, self.max_context - taken - to_come)
        sampling = MemorySampling(**asdict(sampling) | temperatures)
        return await super().reply(replace(request, sampling=sampling, max_context=most))

    def _start(self) -> Stepper:
        networks = {"reasoner": self.network(frozen=True)}
        for part in self.hosts.keys() - networks.keys():
            networks[part] = self.hosts[part].network(getattr(self.memory, part).lm, frozen=True)
        share_layouts(network.model for network in networks.values())
        slots, _ = self._capacity(sum(host.traits.slot_size for host in self.hosts.values()))
        return MemoryStepper(self.memory, self.points, networks, slots, self.guide)

    def _stamp(self) -> Callable[[], object]:
        weights = list(self.memory.own().values())
        return lambda: (self.version, sum(weight._version for weight in weights))


def with_memory(model: Any, tokenizer: Any, settings: Any, seed: int, load: Callable[..., Any]) -> MemoryAgent:
    """An agent with memory, from what `load_agent` takes or from an agent. `load` opens a model without memory."""
    try:
        config = MemoryConfig.model_validate(settings)
    except ValidationError as error:
        raise UsageError(f"[memory] {explained(error)}") from None
    if isinstance(model, MemoryAgent):
        if dict(config) != dict(model.memory_config):
            raise UsageError("this agent has a memory with other settings: save it, and give its folder as the model")
        return model
    weights = config.weights
    if is_memory(model):
        folder, model = model, read_record(model)["reasoner"]
        if not model:
            raise UsageError(
                f"the memory in {folder} names no reasoner: give the model, and the folder as memory.weights"
            )
        weights = folder
        tokenizer = tokenizer or (folder if (Path(folder).expanduser() / "tokenizer_config.json").exists() else None)
    reasoner = _host(model, tokenizer, load)
    hosts, opened = {"reasoner": reasoner}, {None: reasoner, model: reasoner}
    for part in ("weaver", "trigger") if config.trigger else ("weaver",):
        if (base := getattr(config, f"{part}_model")) not in opened:
            tokenizer = None if isinstance(base, str | Path) else reasoner.tokenizer
            opened[base] = _host(base, tokenizer, partial(load, dtype=reasoner.dtype, device=reasoner.device))
        hosts[part] = opened[base]
    if config.trigger and hosts["trigger"].fingerprint != reasoner.fingerprint:
        raise UsageError("the trigger reads the reasoner's tokens, so memory.trigger_model needs the same vocabulary")
    agent = MemoryAgent(hosts, config, seed)
    if weights:
        agent.memory.load(weights)
    return agent


def _host(model: Any, tokenizer: Any, load: Callable[..., Any]) -> ModelAgent:
    """An agent that can take latents, or a refusal."""
    agent = model if is_api(model) or hasattr(model, "reply") else load(model, tokenizer)
    if not (isinstance(agent, ModelAgent) and isinstance(agent.sampler, Engine)):
        raise UsageError(f"{name_of(model)} cannot take latents: memory needs a transformers model in this process")
    if not agent.fast:
        raise UsageError(f"memory needs the fast path, which {name_of(model)} is not on: {agent.traits.why_plain}")
    if agent.traits.state_size:
        raise UsageError(f"{name_of(model)} cannot take latents: it has recurrent or convolutional layers")
    if hasattr(agent.model, "peft_config"):
        raise UsageError(f"{name_of(model)} has an adapter: merge it, with peft's merge_and_unload, to add a memory")
    return agent
