"""What `push_to_store` was given, in the form that a checkpoint holds: a line of JSON for each call."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...envs import to_json
from ...interactions import Episode
from ...interactions.files import to_line
from ..run.folder import write_whole

_FILE = "buffer/pushed.jsonl"


class Push(NamedTuple):
    rows: Sequence[Any]
    line: str

    @classmethod
    def of(cls, rows: Sequence[Any]) -> Push:
        return cls(rows, f"[{','.join(to_line(row) if isinstance(row, Episode) else to_json(row) for row in rows)}]")


class Pushes:
    """A script that resumes a run makes its pushes again. Each that the checkpoint brought back counts only once."""

    def __init__(self) -> None:
        self.held: list[Push] = []
        """It is replaced and never changed, so that a step that is cut short can put it back."""
        self.restored: list[str] = []
        """Those of a checkpoint that the script has not made again. The first step ends the wait for them."""

    def is_repeat(self, push: Push) -> bool:
        if repeats := push.line in self.restored:
            self.restored.remove(push.line)
        return repeats

    def save(self, folder: Path) -> None:
        if self.held:
            (folder / _FILE).parent.mkdir(exist_ok=True)
            write_whole(folder / _FILE, "".join(push.line + "\n" for push in self.held))

    def missing(self, folder: Path) -> Iterator[Push]:
        """The pushes of a checkpoint that are not held already, with their rows as JSON gives them."""
        held = [push.line for push in self.held]
        for line in (folder / _FILE).read_text().splitlines() if (folder / _FILE).exists() else ():
            if line in held:
                held.remove(line)
            else:
                self.restored.append(line)
                yield Push(json.loads(line), line)
