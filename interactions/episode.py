"""An episode: all that happened in one game, and all that is needed to train on it later."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any, Self

from ..agents import TokenSequence
from ..envs import Action, End, Message, Stop, ToolCall
from ..envs.support.redaction import scrub
from . import showing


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
    message: int | None = None
    """Where the reply stands in the episode's `messages`."""
    usage: tuple[int, int] = (0, 0)
    """How many tokens the agent read and wrote, if it says."""

    @property
    def unplayed(self) -> bool:
        """Whether the environment could not play the reply, and left it to turngym to put a price on that."""
        return self.info.get("unplayed") is True

    @classmethod
    def of(cls, action: Action, state: str = "") -> Self:
        return cls(str(action), 0.0, action.stop, {}, action.reasoning, action.tool_calls, state, usage=action.usage)


@dataclass(slots=True)
class Episode:
    """One game. A failed one has no reward: its `end` is timeout or error, or its first prompt did not fit."""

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
    crashed: bool = False
    """Whether it failed after a reply, and not by an outage."""
    priced: bool = False
    """Whether a budget ended it, and the environment's `finish` gave the reward for that."""
    info: dict[str, Any] = field(default_factory=dict)
    """What `reset` gave."""
    messages: list[Message] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    sequences: list[TokenSequence] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{showing.title(self)}>"

    def __str__(self) -> str:
        return showing.as_text(self)

    def _repr_html_(self) -> str:
        return showing.as_html(self)

    @property
    def failed(self) -> bool:
        return self.reward is None

    @property
    def success(self) -> bool | None:
        """The environment's last word on `success`, if it had one."""
        return next((bool(turn.info["success"]) for turn in reversed(self.turns) if "success" in turn.info), None)

    def add_reward(self, reward: float) -> None:
        """Pay a finished episode more, on its last turn."""
        self.reward = (self.reward or 0.0) + reward
        if self.turns:
            self.turns[-1].reward += reward

    def fail(self, error: str, end: End = "error", outage: bool = False) -> None:
        self.reward, self.end, self.error = None, end, scrub(error)
        self.crashed = bool(self.turns) and not outage


def group_of(episode: Episode) -> Hashable:
    """Equal for the episodes of one group, even in a batch that holds several steps or runs."""
    return episode.step, episode.group, episode.seed


def in_order(episodes: Iterable[Episode]) -> list[Episode]:
    """By group and place in the group, whichever ended first."""
    return sorted(episodes, key=lambda episode: (episode.group, len(episode.id), episode.id))


def token_rewards(episode: Episode) -> list[list[float]]:
    """For each sequence and token, its reward: a turn's lies on its last sampled token.

    A turn without one gives its reward to the sampled token before it, or failing that to the first after it.
    """
    rewards = [[0.0] * len(sequence.tokens) for sequence in episode.sequences]
    sampled = [
        (sequence.turns[at], row, at)
        for row, sequence in enumerate(episode.sequences)
        for at in compress(count(), sequence.mask)
    ]
    if sampled:
        last, (_, row, at) = {turn: (row, at) for turn, row, at in sampled}, sampled[0]
        for number, turn in enumerate(episode.turns):
            row, at = last.get(number, (row, at))
            rewards[row][at] += turn.reward
    return rewards
