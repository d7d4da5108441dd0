"""Numbers in a table's cells, whose decimal mark may be a point or a comma. A column's cells decide which together."""

import re
from collections.abc import Callable, Sequence

_Error = Callable[[int, str], Exception]
_GAPS = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_SIGN, _END = r"[-+\N{MINUS SIGN}]?[$€£]?\s?", r"(?:[eE][-+]?\d+)?\s?[%$€£]?"
_NUMBER = re.compile(rf"\s*({_SIGN})([.,]?\d(?:[\d.,{_GAPS}]*\d)?)({_END})\s*")
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}(?:[{group}{_GAPS}]\d{{3}})+)(?:[{mark}](\d+))?")
    for mark, group in (".,", ",.")
}
_LONGEST = 100
_FRACTION = re.compile(r"\s*(?:-?\d+/\d+\s*)?")


def value_of(cell: str, mark: str) -> float | None:
    """The number in a cell, if it holds one with this decimal mark."""
    plain = _plain(cell, mark)
    found = plain and re.search(r"\d*\.?\d+(?:[eE][-+]?\d+)?", plain)
    return float(found[0]) * (-1 if plain[0] == "-" else 1) if plain and found else None


def with_points(cells: Sequence[str], delimiter: str, certain: bool, error: _Error) -> dict[int, str]:
    """The cells that change when a column's numbers are written with a decimal point, by their places.

    Unless the column is `certain` to hold numbers, `1,2` may be a list. It is then a number only where spreadsheets
    write one so, between semicolons, and if every cell is a number.
    """
    are_numbers = (c.isdigit() or _plain(c, ".") or _plain(c, ",") or _FRACTION.fullmatch(c) for c in cells)
    if not certain and (delimiter != ";" or not all(are_numbers)):
        return {}
    only: dict[str, int] = {}
    readings = {}
    for at, cell in enumerate(cells):
        if not cell.isdigit():
            point, comma = readings[at] = _plain(cell, "."), _plain(cell, ",")
            if (point is None) != (comma is None):
                only.setdefault("." if comma is None else ",", at)
    if len(only) == 2:
        if not certain:
            return {}
        first, second = sorted(only.values())
        cause = f"{cells[second]!r} and {cells[first]!r} above it have different decimal marks"
        raise error(second, f"{cause}; write all of the column's numbers one way")
    for at, (point, comma) in readings.items() if not only and delimiter == ";" else ():
        if point != comma:
            cause = f"between semicolons, {cells[at]!r} could be {point} or {comma}"
            raise error(at, f"{cause}; write it without a thousands mark, or with a fourth decimal")
    if "," in only:
        return {at: comma for at, (_, comma) in readings.items() if comma}
    return {at: point for at, (point, _) in readings.items() if point and certain}


def _plain(cell: str, mark: str) -> str | None:
    """The cell with a decimal point and no thousands marks; None if it is no number with this `mark`."""
    parts = len(cell) <= _LONGEST and _NUMBER.fullmatch(cell)
    if not parts or not (digits := _DIGITS[mark].fullmatch(parts[2])):
        return None
    sign = parts[1].replace("\N{MINUS SIGN}", "-")
    return sign + re.sub(r"\D", "", digits[1]) + (f".{digits[2]}" if digits[2] else "") + parts[3]
