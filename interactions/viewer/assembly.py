"""The page as one document, whose policy lets it run only its own script and reach only its own server."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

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
