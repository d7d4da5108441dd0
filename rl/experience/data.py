"""Offline data as a stream of episodes to learn from.

Every row's shape is checked when the file is opened, before a model loads. Rows are tokenised when they are used, and
before the first of them one row of each kind, so that a template that cannot render one stops the run at its start.
"""

import functools
import json
import os
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from ...agents import TokenAgent, TokenSequence
from ...agents.chat.omissions import exchanges
from ...envs import UsageError, load_tasks
from ...envs.tasks.files.rows import Rows
from ...interactions import Episode, Turn
from ...interactions.endings import settled, teaches
from ...interactions.files import is_unfinished
from .data_rows import COLUMNS, SHAPES, Example, examples_of

_LARGEST_ROW = 256_000_000
"""Characters. An episode holds all its tokens, and so far more than a task."""


class _Row(NamedTuple):
    name: str
    """Of its file."""
    rows: Sequence[Any]
    at: int
    reward: float | None
    """None for a failed episode."""
    is_held_out: bool
    env: str | None = None
    """With `success`, what an episode records."""
    success: bool | None = None
    outcome: Episode | None = None
    """Where rewards are learned from: the episode without its text and tokens."""


class Dataset:
    """An endless stream of rows, in a new order on each pass. `schema` is that of an algorithm.

    `holds_out` tells the tasks and questions that must not be taught. With `as_recorded`, episodes are not chosen by
    success and keep their rewards: a run that began so must go on with the same stream.
    """

    def __init__(
        self,
        source: Any,
        schema: str,
        seed: int,
        holds_out: Callable[[Any], bool] | None = None,
        as_recorded: bool = False,
    ) -> None:
        self.schema, self.seed, self._holds_out, self._as_recorded = schema, seed, holds_out, as_recorded
        self._all: list[_Row] = []
        self._rows: list[_Row] = []
        """Those that are learned from."""
        self._untried: list[_Row] = []
        self._left_out, self._scale = "", (0.0, 1.0)
        if source is not None:
            self.extend(source)

    def __len__(self) -> int:
        return len(self._rows)

    def extend(self, source: Any) -> None:
        """Add the rows of a file, a folder of episode files, or a sequence. If one is refused, none is added."""
        every, kinds = self._all[:], dict[Hashable, tuple[int, int]]()
        for name, rows in parts_of(source):
            for at, given in enumerate(rows):
                try:
                    examples = examples_of(given, self.schema)
                except (KeyError, TypeError, ValueError) as error:
                    cause = f"it has no {error}, only {[*given]}" if isinstance(error, KeyError) else error
                    raise UsageError(f"{name}, row {at + 1}: {cause}. A row is {SHAPES[self.schema]}") from None
                every.append(row := self._row(name, rows, at, examples[0]))
                for dialogue in (each for example in examples for each in example.dialogues):
                    for exchange in exchanges(dialogue.messages):
                        kind = exchange, bool(dialogue.tools), row.reward is None, row.success, row.is_held_out
                        kinds.setdefault(kind, (id(rows), at))
        kept, left_out = self._worth_learning(every)
        if not kept:
            way_on = ". To learn from episodes however they went, give their `messages` as rows"
            cause = f"turngym {left_out}{way_on}" if every else "it is empty"
            name = source if isinstance(source, str | os.PathLike) else "the data"
            raise UsageError(f"{name} has nothing to learn from: {cause}")
        self._all, self._rows, self._left_out = every, kept, left_out
        first_of_a_kind = set(kinds.values())
        self._untried += [row for row in kept if (id(row.rows), row.at) in first_of_a_kind]
        if self.schema == "scored":
            rewards = np.array([row.reward or 0.0 for row in kept])
            self._scale = float(rewards.mean()), float(rewards.std(ddof=1)) if np.ptp(rewards) else 1.0

    def _worth_learning(self, rows: list[_Row]) -> tuple[list[_Row], str]:
        """The rows to learn from, and a phrase that counts the others.

        Of an environment that reports success, imitation takes only the episodes that succeeded. Where rewards are
        learned from, a bad ending gets the reward that it would in play, and so a crash is kept.
        """
        rewards = (episode.reward for episode in settled([row.outcome for row in rows if row.outcome]))
        rows = [row._replace(reward=next(rewards)) if row.outcome else row for row in rows]
        whole = [row for row in rows if row.reward is not None]
        imitates = self.schema == "sft" and not self._as_recorded
        judged = {row.env for row in rows if row.success is not None} if imitates else ()
        good = [row for row in whole if row.success or row.env not in judged]
        # Evaluating on all the training rows is a choice, and not a leak.
        kept = [row for row in good if not row.is_held_out] or good
        counts = [
            (len(whole) - len(good), "episode", "that did not succeed"),
            (len(rows) - len(whole), "episode", "that failed"),
            (len(good) - len(kept), "row", "with a held-out question"),
        ]
        found = [f"{count:,} {noun}{'s' * (count > 1)} {why}" for count, noun, why in counts if count]
        return kept, f"left out {' and '.join(found)}" if found else ""

    def describe(self) -> str:
        """How many rows are learned from, and how many are left out. Empty if there is no data."""
        counts = f"{len(self):,} row{'s' * (len(self) > 1)}", self._left_out
        return "; ".join(filter(None, counts)) if self._all else ""

    def _row(self, name: str, rows: Sequence[Any], at: int, example: Example) -> _Row:
        is_held_out = self._holds_out and (asked := example.question) is not None and self._holds_out(asked)
        row = _Row(name, rows, at, example.reward, bool(is_held_out))
        if not (played := example.episode):
            return row
        row = row._replace(env=played.env, success=played.success)
        if self.schema != "scored" or self._as_recorded or not (played.turns and teaches(played)):
            return row
        turns = [replace(turn, action="", reasoning="", tool_calls=()) for turn in played.turns]
        return row._replace(outcome=replace(played, task=None, info={}, messages=[], turns=turns, sequences=[]))

    def read(self, start: int, count: int, agent: TokenAgent, limit: int) -> tuple[list[Episode], int]:
        """`count` rows from place `start` in the stream, and how many were dropped for exceeding `limit` tokens.

        A pair gives two episodes, chosen then rejected. Scored rows get their reward standardised over the data.
        """
        for row in self._untried:
            self._episodes(row, agent)
        self._untried, episodes, dropped = [], [], 0
        for number in range(start, start + count):
            lap, place = divmod(number, len(self))
            sides = self._episodes(self._rows[_order(len(self), self.seed, lap)[place]], agent)
            if any(len(sequence.tokens) > limit for side in sides for sequence in side.sequences):
                dropped += 1
            else:
                episodes += sides
        return episodes, dropped

    def _episodes(self, row: _Row, agent: TokenAgent) -> list[Episode]:
        try:
            return [self._episode(each, row, agent) for each in examples_of(row.rows[row.at], self.schema)]
        except (TemplateError, TypeError, ValueError) as error:
            cause = error if isinstance(error, UsageError) else f"the chat template refuses it: {error}"
            raise UsageError(f"{row.name}, row {row.at + 1}: {cause}") from error

    def _episode(self, example: Example, row: _Row, agent: TokenAgent) -> Episode:
        sequences = _sequences(example, agent)
        turns = [Turn("") for _ in range(1 + max((max(each.turns, default=0) for each in sequences), default=0))]
        reward = ((row.reward or 0.0) - self._scale[0]) / self._scale[1]
        messages = [message for dialogue in example.dialogues for message in dialogue.messages]
        # The turns pay nothing, so the episode's reward lands on its last action.
        episode = replace(example.episode, temperature=1.0) if example.episode else Episode(messages=messages)
        return replace(episode, reward=reward, turns=turns, sequences=sequences)


def _sequences(example: Example, agent: TokenAgent) -> list[TokenSequence]:
    chat, played = agent.chat, example.episode
    if played and played.tokenizer == agent.fingerprint and played.sequences:
        return played.sequences
    if example.text is not None:
        if chat.seq2seq:
            raise UsageError("an encoder-decoder model learns from a `prompt` and a `completion`, not from a `text`")
        return [chat.encode_text(example.text)]
    if example.strings and (templated := chat.encode_completion(*example.strings)):
        return [templated]
    sequences, before = [], 0
    for dialogue in example.dialogues:
        for at in () if played else dialogue.learned:
            dialogue.messages[at]["content"] = chat.without_ending(dialogue.messages[at]["content"])
        for sequence in chat.encode_dialogue(dialogue.messages, dialogue.tools, dialogue.learned):
            sequences.append(replace(sequence, turns=[turn + before * (turn >= 0) for turn in sequence.turns]))
        before += len(dialogue.learned)
    return sequences


@functools.lru_cache(maxsize=4)
def _order(count: int, seed: int, lap: int) -> list[int]:
    return random.Random(f"data {seed} {lap}").sample(range(count), count)


def parts_of(source: Any) -> list[tuple[str, Sequence[Any]]]:
    """The rows of a file, a sequence or each file of a folder, under a name for messages."""
    load = functools.partial(load_tasks, columns=COLUMNS, max_size=_LARGEST_ROW)
    if not isinstance(source, str | os.PathLike):
        return [("the data", load(source))]
    path = Path(source).expanduser()
    if not path.exists():
        raise UsageError(f"there is no data file {path}")
    folder = path / "episodes" if (path / "episodes").is_dir() else path
    files = sorted(folder.glob("*.jsonl")) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{folder} holds no .jsonl files")
    return [(str(file), _whole_lines(file) if folder.name == "episodes" else load(file)) for file in files]


def _whole_lines(file: Path) -> Sequence[Any]:
    """The rows of a file that a run may still be writing, or was killed while writing."""
    with file.open("rb") as source:
        lines = [line for line in source if line.strip() and not is_unfinished(line)]
    return Rows(len(lines), lambda at: json.loads(lines[at]))
