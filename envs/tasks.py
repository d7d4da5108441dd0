"""Task files, as sequences of rows. Rows arrive as they were written: uneven keys, nesting and all."""

import codecs
import csv
import io
import itertools
import json
import os
import random
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .columns import Columns
from .errors import UsageError
from .loading import require
from .rows import Rows

_MOST_HELD_OUT = 256
_HEAD = 10
"""The lines of a table that are searched for its header."""


def load_tasks(source: Any, columns: Columns | None = None, max_size: int = 8_000_000) -> Sequence[Any]:
    """The rows of a JSONL, JSON, CSV, TSV or Parquet file, a `datasets` object, a data frame or a list."""
    rows = _read(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else as_given(source)
    if not len(rows):
        raise UsageError(f"{source if isinstance(source, str | os.PathLike) else 'tasks'} has no rows")
    return rows


def hold_out(tasks: Sequence[Any], fraction: float) -> tuple[Sequence[Any], Sequence[Any]]:
    """The rows to train on and those to evaluate on. The cut is the same for every seed, so that runs compare."""
    held = sorted(random.Random(0).sample(range(len(tasks)), min(_MOST_HELD_OUT, int(len(tasks) * fraction))))
    kept_before = [index - count for count, index in enumerate(held)]
    kept = Rows(len(tasks) - len(held), lambda at: tasks[at + bisect_right(kept_before, at)])
    return kept, Rows(len(held), lambda at: tasks[held[at]])


def as_given(source: Any) -> Sequence[Any]:
    if isinstance(source, Mapping):
        raise UsageError(f"tasks must be rows, not a dict of {', '.join(map(str, source))}: pick one split")
    if isinstance(source, Sequence):
        return source
    if hasattr(source, "iloc"):
        return source.to_dict("records")
    if hasattr(source, "__len__") and hasattr(source, "__getitem__"):
        return Rows(len(source), source.__getitem__)
    if isinstance(source, Iterable):
        return list(source)
    raise UsageError(f"tasks must be a file or a sequence of rows, not {type(source).__name__}")


def _read(path: Path) -> Sequence[Any]:
    readers = {
        ".jsonl": _jsonl,
        ".ndjson": _jsonl,
        ".json": _json,
        ".csv": _table,
        ".tsv": _table,
        ".parquet": _parquet,
    }
    if not path.is_file():
        raise UsageError(f"there is no task file {path}")
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path}: a task file ends in one of {', '.join(readers)}")
    try:
        return readers[path.suffix.lower()](path)
    except RecursionError:
        raise UsageError(f"{path} holds JSON that is nested too deeply") from None


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without byte-order mark."""
    try:
        return codecs.decode(path.read_bytes(), "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _jsonl(path: Path) -> Sequence[Any]:
    text = read_text(path)
    return _json_list(path, text) if text[:100].lstrip().startswith("[") else _json_lines(path, text)


def _json_lines(path: Path, text: str) -> Sequence[Any]:
    lines, decode = [], json.JSONDecoder().decode
    # Every line is checked now: a bad one must not stop a run hours in.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line and not line.isspace():
            try:
                row = decode(line)
            except json.JSONDecodeError as error:
                raise UsageError(
                    f"{path}, line {number}, column {error.colno}: {error.msg}; each line must be one JSON object"
                ) from None
            if not isinstance(row, dict | str):
                raise UsageError(
                    f"{path}, line {number}: each line must be one JSON object, not a {type(row).__name__}"
                )
            lines.append(line)
    return Rows(len(lines), lambda at: decode(lines[at]))


def _json(path: Path) -> Sequence[Any]:
    return _json_list(path, read_text(path))


def _json_list(path: Path, text: str) -> Sequence[Any]:
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # `datasets` writes JSON lines under this suffix.
            return _json_lines(path, text)
        raise UsageError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}") from None
    if not isinstance(rows, list):
        raise UsageError(f"{path} must hold a list of tasks, not one {type(rows).__name__}")
    return rows


def _parquet(path: Path) -> Sequence[Any]:
    try:
        table = require("pyarrow.parquet", "parquet").read_table(path)
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is not a Parquet file: {error}") from None
    return Rows(len(table), lambda at: table.slice(at, 1).to_pylist()[0])


def _table(path: Path) -> Sequence[Any]:
    """A table's rows as dicts of strings, so that `007` stays `007`. Titles above the header are skipped."""
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    file = io.StringIO(text, newline="")
    head = list(itertools.islice(file, _HEAD))
    titles, delimiter = _find_header(head, "\t," if path.suffix == ".tsv" else ",;\t|")
    file.seek(0)
    spaced = f"{delimiter} " in "".join(head[titles : titles + 1])  # Then it was typed, with a space after each.
    reader = csv.reader(itertools.islice(file, titles, None), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    rows: list[tuple[str, ...]] = []
    line = titles + 1
    try:
        names = _names(next(reader, []), f"{path}, line {line}")
        line = titles + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)):
                if len(cells) != len(names) and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
                    raise UsageError(
                        f"{path}, line {line}: {len(cells)} cells under a header of {len(names)} ({', '.join(names)}); "
                        f"each row needs them all, and a cell that holds {delimiter!r} must be in double quotes"
                    )
                rows.append(tuple(cells))
            line = titles + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: {error}; check the double quotes") from None
    return Rows(len(rows), lambda at: dict(zip(names, rows[at], strict=False)))


def _find_header(lines: list[str], delimiters: str) -> tuple[int, str]:
    """The number of lines above the first that reads as column names, and its delimiter.

    The rows below are no evidence: prompts are full of commas and semicolons.
    """
    splits = []
    for number, line in enumerate(lines):
        tried = {
            each: [cell for cell in next(csv.reader([line], delimiter=each), []) if cell.strip()] for each in delimiters
        }
        delimiter = max(delimiters, key=lambda each: (len(tried[each]), line.count(each)))
        if cells := tried[delimiter]:
            splits.append((number, delimiter))
            is_prose = all(cell[0] == " " for cell in cells[1:]) and any(" " in cell.strip() for cell in cells)
            are_names = all(re.fullmatch(r"[^\W\d][^?\n]{0,63}|#", cell.strip()) for cell in cells)
            if are_names and not is_prose and (len(cells) > 1 or re.fullmatch(r"[a-z_]+", cells[0].strip())):
                return splits[-1]
    return splits[0] if splits else (0, delimiters[0])


def _names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"{where}: the header has {count} columns named {name!r}")
    return names
