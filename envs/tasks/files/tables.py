"""CSV, TSV and workbooks as people save them. Cells are strings, so that `007` stays `007`.

Titles above the header, a header that is repeated, totals and notes below the table are not rows.
"""

import csv
import datetime
import itertools
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...support.errors import UsageError
from .columns import folded
from .decimals import value_of, with_points
from .decoding import decoded
from .headers import Line, find_header, find_named
from .rows import RowRules, Rows

_HEAD = 50
"""The lines of a table that are searched for its header."""
_TOTAL = r"(?=[GSTgst合])(?i:(?:grand |sub-?)?total[se]?|sum(?:me)?|gesamt|totaal|合计|合計)(?: \(\d+ \w+\))?"
_LABEL, _LABEL_AND_FIGURES = re.compile(rf"\s*{_TOTAL}:?\s*"), re.compile(rf"[\W\dE]*+{_TOTAL}[\W\dE]*+")
_ERRORS = frozenset({"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"})
_NOTE = re.compile(r"(?i)(sources?|notes?|exported|generated|created|printed|(last )?updated)\b|[*#©†]")
Record = tuple[int, list[str]]
"""The number of its first line, and its cells."""


def read_delimited(path: Path, rules: RowRules) -> Sequence[Any]:
    encoding = decoded(path).encoding.replace("utf_8", "utf_8_sig")
    csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
    with path.open(encoding=encoding, newline="") as file:
        head = list(itertools.islice(file, _HEAD))
        delimiters = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t|"
        split = {each: _split(head, each) for each in delimiters}
        lines = [{each: split[each].get(at, []) for each in delimiters} for at in range(len(head))]
        if (found := find_header(lines, rules.columns)) is None:
            return ()
        at, delimiter = found
        if "\0" in head[at]:
            raise rules.error(at + 1, "line", "this is not text, or is UTF-16 without its mark; save it as UTF-8 CSV")
        if folded(head[at].replace('"', "")) in map(folded, rules.columns.question):
            delimiter = "\x1f"  # The question is the only column, so a comma in a line is part of it.
        records = _records(itertools.chain(head[at:], file), at + 1, delimiter, f"{delimiter} " in head[at], rules)
        return _Table(records, delimiter, rules, "line").rows()


def _split(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """The cells of each record, by the place of its first line. A line within a quoted cell has none."""
    reader, found, at = csv.reader((line[:100_000] for line in lines), delimiter=delimiter), {}, 0
    for cells in reader:
        found[at], at = [cell.replace('"', "") for cell in cells], reader.line_num
    return found


def _records(lines: Iterable[str], first: int, delimiter: str, spaced: bool, rules: RowRules) -> Iterator[Record]:
    """`spaced` is for a table that was typed with a space after each delimiter."""
    last = ""
    watched = ((last := line) for line in lines)
    reader = csv.reader(watched, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        number = first + reader.line_num
        try:
            for cells in reader:
                yield number, cells
                number = first + reader.line_num
            return
        except csv.Error as error:
            # A cell such as `"Hamlet" has five acts` begins with a quotation, and was never put in quotes.
            cells = last.rstrip("\r\n").split(delimiter)
            is_quoted = any(cell.count('"') % 2 or re.fullmatch(r'\s*".*"\s*', cell) for cell in cells)
            if is_quoted or first + reader.line_num > number + 1:
                raise rules.error(number, "line", f"{error}; check the double quotes") from None
            yield number, [cell.lstrip(" ") if spaced else cell for cell in cells]


def read_workbook(path: Path, rules: RowRules) -> Sequence[Any]:
    """The one visible sheet that has the run's columns, or else the one that is not empty."""
    import python_calamine

    try:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            shown = [each for each in book.sheets_metadata if each.visible == python_calamine.SheetVisibleEnum.Visible]
            sheets = {each.name: book.get_sheet_by_name(each.name, load_merged_cells=False) for each in shown}
    except (python_calamine.CalamineError, OSError) as error:
        raise UsageError(f"{path} cannot be read as a workbook: {error}") from None
    heads: dict[str, list[Line]] = {
        name: [{"": cells} for _, cells in itertools.islice(_sheet_records(sheet), _HEAD)]
        for name, sheet in sheets.items()
        if sheet.height
    }
    fitting = [name for name, head in heads.items() if find_named(head, rules.columns)] or list(heads)
    if len(fitting) > 1:
        raise UsageError(f"{path} has a table in each of the sheets {', '.join(fitting)}; hide all but one")
    if not fitting or (found := find_header(heads[name := fitting[0]], rules.columns)) is None:
        return ()
    records = itertools.islice(_sheet_records(sheets[name]), found[0], None)
    return _Table(records, "", replace(rules, name=f"{rules.name}, sheet {name}"), "row").rows()


def _sheet_records(sheet: Any) -> Iterator[Record]:
    for number, cells in enumerate(sheet.iter_rows(preserve_errors=True), 1):
        yield number, [*map(_as_text, cells)]


def _as_text(cell: Any) -> str:
    """A cell as a CSV file would have it. A spreadsheet keeps 15 digits, and the rest is rounding."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() and abs(cell) < 2**53 else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(getattr(cell, "value", cell))  # An error such as #N/A has a value.


class _Table:
    """The cells under a header, which is the first of `records`. Messages count in `unit`s: lines or rows."""

    def __init__(self, records: Iterator[Record], delimiter: str, rules: RowRules, unit: str) -> None:
        self.delimiter, self.rules, self.unit = delimiter, rules, unit
        number, header = next(records)
        self.names = [cell.strip() for cell in header]
        while self.names and not self.names[-1]:
            self.names.pop()
        for name, count in Counter(filter(None, self.names)).items():
            if count > 1:
                raise rules.error(number, unit, f"the header has {count} columns named {name!r}")
        spellings = rules.columns.spellings(self.names)
        self.keys = [spellings.get(name, name) for name in self.names]
        self.needed = [at for at, key in enumerate(self.keys) if key in rules.columns.names]
        self.cells: list[tuple[str, ...]] = []
        self.numbers = array("q")
        """Of the line where each row starts."""
        self._read(records)

    def rows(self) -> Rows:
        # A column with no name is left out if it is empty. The first other is called "", as an index of pandas is.
        cells, columns = self.cells, self.rules.columns
        unnamed = [at for at, name in enumerate(self.names) if not name and any(row[at].strip() for row in cells)]
        given = {at: f"column {at + 1}" if at > unnamed[0] else "" for at in unnamed}
        keys = {at: key or given[at] for at, key in enumerate(self.keys) if key or at in given}
        for column, key in keys.items():
            if key in self.rules.refused:
                for number, row in zip(self.numbers, cells, strict=True):
                    self.rules.check({key: row[column].strip()}, number, self.unit)
            if key in columns.answers + columns.numbers:
                written = [row[column] for row in cells]
                for at, cell in with_points(written, self.delimiter, key in columns.numbers, self._error).items():
                    cells[at] = (*cells[at][:column], cell, *cells[at][column + 1 :])
        return Rows(len(cells), lambda at: {key: cells[at][column] for column, key in keys.items()})

    def _error(self, at: int, cause: str) -> UsageError:
        return self.rules.error(self.numbers[at], self.unit, cause)

    def _read(self, records: Iterator[Record]) -> None:
        spelled = {each for name in self.names if name for each in (name, name.lower(), name.title(), name.upper())}
        spelled = {form.format(each) for each in spelled for form in ("{}", "\ufeff{}", "{} ")}
        width, most, may_be_total = len(self.names), self.rules.max_size, _LABEL_AND_FIGURES.fullmatch
        order, totals, notes, after_blank = None, {}, [], False
        for number, cells in records:
            text = "".join(cells)
            if len(text) > most:
                raise self.rules.too_large(number, self.unit)
            if not text or text.isspace() or text == "```":
                after_blank = True
            elif after_blank and self._is_note(cells):
                notes.append((number, cells))
            elif not spelled.isdisjoint(cells) and (repeated := self._as_header(cells)):
                order, notes, after_blank = repeated, [], False
            else:
                while notes:  # More of the table follows, so they were rows.
                    line, note = notes.pop(0)
                    self.cells.append(tuple(self._fitted(line, note, order)))
                    self.numbers.append(line)
                if may_be_total(text) and width > 1:
                    totals |= {len(self.cells): cell.strip() for cell in cells if _LABEL.fullmatch(cell)}
                if order or len(cells) != width or not _ERRORS.isdisjoint(cells):
                    cells = self._fitted(number, cells, order)
                self.cells.append(tuple(cells))
                self.numbers.append(number)
                after_blank = False
        self._drop_totals(totals)

    def _fitted(self, number: int, cells: list[str], order: list[int] | None) -> list[str]:
        """A cell for each column, in the order of the first header."""
        if len(cells) != (width := len(self.names)):
            # Some programs end a line at its last cell with something in it.
            least = max(self.needed) + 1 if self.needed and self.rules.columns.question else width
            if len(cells) < least or any(map(str.strip, cells[width:])):
                advice = f", and a cell that holds {self.delimiter!r} must be in double quotes" * bool(self.delimiter)
                cause = f"{len(cells)} cells under a header of {width} ({', '.join(self.names)})"
                raise self.rules.error(number, self.unit, f"{cause}; each row needs them all{advice}")
            cells = cells[:width] + [""] * (width - len(cells))
        cells = [cells[at] for at in order] if order else cells
        for column in self.needed:
            if cells[column] in _ERRORS:
                cause = f"its {self.names[column]!r} is the spreadsheet error {cells[column]}; mend the formula"
                raise self.rules.error(number, self.unit, cause)
        return cells

    def _is_note(self, cells: list[str]) -> bool:
        """Whether a line is one cell such as "Source: ...", where a row has several."""
        return len(self.names) > 1 and bool(_NOTE.match(cells[0])) and not "".join(cells[1:]).strip()

    def _as_header(self, cells: list[str]) -> list[int] | None:
        """If these are the column names again, as where files were joined: where each column now is."""
        names, again = [*map(folded, self.names)], [folded(cell.replace('"', "")) for cell in cells[: len(self.names)]]
        if sorted(again) != sorted(names) or (len(names) == 1 and not self.needed):  # A list of words may have "word".
            return None
        return [again.index(name) if name else at for at, name in enumerate(names)]

    def _drop_totals(self, labels: dict[int, str]) -> None:
        """Of the rows that hold only a label such as Total and figures, drop those that add up the rows above.

        A word list may have `sum`, and an operation may be called that, so the rest of the table must bear it out.
        """
        overall = {(column, mark): 0.0 for column in range(len(self.names)) for mark in ".,"}
        section, dropped = dict(overall), []
        for at, row in enumerate(self.cells[: max(labels, default=-1) + 1]):
            values = {key: value for key in overall if (value := value_of(row[key[0]], key[1]))}
            if label := labels.get(at):
                figures = {column for column, _ in values}
                sums = {key[0] for key, value in values.items() if _is_among(value, overall[key], section[key])}
                is_last, is_capitalised = at == len(self.cells) - 1, not label.islower()
                is_closing = is_last and is_capitalised and "total" in folded(label)
                may_be_total = "sub" in folded(label) or (at > 1 and (is_last or is_capitalised))
                if (sums or not figures) if is_closing else (may_be_total and sums and sums == figures):
                    section = dict.fromkeys(overall, 0.0)
                    dropped.append(at)
                    continue
                if is_closing:
                    cause = f"{', '.join(filter(None, row))} looks like a total, but is not the sum of the rows above"
                    raise self._error(at, f"{cause}; delete it, or move a real row up")
            for key, value in values.items():
                overall[key] += value
                section[key] += value
        for at in reversed(dropped):
            del self.cells[at], self.numbers[at]


def _is_among(shown: float, *totals: float) -> bool:
    """Up to the rounding with which a sheet shows it."""
    return any(math.isclose(shown, total, rel_tol=1e-4, abs_tol=0.005) for total in totals)
