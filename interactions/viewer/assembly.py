"""The page as one document, whose policy lets it run only its own script and reach only its own server."""

import base64
import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...envs import UsageError
from .reader import RunReader

_SCRIPTS = "uplot/uPlot.iife.min.js", "base.js", "curves.js", "list.js", "episode.js", "main.js"
_STYLES = "uplot/uPlot.min.css", "style.css"


def _read(*names: str) -> str:
    return "\n".join((Path(__file__).parent / "page" / name).read_text(encoding="utf-8") for name in names)


def assemble(data: Any = None) -> str:
    """With `data`, the page answers its own calls, and needs no server."""
    script = f"/* uPlot, below, is under this licence.\n\n{_read('uplot/LICENSE')} */\n{_read(*_SCRIPTS)}"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _read("page.html").format(
        digest=digest,
        connect="'none'" if data else "'self'",
        style=_read(*_STYLES),
        data=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),  # So that no text can end the element.
        script=script,
    )


def export(runs: Sequence[RunReader], most: int = 2000) -> str:
    """HTML with every curve, and about `most` episodes of each run: whole groups, spread evenly over its steps."""
    return assemble([run.refresh() | {"curves": run.curves(), "episodes": _sample(run, most)} for run in runs])


def _sample(run: RunReader, most: int) -> list[dict[str, Any]]:
    groups, episodes = run.index.groups(), []
    kept = min(len(groups), -(-most * len(groups) // max(1, sum(map(len, groups)))))
    for at in range(kept):
        for place in map(run.index.place, groups[at * (len(groups) - 1) // max(1, kept - 1)][:most]):
            with contextlib.suppress(UsageError):
                episodes.append(run.episode(*place) | {"tokens": run.tokens(*place)})
    return episodes
