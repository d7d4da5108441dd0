"""Offline data: episode files, chats, texts and preference pairs, each turned into episodes.

Every row's shape is checked when the file is opened, before a model loads. Rows are tokenised when they are used.
"""

import contextlib
import functools
import itertools
import json
import math
import numbers
import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from ..agents import TokenSequence
from ..envs import Message, UsageError, load_tasks
from ..envs.tasks import Rows
from ..interactions import Episode, Turn
from ..interactions.files import from_record, is_unfinished

_SHAPES = {
    "sft": "an episode, or has `messages`, `prompt` and `completion`, or `text`",
    "scored": "an episode, or has a `reward` and `messages`, `prompt` and `completion`, or `text`",
    "dpo": "a pair: `chosen` and `rejected`, with or without a `prompt`",
}


@dataclass
class Example:
    """One row, or one side of a pair, before it is tokenised."""

    messages: list[Message] = field(default_factory=list)
    given: int = 0
    """How many of the assistant's messages belong to the prompt, and are not learned."""
    tools: list[dict[str, Any]] | None = None
    text: str | None = None
    """In place of messages: a whole string to learn."""
    episode: Episode | None = None
    """Where the row was an episode, whose tokens are used as they were sampled if the tokenizer is the same."""
    reward: float | None = 0.0


class Dataset:
    """An endless stream of rows, in a new order on each pass. `schema` is that of an algorithm."""

    def __init__(self, source: Any, schema: str, seed: int) -> None:
        self.schema, self.seed = schema, seed
        self._rows: list[tuple[str, Sequence[Any], int]] = []
        """The name of each row's file, that file's rows, and its place in them."""
        self._rewards: list[float] = []
        self._scale = (0.0, 1.0)
        if source is not None:
            self.extend(source)

    def __len__(self) -> int:
        return len(self._rows)

    def extend(self, source: Any) -> None:
        """Add the rows of a file, a folder of episode files, or a sequence. Failed episodes are left out."""
        for name, rows in parts_of(source):
            for index in range(len(rows)):
                try:
                    reward = _examples(rows[index], self.schema)[0].reward
                except (KeyError, TypeError, ValueError) as error:
                    cause = f"it has no {error}, only {[*rows[index]]}" if isinstance(error, KeyError) else error
                    raise UsageError(f"{name}, row {index + 1}: {cause}. A row is {_SHAPES[self.schema]}") from None
                if reward is not None:
                    self._rows.append((name, rows, index))
                    self._rewards.append(reward)
        if not self._rows:
            raise UsageError(f"{_name(source)} has nothing to learn from: it is empty, or every episode failed")
        if self.schema == "scored":
            differ = min(self._rewards) < max(self._rewards)
            self._scale = float(np.mean(self._rewards)), float(np.std(self._rewards, ddof=1)) if differ else 1.0

    def read(self, start: int, count: int, agent: Any, limit: int) -> tuple[list[Episode], int]:
        """`count` rows from place `start` in the stream, and how many were dropped for exceeding `limit` tokens.

        A pair gives two episodes, chosen then rejected. Scored rows get their reward standardised over the data.
        """
        episodes, dropped = [], 0
        for number in range(start, start + count):
            lap, place = divmod(number, len(self))
            name, rows, index = self._rows[_order(len(self), self.seed, lap)[place]]
            try:
                sides = [self._encoded(example, agent) for example in _examples(rows[index], self.schema)]
            except (TemplateError, TypeError) as error:
                raise UsageError(f"{name}, row {index + 1}: the chat template refuses it: {error}") from error
            if any(len(sequence.tokens) > limit for side in sides for sequence in side.sequences):
                dropped += 1
            else:
                episodes += sides
        return episodes, dropped

    def _encoded(self, example: Example, agent: Any) -> Episode:
        if example.episode and example.episode.tokenizer == agent.fingerprint and example.episode.sequences:
            sequences = example.episode.sequences
        elif example.text is not None:
            sequences = [_whole_text(example.text, agent)]
        else:
            sequences = agent.chat.encode_dialogue(example.messages, example.tools)
            for sequence in sequences if example.given else ():
                sequence.mask = [
                    flag * (turn >= example.given) for flag, turn in zip(sequence.mask, sequence.turns, strict=True)
                ]
        turns = [Turn("") for _ in range(1 + max((max(each.turns, default=0) for each in sequences), default=0))]
        reward = ((example.reward or 0.0) - self._scale[0]) / self._scale[1]
        # The turns pay nothing, so the episode's reward lands on its last action.
        episode = replace(example.episode, temperature=1.0) if example.episode else Episode(messages=example.messages)
        return replace(episode, reward=reward, turns=turns, sequences=sequences)


@functools.lru_cache(maxsize=4)
def _order(count: int, seed: int, lap: int) -> list[int]:
    return random.Random(f"data {seed} {lap}").sample(range(count), count)


def _name(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the data"


def parts_of(source: Any) -> list[tuple[str, Sequence[Any]]]:
    if not isinstance(source, str | os.PathLike):
        return [(_name(source), load_tasks(source))]
    path = Path(source).expanduser()
    if not path.exists():
        raise UsageError(f"there is no data file {path}")
    folder = path / "episodes" if (path / "episodes").is_dir() else path
    files = sorted(folder.glob("*.jsonl")) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{folder} holds no .jsonl files")
    return [(str(file), _whole_lines(file) if folder.name == "episodes" else load_tasks(file)) for file in files]


def _whole_lines(file: Path) -> Sequence[Any]:
    """The rows of a file that a run may still be writing, or was killed while writing."""
    with file.open("rb") as source:
        lines = [line for line in source if line.strip() and not is_unfinished(line)]
    return Rows(len(lines), lambda at: json.loads(lines[at]))


def _examples(row: Any, schema: str) -> list[Example]:
    """A row's example, or the two of a pair. A row of no known shape raises a built-in error that says why."""
    if isinstance(row, Mapping) and "format" in row and "sequences" in row:
        row = from_record(row)
    if isinstance(row, Episode) and schema != "dpo":
        given = sum(message["role"] == "assistant" for message in row.messages) - len(row.turns)
        reward = row.reward if row.turns else None
        return [Example(row.messages, max(0, given), row.info.get("tools"), episode=row, reward=reward)]
    if isinstance(row, str | list | tuple):
        row = {"text" if isinstance(row, str) else "messages": row}
    if not isinstance(row, Mapping):
        raise TypeError(f"it is of the type {type(row).__name__}")
    # Tables give every row every column: Arrow fills the gaps with None, and pandas with NaN.
    row = {key: value for key, value in row.items() if value is not None and not _is_nan(value)}
    tools = json.loads(row["tools"] or "null") if isinstance(row.get("tools"), str) else row.get("tools")
    if schema == "dpo":
        return [_dialogue(row.get("prompt"), row[side], tools) for side in ("chosen", "rejected")]
    if "messages" in row:
        example = _dialogue(None, _alternating(row["messages"]), tools)
    elif "prompt" in row or "text" not in row:
        example = _dialogue(row["prompt"], row["completion"], tools)
        if schema == "sft" and row["completion"] == "":
            raise ValueError("its `completion` is empty")
    elif isinstance(row["text"], str) and row["text"]:
        example = Example(text=row["text"])
    else:
        raise ValueError("its `text` is empty, or is not text")
    if schema == "scored":
        example.reward = _reward(row["reward"])
    return [example]


def _reward(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(reward := float(value)):
            return reward
    raise ValueError(f"its reward is {value!r}, not a number such as 1200.5")


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _dialogue(prompt: Any, reply: Any, tools: Any) -> Example:
    before, after = [] if prompt is None else _messages(prompt, "user"), _messages(reply, "assistant")
    # Many preference files repeat the prompt in both answers, and some with a system message before it.
    if after[: len(before)] == before:
        after = after[len(before) :]
    elif isinstance(prompt, str) and after and after[0]["role"] != "assistant":
        before = []
    if not any(message["role"] == "assistant" for message in after):
        raise ValueError("no message of the assistant's is there to learn")
    if (before + after)[0]["role"] == "assistant":
        raise ValueError("the assistant speaks first, with no prompt")
    return Example(before + after, sum(message["role"] == "assistant" for message in before), tools)


def _alternating(messages: Any) -> Any:
    """Messages, which may be given as strings that alternate between prompt and output."""
    if isinstance(messages, str | Mapping):
        raise ValueError("its `messages` is one value, not a list")
    if all(isinstance(item, str) for item in messages):
        return [{"role": who, "content": text} for who, text in zip(itertools.cycle(("user", "assistant")), messages)]
    return messages


def _messages(value: Any, role: str) -> list[Message]:
    """Messages from a string, a number, one message or several."""
    if isinstance(value, str | numbers.Real):
        return [{"role": role, "content": str(value)}]
    value = [value] if isinstance(value, Mapping) else value
    if not all(
        isinstance(item, Mapping) and "role" in item and item.keys() & {"content", "tool_calls"} for item in value
    ):
        raise ValueError("a message needs a `role` and `content`")
    if not all(isinstance(item.get("content"), str | None) for item in value):
        raise ValueError("a message's `content` must be text")
    return [{"content": ""} | {key: part for key, part in item.items() if part is not None} for item in value]


def _whole_text(text: str, agent: Any) -> TokenSequence:
    """Every token of a string, after the start token if the model has one, and the end token after them."""
    if agent.model.config.is_encoder_decoder:
        raise UsageError("an encoder-decoder model learns from a `prompt` and a `completion`, not from a whole `text`")
    tokenizer = agent.tokenizer
    tokens = tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    tokens = [token for token in (tokenizer.bos_token_id, *tokens, tokenizer.eos_token_id) if token is not None]
    learned = len(tokens) - 1
    return TokenSequence(tokens, [0] + [1] * learned, [0.0] * len(tokens), [-1] + [0] * learned)
