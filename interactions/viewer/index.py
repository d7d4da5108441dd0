"""An SQLite index of episode files. It follows files that grow, or that a resumed run writes again.

It holds nothing that the files do not, so it may be deleted at any time.
"""

import json
import operator
import sqlite3
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from ...envs.support.redaction import scrub
from ..files import READABLE

FILE = ".view-index-1.sqlite"
"""The number is that of the schema."""

_SCHEMA = """
PRAGMA page_size = 32768;
PRAGMA mmap_size = 2147418112;
CREATE TABLE IF NOT EXISTS files (name PRIMARY KEY, stamp, last, stop, checksum, lines, damaged);
CREATE TABLE IF NOT EXISTS episodes (n INTEGER PRIMARY KEY, file, line, start, split, step, grp, env, reward, ending);
CREATE TABLE IF NOT EXISTS texts (n INTEGER PRIMARY KEY, text);
CREATE INDEX IF NOT EXISTS places ON episodes (file, line);
PRAGMA user_version = 1;
"""
_ORDERS = {"newest": "step DESC", "oldest": "step", "best": "reward DESC", "worst": "reward NULLS LAST"}
_MOST = 2**63 - 1

Progress = Callable[[int, int], Any]
"""Hears how many bytes are indexed, and of how many."""


class Filter(BaseModel):
    split: str | None = None
    first: int | None = Field(default=None, ge=0, le=_MOST)
    last: int | None = Field(default=None, ge=0, le=_MOST)
    group: int | None = Field(default=None, ge=0, le=_MOST)
    low: float | None = None
    high: float | None = None
    end: str | None = None
    env: str | None = None
    text: str | None = None
    sort: Literal["newest", "oldest", "best", "worst"] = "newest"


_CONDITIONS = {
    "split": "split = ?",
    "first": "step >= ?",
    "last": "step <= ?",
    "group": "grp = ?",
    "low": "reward >= ?",
    "high": "reward <= ?",
    "end": "ending = ?",
    "env": "env = ?",
    "text": "holds((SELECT text FROM texts WHERE texts.n = episodes.n), ?)",
}


class Index:
    """Kept in `file` if that can be written, and otherwise only while the process lives."""

    def __init__(self, file: Path | None) -> None:
        try:
            self._db = _connect(file or "")
        except sqlite3.Error:
            self._db = _connect("")
        self._stamps: dict[str, str] | None = None
        self.summary: dict[str, Any] = {}

    def update(self, files: Mapping[str, Path], progress: Progress) -> None:
        """Take in what has changed. `files` are under their names in the run."""
        stats = {name: path.stat() for name, path in files.items()}
        stamps = {name: f"{stat.st_size} {stat.st_mtime_ns}" for name, stat in stats.items()}
        if stamps == self._stamps:
            return
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")  # Another viewer may have the same run open.
            known = dict(db.execute("SELECT name, stamp FROM files"))
            for name in known.keys() - stamps.keys():
                self._forget(name)
            changed = [name for name in files if known.get(name) != stamps[name]]
            done, total = 0, sum(stats[name].st_size for name in changed)
            for name in changed:
                self._read(name, files[name], stamps[name], lambda at, done=done: progress(done + at, total))
                done += stats[name].st_size
        kinds = db.execute("SELECT split, ending, env, count(*) FROM episodes GROUP BY 1, 2, 3").fetchall()
        self.summary = {key: sorted({kind[at] for kind in kinds}) for at, key in enumerate(("split", "end", "env"))}
        self.summary["env"] = list(map(scrub, self.summary["env"]))
        self.summary["count"] = sum(kind[3] for kind in kinds)
        self.summary["damaged"] = db.execute("SELECT coalesce(sum(damaged), 0) FROM files").fetchone()[0]
        self._stamps = stamps

    def find(self, wanted: Filter) -> list[int]:
        """The numbers of the episodes that match, in order."""
        given = wanted.model_dump(exclude_none=True, exclude={"sort"})
        values = [_folded(value) if key == "text" else value for key, value in given.items()]
        where = " AND ".join(_CONDITIONS[key] for key in given) or "1"
        query = f"SELECT n FROM episodes NOT INDEXED WHERE {where} ORDER BY {_ORDERS[wanted.sort]}, step DESC, grp, n"
        return [number for (number,) in self._db.execute(query, values)]

    def place(self, number: int) -> tuple[str, int]:
        """The file and line of an episode."""
        return self._db.execute("SELECT file, line FROM episodes WHERE n = ?", [number]).fetchone()

    def start(self, file: str, line: int) -> int | None:
        """The byte at which a line begins, if it is an episode."""
        found = self._db.execute("SELECT start FROM episodes WHERE file = ? AND line = ?", [file, line]).fetchone()
        return found and found[0]

    def groups(self) -> list[list[int]]:
        """The numbers of each group's episodes, from the first step to the last."""
        query = "SELECT json_group_array(n) FROM episodes GROUP BY step, split, grp ORDER BY step, split, grp"
        return [json.loads(numbers) for (numbers,) in self._db.execute(query)]

    def mean_rewards(self) -> list[dict[str, float]]:
        query = "SELECT step, avg(reward) FROM episodes WHERE split = 'episodes' GROUP BY step"
        return [{"step": step, "reward/mean": mean} for step, mean in self._db.execute(query)]

    def _forget(self, name: str) -> None:
        self._db.execute("DELETE FROM texts WHERE n IN (SELECT n FROM episodes WHERE file = ?)", [name])
        self._db.execute("DELETE FROM episodes WHERE file = ?", [name])
        self._db.execute("DELETE FROM files WHERE name = ?", [name])

    def _read(self, name: str, path: Path, stamp: str, reached: Callable[[int], Any]) -> None:
        db, nothing, split = self._db, (0, 0, 0, 0, 0), name.rpartition("/")[0].removesuffix("/episodes")
        state = db.execute("SELECT last, stop, checksum, lines, damaged FROM files WHERE name = ?", [name]).fetchone()
        last, stop, checksum, lines, damaged = state or nothing
        with path.open("rb") as file:
            file.seek(last)
            if zlib.crc32(file.read(stop - last)) != checksum:  # The last line that was read is no longer there.
                self._forget(name)
                last, stop, checksum, lines, damaged = nothing
            file.seek(stop)
            for line in file:
                entry = _entry(line)
                if not entry and not line.endswith(b"\n"):  # Its writer is still at it.
                    break
                lines += 1
                if entry:
                    row = name, lines, stop, split, *entry[:-1]
                    number = db.execute("INSERT INTO episodes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
                    db.execute("INSERT INTO texts VALUES (?, ?)", [number, entry[-1]])
                damaged += not entry and not line.isspace()
                last, stop, checksum = stop, stop + len(line), zlib.crc32(line)
                if lines % 256 == 1:
                    reached(stop)
        state = name, stamp, last, stop, checksum, lines, damaged
        db.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", state)


def _connect(file: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(file, timeout=600, isolation_level=None, check_same_thread=False)
    db.executescript(_SCHEMA)
    db.create_function("holds", 2, operator.contains)  # Twice as fast as SQLite's own instr.
    return db


def _folded(text: str) -> bytes:
    return text.lower().encode(errors="replace")


def _entry(line: bytes) -> tuple[int, int, str, float | None, str, bytes] | None:
    """An episode's step, group, env, reward and end, and the text that is searched. None for any other line."""
    # Most of a line is its tokens. Our writer puts them last, so they need not be parsed.
    head, found, _ = line.rpartition(b',"sequences":[') if line.endswith(b"]}\n") else (b"", b"", b"")
    for text in [head + b"}"] * bool(found) + [line]:
        try:
            record = json.loads(text)
            step, group, reward = int(record["step"]), int(record["group"]), record["reward"]
            if record["format"] not in READABLE or max(abs(step), abs(group)) > _MOST:
                return None
            said = [record["id"], record.get("error"), *(turn.get("reasoning") for turn in record["turns"])]
            for message in record["messages"]:
                calls = [call.get("function") for call in message.get("tool_calls") or ()]
                said += [message.get("content"), calls and json.dumps(calls, ensure_ascii=False)]
            env, end = (record[key].encode(errors="replace").decode() for key in ("env", "end"))
            searched = _folded("\n".join(dict.fromkeys(filter(None, said))))
            return step, group, env, None if reward is None else float(reward), end, searched
        except ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError:
            continue
    return None
