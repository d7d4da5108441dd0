"""An episode: all that happened in one game, and all that is needed to train on it later."""

from dataclasses import dataclass, field
from typing import Any

from ..agents import TokenSequence
from ..envs import End, Message, Stop, ToolCall


@dataclass(slots=True)
class Turn:
    """One reply, and what the environment made of it."""

    action: str
    reward: float = 0.0
    stop: Stop = "eos"
    info: dict[str, Any] = field(default_factory=dict)
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    state: str = ""
    """Equal for turns that were played from the same state: a hash of `info["state"]`, else of the observation."""
    observation_cut: bool = False
    """Whether `max_obs_length` cut the observation that followed."""


@dataclass(slots=True)
class Episode:
    """One game. A failed one (`end` is timeout or error) has no reward."""

    id: str = ""
    step: int = 0
    group: int = 0
    env: str = ""
    seed: int | None = None
    task: Any = None
    policy_version: int = 0
    temperature: float = 1.0
    tokenizer: str | None = None
    """A hash of the vocabulary that `sequences` are written in."""
    reward: float | None = None
    end: End = "terminated"
    error: str | None = None
    info: dict[str, Any] = field(default_factory=dict)
    """What `reset` gave."""
    messages: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    sequences: list[TokenSequence] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.reward is None

    @property
    def success(self) -> bool | None:
        """The environment's last word on `success`, if it had one."""
        return next((bool(turn.info["success"]) for turn in reversed(self.turns) if "success" in turn.info), None)
