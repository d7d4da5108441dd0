"""An episode: all that happened in one game, and all that is needed to train on it later."""

import html
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any, Self

from ..agents import TokenSequence
from ..envs import Action, End, Message, Stop, ToolCall, printable
from ..envs.support.redaction import scrub
from ..envs.support.values import as_text
from . import showing

_END_OF_REASONING = re.compile(r"\A\s*(</think>|<channel\|>|\[/THINK])")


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
        return f"<{self._title()}>"

    def __str__(self) -> str:
        return showing.as_text(self._title(), self._rows())

    def _repr_html_(self) -> str:
        return showing.table(self._title(), self._rows())

    def _title(self) -> str:
        outcome = "failed" if self.reward is None else f"reward {self.reward:g}"
        turns = f"{len(self.turns)} turn{'s' * (len(self.turns) != 1)}"
        return printable(f"Episode {self.id} of {self.env}: {outcome}, {turns}, {self.end}")

    def _rows(self) -> Iterable[tuple[str, str, str]]:
        return showing.rows(lines_of(self), self.error)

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


def lines_of(episode: Episode) -> list[showing.Line]:
    """The episode's messages as they are shown, each with the turns that wrote it."""
    replies = [at for at, message in enumerate(episode.messages) if message.get("role") == "assistant"]
    written: dict[int, dict[int, Turn]] = defaultdict(dict)
    for number, turn in enumerate(episode.turns):
        # Episodes from elsewhere do not say where a reply stands. Theirs are taken to be the last ones.
        back = len(episode.turns) - number
        guess = replies[-back] if back <= len(replies) else -1
        written[guess if turn.message is None else turn.message][number] = turn
    restarts = {at + 1 for at, turns in written.items() if any(t.info.get("replace_history") for t in turns.values())}
    return [_line(message, written.get(at, {}), at in restarts) for at, message in enumerate(episode.messages)]


def _line(message: Message, numbered: dict[int, Turn], restarts: bool) -> showing.Line:
    turns, text = list(numbered.values()), str(message.get("content") or "")
    reasoning = turns[0].reasoning if len(turns) == 1 else ""
    if reasoning and reasoning in text[: len(reasoning) + 40] and text != turns[0].action:
        text = _END_OF_REASONING.sub("", text.partition(reasoning)[2]).lstrip()
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    notes = [f"bad tool call: {call.error}" for turn in turns for call in turn.tool_calls if call.error]
    notes += ["cut at the length limit"] * any(turn.stop == "length" for turn in turns)
    return showing.Line(
        role=str(message.get("role")),
        text=text,
        reasoning=reasoning or str(message.get("reasoning_content") or ""),
        calls=[f"{function.get('name')}({as_text(function.get('arguments', {}))})" for function in functions],
        turns=list(numbered),
        reward=sum(turn.reward for turn in turns) if turns else None,
        notes=notes,
        restarts=restarts,
    )


def folded(episodes: Sequence[Episode], most: int = 16) -> str:
    """HTML for the first few of many episodes, each to be opened with a click."""
    details = "<details><summary>{}</summary>{}</details>"
    shown = "".join(details.format(html.escape(e._title()), showing.table("", e._rows())) for e in episodes[:most])
    return shown + f"<p>and {len(episodes) - most:,} more</p>" * (len(episodes) > most)
