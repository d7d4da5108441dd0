"""From a file's bytes to text: UTF-8, UTF-16 with its byte-order mark, or Windows-1252."""

import math
import re
from pathlib import Path

import charset_normalizer

from ...support.errors import UsageError

_NOT_WESTERN = re.compile(rb"[\xc0-\xff][\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]|\xe2\x80")
"""What other scripts, and UTF-8 with a damaged byte, hold and Western text in Windows-1252 does not."""


def decoded(path: Path) -> charset_normalizer.CharsetMatch:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    # With one character as its sample, the library takes the first encoding that fits, however odd the text looks.
    match = charset_normalizer.from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None or (match.encoding == "cp1252" and _NOT_WESTERN.search(content)):
        line = content.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    return match


def read_text(path: Path) -> str:
    """A file's text, without byte-order mark."""
    return str(decoded(path))
