"""What the page may ask of a run. Only files that lie inside the run are read, wherever links point."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ...agents.types import common_length
from ...envs import UsageError
from ...envs.support.redaction import hide, scrub
from ..diagnoses import diagnose
from ..episode import Episode, lines_of
from ..files import from_record, tokenizer_file
from .index import FILE, Filter, Index, Progress

_LOGS = {"metrics.jsonl": "", "evaluations.jsonl": "eval/"}
_PREVIEW = 160


class RunReader:
    """A run's folder, a folder of episode files, or one such file."""

    def __init__(self, path: Path, name: str) -> None:
        self.name, self.root = name, path if path.is_dir() else path.parent
        is_run = any((path / part).exists() for part in ("episodes", "run.json", *_LOGS))
        self._patterns = ["episodes/*.jsonl", "eval/**/episodes/*.jsonl"] if is_run else ["*.jsonl"]
        self._only = None if path.is_dir() else path
        self._logs = _LOGS if is_run else {}
        self._files: dict[str, Path] = {}
        if not path.exists() or not (is_run or self._find_files()):
            raise UsageError(f"there is no run, and there are no episode files, at {path}")
        self.index = Index(path / FILE if is_run and not (path / FILE).is_symlink() else None)

    def refresh(self, progress: Progress = lambda done, total: None) -> dict[str, Any]:
        """Take in what was written since the last call. `stamp` in the result changes whenever something was."""
        self._files = self._find_files()
        self.index.update(self._files, progress)
        watched = [*self._files.values(), *(self.root / name for name in self._logs if self._holds(self.root / name))]
        stamp = str(hash(tuple(path.stat().st_mtime_ns + path.stat().st_size for path in watched)))
        return {"name": self.name, "stamp": stamp, **self.index.summary}

    def curves(self) -> dict[str, Any]:
        """For each metric, its steps and its values; and what they say is wrong."""
        logs = {prefix: self._lines(self.root / name) for name, prefix in self._logs.items()}
        metrics, curves = logs.get("") or self.index.mean_rewards(), {}
        for prefix, lines in (logs | {"": metrics}).items():
            for line in lines:
                for key in (key for key, value in line.items() if isinstance(value, int | float)):
                    if key != "step" and isinstance(line.get("step"), int):
                        curves.setdefault(prefix + key, {})[line["step"]] = line[key]
        pairs = {key: list(zip(*sorted(points.items()), strict=True)) for key, points in curves.items()}
        numbers = [{key: value for key, value in line.items() if isinstance(value, int | float)} for line in metrics]
        return {"curves": pairs, "diagnoses": diagnose(numbers)}

    def episodes(self, wanted: Filter, offset: int, limit: int) -> dict[str, Any]:
        found = self.index.find(wanted)
        return {"count": len(found), "rows": [self.row(*self.index.place(n)) for n in found[offset : offset + limit]]}

    def row(self, file: str, line: int) -> dict[str, Any]:
        """An episode as a line of the list."""
        try:
            return _row(self._episode(file, line), file, line)
        except UsageError as error:
            return _row(Episode(end="error", error=str(error)), file, line)

    def episode(self, file: str, line: int) -> dict[str, Any]:
        episode = self._episode(file, line)
        details = "task", "seed", "policy_version", "temperature", "info"
        return _row(episode, file, line) | {
            "lines": list(map(vars, lines_of(episode))),
            "infos": [turn.info for turn in episode.turns],
            "error": episode.error,
            "details": {key: getattr(episode, key) for key in details},
            "learned": self._learned(episode) if file.startswith("episodes/") else None,
        }

    def tokens(self, file: str, line: int) -> list[dict[str, Any]]:
        """Each sequence, with the text of its tokens if the run has kept their tokenizer, unless it is secret."""
        episode = self._episode(file, line)
        kept = tokenizer_file((self.root / file).parent.parent, episode.tokenizer or "")
        decode = _decoder(kept) if (episode.tokenizer or "").isalnum() and self._holds(kept) else None
        return [
            {key: getattr(sequence, key) for key in ("tokens", "mask", "turns")}
            | {"logprobs": list(map(_rounded, sequence.logprobs))}
            | {"legal": {at: len(legal) for at, legal in sequence.legal.items()}}
            | {"texts": decode and _spell(decode, tuple(sequence.tokens))}
            for sequence in episode.sequences
            if not decode or hide(text := decode(tuple(sequence.tokens))) == text
        ]

    def _episode(self, file: str, line: int) -> Episode:
        if file not in self._files or (start := self.index.start(file, line)) is None:
            raise UsageError(f"{self.name} has no episode at line {line} of {file}")
        try:
            with self._files[file].open("rb") as lines:
                lines.seek(start)
                episode = from_record(hide(_parse(lines.readline())))
        except (OSError, ValueError, RecursionError) as error:
            raise UsageError(f"{file}, line {line}, is not an episode: {error}") from error
        # A file from elsewhere, or from an earlier release, may hold secrets, and an export is made to be passed on.
        episode.env, episode.error = scrub(episode.env), episode.error and scrub(episode.error)
        return episode

    def _learned(self, episode: Episode) -> dict[str, Any] | None:
        """What the trainer recorded when it last learned from an episode."""
        lines = self._lines(self.root / "advantages" / f"step-{episode.step:06}.jsonl", json.dumps(episode.id))
        return next((line for line in reversed(lines) if line.get("id") == episode.id), None)

    def _find_files(self) -> dict[str, Path]:
        found = [self._only] if self._only else sorted(p for pattern in self._patterns for p in self.root.glob(pattern))
        return {path.relative_to(self.root).as_posix(): path for path in found if self._holds(path)}

    def _holds(self, path: Path) -> bool:
        return path.is_file() and Path(os.path.realpath(path)).is_relative_to(self.root)

    def _lines(self, path: Path, holding: str = "") -> list[dict[str, Any]]:
        """The objects of a JSON Lines file, without any line that is damaged or not yet whole."""
        records, wanted = [], holding.encode()
        for line in path.read_bytes().split(b"\n") if self._holds(path) else ():
            with suppress(ValueError, RecursionError):
                records += [_parse(line)] if wanted in line else []
        return [record for record in records if isinstance(record, dict)]


def open_runs(paths: Iterable[str | os.PathLike[str]]) -> list[RunReader]:
    """The runs, each named by as little of its path as tells them apart."""
    found = list(dict.fromkeys(Path(path).expanduser().resolve() for path in paths))
    if not found:
        raise UsageError("name a run's folder, as in: turngym view runs/NAME")
    distinct = len({path.name for path in found}) == len(found)
    return [
        RunReader(path, path.name if distinct else os.path.relpath(path, os.path.commonpath(found))) for path in found
    ]


def _parse(line: bytes) -> Any:
    return json.loads(line, parse_constant=str)  # A browser refuses NaN in JSON.


def _rounded(logprob: float) -> float | None:
    return None if math.isnan(logprob) else logprob and round(max(-1e4, logprob), 5)


def _row(episode: Episode, file: str, line: int) -> dict[str, Any]:
    prompt = next((message.get("content") for message in episode.messages if message.get("role") == "user"), "")
    replies = " › ".join(turn.action.strip() for turn in episode.turns[:_PREVIEW])  # noqa: RUF001
    return {key: getattr(episode, key) for key in ("id", "step", "group", "env", "reward", "end")} | {
        "file": file,
        "line": line,
        "split": file.rpartition("/")[0].removesuffix("/episodes"),
        "turns": len(episode.turns),
        "prompt": str(prompt)[:_PREVIEW],
        "replies": (episode.error.strip().rpartition("\n")[2] if episode.error else replies)[:_PREVIEW],
    }


@functools.lru_cache(4)
def _decoder(file: Path) -> Callable[[tuple[int, ...]], str] | None:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception:  # The library raises nothing narrower.
        return None
    return functools.lru_cache(2**16)(functools.partial(tokenizer.decode, skip_special_tokens=False))


def _spell(decode: Callable[[tuple[int, ...]], str], tokens: tuple[int, ...]) -> list[str]:
    """The text that each token adds. A character of several tokens goes to the last of them."""
    pieces, start = [], 0
    for end in range(1, len(tokens) + 1):
        # Decoded after a few earlier tokens, since a tokenizer may drop the space that begins a text.
        first = max(start - 4, 0)
        before, after = decode(tokens[first:start]), decode(tokens[first:end])
        if after.endswith("\ufffd") and end - start < 4 and end < len(tokens):
            pieces.append("")
        else:
            pieces.append(after[len(before) if after.startswith(before) else common_length(before, after) :])
            start = end
    return pieces
