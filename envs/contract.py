"""What passes between an environment and whoever plays it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Message = dict[str, Any]
Observation = str | list[Message]
Stop = Literal["eos", "stop_sequence", "length", "choice"]
End = Literal["terminated", "truncated", "max_turns", "context_full", "max_response_length", "timeout", "error"]

FIRST_EVALUATION_SEED = 2**30
"""Training resets environments with seeds below this, and evaluation with the rest below 2**31."""


@dataclass(frozen=True)
class ToolCall:
    """One call in a reply. If it could not be parsed, `error` says why."""

    id: str
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


class Action(str):
    """A reply with its stop text, without reasoning or end-of-turn token."""

    reasoning: str
    stop: Stop
    tool_calls: tuple[ToolCall, ...]
    said: str | None = None
    """The text without the tool calls that are written in it."""
    usage: tuple[int, int] = (0, 0)
    """How many tokens the model read and wrote."""

    def __new__(
        cls, text: str = "", reasoning: str = "", stop: Stop = "eos", tool_calls: Sequence[ToolCall] = ()
    ) -> Self:
        action = super().__new__(cls, text)
        action.reasoning, action.stop, action.tool_calls = reasoning, stop, tuple(tool_calls)
        return action


@dataclass(slots=True)
class Step:
    """A checked result of `reset`, `step` or `finish`, which the environment can no longer change.

    That of `finish` is `terminated` if the environment gave a reward.
    """

    observation: Observation
    info: dict[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


def as_messages(observation: Observation) -> list[Message]:
    return [{"role": "user", "content": observation}] if isinstance(observation, str) else observation


def text_of(observation: Observation) -> str:
    return observation if isinstance(observation, str) else "\n".join(message["content"] for message in observation)
