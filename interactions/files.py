"""Episode files: JSON Lines, an episode a line, each line whole before the next begins."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from ..agents import TokenSequence
from ..envs import ToolCall, UsageError, plain_json
from .episode import Episode, Turn

FORMAT = 1
_EPISODE_KEYS, _TURN_KEYS = ([field.name for field in fields(kind)] for kind in (Episode, Turn))


def step_file(folder: Path, step: int) -> Path:
    return Path(folder) / "episodes" / f"step-{step:06}.jsonl"


def to_line(episode: Episode) -> str:
    """An episode as one line of JSON, without the line break."""
    record = {"format": FORMAT} | {key: getattr(episode, key) for key in _EPISODE_KEYS}
    record["turns"] = [{key: getattr(turn, key) for key in _TURN_KEYS} for turn in episode.turns]
    record["sequences"] = [_sequence_record(sequence) for sequence in episode.sequences]
    try:
        return json.dumps(record, separators=(",", ":"), default=plain_json)
    except TypeError:  # a key of `info` that is a tuple or a numpy number
        return json.dumps(_with_text_keys(record), separators=(",", ":"), default=plain_json)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list | tuple) else value


def _sequence_record(sequence: TokenSequence) -> dict[str, Any]:
    places: dict[tuple[int, ...], list[int]] = {}
    for at, legal in sequence.legal.items():
        places.setdefault(legal, []).append(at)
    return {
        "tokens": sequence.tokens,
        "mask": sequence.mask,
        "logprobs": [logprob or 0 for logprob in sequence.logprobs],
        "turns": sequence.turns,
        "legal": [{"at": at, "tokens": legal} for legal, at in places.items()],
    }


def from_record(record: Mapping[str, Any]) -> Episode:
    """The episode of a parsed line."""
    if record.get("format") != FORMAT:
        raise ValueError(f"its format is {record.get('format')!r}, and this turngym reads format {FORMAT}")
    episode = Episode(**{key: record[key] for key in _EPISODE_KEYS if key in record})
    episode.turns = [Turn(**{key: turn[key] for key in _TURN_KEYS if key in turn}) for turn in record["turns"]]
    for turn in episode.turns:
        turn.tool_calls = tuple(ToolCall(**call) for call in turn.tool_calls)  # pyright: ignore[reportCallIssue]
    episode.sequences = []
    for stored in record["sequences"]:
        legal = {at: tokens for entry in stored["legal"] for tokens in [tuple(entry["tokens"])] for at in entry["at"]}
        columns = stored["tokens"], stored["mask"], list(map(float, stored["logprobs"])), stored["turns"]
        if len(set(map(len, columns))) > 1:
            raise ValueError("a sequence's tokens, mask, logprobs and turns differ in length")
        episode.sequences.append(TokenSequence(*columns, legal))
    return episode


def read_episodes(path: str | os.PathLike[str]) -> Iterator[Episode]:
    """The episodes of a file, a folder of them, or a run. A half-written last line is passed over."""
    path = Path(path).expanduser()
    folder = path / "episodes" if (path / "episodes").is_dir() else path
    if not (files := sorted(folder.glob("*.jsonl")) if folder.is_dir() else [path] * path.exists()):
        raise UsageError(f"there are no episode files at {path}")
    for file in files:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        yield from_record(json.loads(line))
                except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                    if line.endswith(b"\n") or not isinstance(error, json.JSONDecodeError):
                        cause = f"it has no {error}" if isinstance(error, KeyError) else error
                        raise UsageError(f"{file}, line {number}, is not an episode: {cause}") from error


class EpisodeWriter:
    """Appends to a file, after dropping a last line that a killed writer left unfinished."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        except OSError as error:
            raise UsageError(f"cannot write episodes to {path}: {error.strerror}") from error
        self._file.seek(max(0, self._file.tell() - 1))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.seek(0)
            *_, last = self._file
            try:
                json.loads(last)
                self._file.write(b"\n")
            except ValueError:
                self._file.truncate(self._file.tell() - len(last))

    def write(self, episode: Episode) -> None:
        self._file.write(to_line(episode).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
