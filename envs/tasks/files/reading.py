"""Task and data files, as sequences of rows. Rows arrive as they were written: uneven keys, nesting and all."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...support.errors import UsageError
from .columns import Columns
from .decoding import read_text
from .frames import frame_reader, read_parquet
from .rows import MAX_DEPTH, MAX_TASK_SIZE, RowRules, Rows
from .tables import read_delimited, read_workbook

_USUAL = Columns(answers=("answer",), others=("prompt",))
_decode = json.JSONDecoder().decode


def load_tasks(source: Any, columns: Columns = _USUAL, max_size: int = MAX_TASK_SIZE) -> Sequence[Any]:
    """The rows of a JSONL, JSON, CSV, TSV, Parquet or workbook file, a `datasets` object, a data frame or a list.

    `columns` are those that will be read, and are found however they are capitalised. A row of over `max_size`
    characters is refused.
    """
    is_file = isinstance(source, str | os.PathLike)
    rules = RowRules(str(source) if is_file else "the rows given", columns, max_size)
    rows = _read(Path(source).expanduser(), rules) if is_file else _adopt(source, rules)
    if not len(rows):
        raise UsageError(f"{source} has no rows" if is_file else "no rows were given")
    return _respelled(rows, columns)


def as_given(source: Any) -> Sequence[Any]:
    """The rows of a Python object, neither checked nor restored."""
    if isinstance(source, Mapping):
        raise UsageError(f"tasks must be rows, not a dict of {', '.join(map(str, source))}: pick one split")
    if isinstance(source, Sequence):
        return source
    if hasattr(source, "iloc"):
        return source.to_dict("records")
    if hasattr(source, "to_pylist"):
        return Rows(len(source), lambda at: source.slice(at, 1).to_pylist()[0])
    if hasattr(source, "__len__") and hasattr(source, "__getitem__"):
        return Rows(len(source), source.__getitem__)
    if isinstance(source, Iterable):
        return list(source)
    raise UsageError(f"tasks must be a file or a sequence of rows, not {type(source).__name__}")


def _adopt(source: Any, rules: RowRules) -> Sequence[Any]:
    if isinstance(source, Rows):  # Loaded before, though perhaps for other columns.
        rules.checked(source[:1])
        return source
    if reader := frame_reader(source):
        return reader(source, rules)
    if isinstance(rows := as_given(source), list | tuple):
        return rules.checked(rows)
    return Rows(len(rows), lambda at: rules.check(rows[at], at + 1))  # It may make each row when asked.


def _respelled(rows: Sequence[Any], columns: Columns) -> Sequence[Any]:
    if not (names := columns.spellings(first) if isinstance(first := rows[0], dict) else {}):
        return rows

    def renamed(row: Any) -> Any:
        return {names.get(key, key): value for key, value in row.items()} if isinstance(row, dict) else row

    return Rows(len(rows), lambda at: renamed(rows[at]), lambda: map(renamed, rows))


def _read(path: Path, rules: RowRules) -> Sequence[Any]:
    readers = {
        **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
        **dict.fromkeys((".csv", ".tsv"), read_delimited),
        ".parquet": read_parquet,
        **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
    }
    if not path.is_file():
        raise UsageError(f"there is no task file {path}")
    if path.suffix.lower() not in readers:
        raise UsageError(f"{path}: a task file ends in one of {', '.join(readers)}")
    return readers[path.suffix.lower()](path, rules)


def _json(path: Path, rules: RowRules) -> Sequence[Any]:
    """One list, or a row to a line. `datasets` writes lines under `.json` too."""
    text = read_text(path)
    has_lines = path.suffix.lower() != ".json" or re.match(r"\s*\S.*[}\"]\s*[\r\n]\ufeff?[{\"]", text)
    if has_lines and not text[:100].lstrip().startswith("["):
        return _json_lines(text, rules)
    if not isinstance(rows := _parsed(text, 1, rules), list):
        raise UsageError(f"{rules.name} must hold a list of tasks, not one {type(rows).__name__}")
    return rules.checked(rows)


def _json_lines(text: str, rules: RowRules) -> Sequence[Any]:
    lines, refused = [], rules.refused
    # Every line is checked now: a bad one must not stop a run hours in.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if (line := line.removeprefix("\ufeff")) and not line.isspace():  # Joined files each bring their mark.
            if not isinstance(row := _parsed(line, number, rules), dict | str):
                raise rules.error(number, "line", f"each line must be one JSON object, not a {type(row).__name__}")
            may_be_deep = len(line) > 2 * MAX_DEPTH and line.count("[") + line.count("{") > MAX_DEPTH
            if may_be_deep or len(line) > rules.max_size or not refused.isdisjoint(row):
                rules.check(row, number, "line")
            lines.append(line)
    return Rows(len(lines), lambda at: _decode(lines[at]), lambda: map(_decode, lines))


def _parsed(text: str, line: int, rules: RowRules) -> Any:
    """The value of JSON text that begins at this `line` of its file."""
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        where = f"{rules.name}, line {line + error.lineno - 1}, column {error.colno}"
        raise UsageError(f"{where}: {error.msg}; write one JSON object to a line, or one list of them") from None
    except ValueError:
        most = sys.get_int_max_str_digits()
        line += re.split(rf"(?<!\d)\d{{{most + 1}}}", text, maxsplit=1)[0].count("\n")
        raise rules.error(line, "line", f"a number has over {most:,} digits; put it in quotes") from None
    except RecursionError:
        raise rules.too_deep(line, "line") from None
