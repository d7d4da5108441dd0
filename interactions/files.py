"""Episode files: JSON Lines, an episode a line, each line whole before the next begins."""

import contextlib
import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..agents import TokenSequence
from ..envs import UsageError, to_json
from ..envs.support.redaction import hide_in_json
from .episode import Episode, Turn

FORMAT = 2
READABLE = (1, FORMAT)
_LINE_START = b'{"format":'
_FEW_CHOICES = 16
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_EPISODE_KEYS, _TURN_KEYS = ([field.name for field in fields(kind)] for kind in (Episode, Turn))


def step_file(folder: Path, step: int) -> Path:
    return Path(folder).expanduser() / "episodes" / f"step-{step:06}.jsonl"


def claim_step(folder: Path, step: int) -> bool:
    """Make the file of `step`, unless it is there. Of several rollouts that try at once, only one can."""
    file = step_file(folder, step)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            file.touch(exist_ok=False)
            return True
    except OSError as error:
        raise UsageError(f"cannot write episodes to {file}: {error.strerror}") from error
    return False


def tokenizer_file(folder: Path, fingerprint: str) -> Path:
    return Path(folder).expanduser() / f"tokenizer-{fingerprint}.json"


def keep_tokenizer(folder: Path, agent: Any) -> None:
    """Save the agent's fast tokenizer beside its episodes, once, so that their tokens can be read without the model."""
    backend = getattr(getattr(agent, "tokenizer", None), "backend_tokenizer", None)
    if backend and hasattr(agent, "fingerprint") and not (file := tokenizer_file(folder, agent.fingerprint)).exists():
        partial = file.with_suffix(f".{os.getpid()}.tmp")
        partial.write_text(backend.to_str(), encoding="utf-8")
        partial.replace(file)


def to_line(episode: Episode) -> str:
    """An episode as one line of JSON, without the line break, and without any secret."""
    record = {"format": FORMAT} | {key: getattr(episode, key) for key in _EPISODE_KEYS}
    record["turns"] = [{key: getattr(turn, key) for key in _TURN_KEYS} for turn in episode.turns]
    record["sequences"] = [_sequence_record(sequence) for sequence in episode.sequences]
    offered = [part.info.get("choices") for part in (episode, *episode.turns)]
    for turn, (before, choices) in zip(record["turns"], pairwise(offered), strict=True):
        if type(choices) is type(before) in (list, tuple) and len(choices or ()) > _FEW_CHOICES and choices == before:
            turn["info"] = {key: value for key, value in turn["info"].items() if key != "choices"}
            turn["same_choices"] = True
    return hide_in_json(to_json(record, separators=(",", ":")))


def _sequence_record(sequence: TokenSequence) -> dict[str, Any]:
    places: dict[tuple[int, ...], list[int]] = {}
    for at, legal in sequence.legal.items():
        places.setdefault(legal, []).append(at)
    return {
        "tokens": sequence.tokens,
        "mask": sequence.mask,
        "logprobs": [None if math.isnan(logprob) else logprob or 0 for logprob in sequence.logprobs],
        "turns": sequence.turns,
        "legal": [{"at": at, "tokens": legal} for legal, at in places.items()],
    } | ({"decisions": list(map(asdict, sequence.decisions))} if sequence.decisions else {})


def from_record(record: Any) -> Episode:
    """The episode of a parsed line. Anything else raises a `ValueError` that names the fault."""
    if not isinstance(record, dict) or record.get("format") not in READABLE:
        found = repr(record.get("format"))[:40] if isinstance(record, dict) else None
        raise ValueError(f"its format is {found}, and this turngym reads formats 1 to {FORMAT}")
    try:
        episode: Episode = _adapter(Episode).validate_python(record | {"sequences": []})
        episode.sequences = list(map(_read_sequence, record["sequences"]))
        if record["format"] == 1 and not any(each.legal or any(each.logprobs) for each in episode.sequences):
            for each in episode.sequences:  # That format has 0 for a log-prob that is not known.
                each.logprobs = [math.nan if sampled else 0.0 for sampled in each.mask]
        offered = episode.info.get("choices")
        for turn, stored in zip(episode.turns, record["turns"], strict=True):
            offered = turn.info.setdefault("choices", offered) if "same_choices" in stored else turn.info.get("choices")
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (KeyError, TypeError) as error:
        raise ValueError(f"it has no {error}" if isinstance(error, KeyError) else str(error)) from None
    if not math.isfinite(sum((turn.reward for turn in episode.turns), episode.reward or 0.0)):
        raise ValueError("it has a reward that is not a finite number")
    return episode


def _read_sequence(stored: Any) -> TokenSequence:
    if isinstance(stored, dict) and type(logprobs := stored.get("logprobs")) is list and None in logprobs:
        stored = stored | {"logprobs": [math.nan if each is None else each for each in logprobs]}
    sequence: TokenSequence = _adapter(TokenSequence).validate_python(stored | {"legal": {}})
    tokens, mask = sequence.tokens, sequence.mask
    if "turns" not in stored:  # each run of sampled tokens is then a turn
        begun = accumulate(now > before for before, now in pairwise([0, *mask]))
        sequence.turns = [count - 1 if sampled else -1 for count, sampled in zip(begun, mask, strict=True)]
    if not len(tokens) == len(mask) == len(sequence.logprobs) == len(sequence.turns):
        raise ValueError("a sequence's tokens, mask, logprobs and turns differ in length")
    if tokens and not (min(tokens) >= 0 and max(tokens + sequence.turns) < 2**31 and min(sequence.turns) >= -1):
        raise ValueError("a sequence has a token or a turn that is out of range")
    if not {*mask} <= {0, 1} or mask[:1] == [1]:
        raise ValueError("a sequence needs a mask of 0 and 1 that begins with 0")
    if any(at >= then for at, then in pairwise([-1, *(each.at for each in sequence.decisions), len(tokens)])):
        raise ValueError("a sequence's inserts must lie in order among its tokens")
    for entry in stored.get("legal", ()):
        places, legal = _adapter(tuple[list[int], tuple[int, ...]]).validate_python((entry["at"], entry["tokens"]))
        if not all(0 <= at < len(tokens) and tokens[at] in legal for at in places):
            raise ValueError("a sequence has a token that is not among its legal ones")
        sequence.legal |= dict.fromkeys(places, legal)
    return sequence


def is_unfinished(line: bytes) -> bool:
    """Whether this is the start of a line whose writer is still at it, or was killed."""
    if line.endswith(b"\n") or not _LINE_START.startswith(line[: len(_LINE_START)]):
        return False
    with contextlib.suppress(ValueError, RecursionError):
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
        return False
    return True


def read_episodes(path: str | os.PathLike[str]) -> Iterator[Episode]:
    """The episodes of a file, a folder of them, or a run. A half-written last line is passed over."""
    path = Path(path).expanduser()
    folder = path / "episodes" if (path / "episodes").is_dir() else path
    if not (files := sorted(folder.glob("*.jsonl")) if folder.is_dir() else [path] * path.exists()):
        raise UsageError(f"there are no episode files at {path}")
    for file in files:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.strip() or is_unfinished(line):
                    continue
                try:
                    episode = from_record(json.loads(line.decode("utf-8-sig")))
                except (ValueError, RecursionError) as error:
                    cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
                    if isinstance(error, json.JSONDecodeError):
                        cause = f"{error.msg} (column {error.pos + 1})"
                    raise UsageError(f"{file}, line {number}, is not an episode: {cause}") from None
                yield episode


class EpisodeWriter(contextlib.AbstractContextManager["EpisodeWriter"]):
    """Appends to a file, after dropping a last line that a killed writer left unfinished."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        except OSError as error:
            raise UsageError(f"cannot write episodes to {path}: {error.strerror}") from error
        self._file.seek(max(0, self._file.tell() - 1))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.seek(0)
            if is_unfinished(last := deque(self._file, maxlen=1)[0]):
                self._file.truncate(self._file.tell() - len(last))
            else:
                self._file.write(b"\n")

    def write(self, episode: Episode) -> None:
        self._file.write(to_line(episode).encode() + b"\n")
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def __exit__(self, *error: object) -> None:
        self.close()
