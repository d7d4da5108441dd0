"""Which of a table's first lines is its header. The columns that the run needs decide, and else the table's shape."""

import itertools
import re
from collections.abc import Sequence

from .columns import Columns, folded

Line = dict[str, list[str]]
"""A line's cells under each delimiter that the file may have."""

_USUAL = {"prompt", "question", "problem", "answer", "solution", "completion", "messages", "chosen", "rejected", "id"}
_NAME = re.compile(r"[^\W\d][^\n]{0,63}|#")


def find_header(lines: Sequence[Line], columns: Columns) -> tuple[int, str] | None:
    """The header's place among `lines`, and its delimiter. None if all are blank.

    The rows below are little evidence, since prompts are full of commas and semicolons.
    """
    filled = [(at, *_widest(line)) for at, line in enumerate(lines) if _widest(line)[1]]
    if named := find_named(lines, columns):
        return named
    for (at, delimiter, cells), (below, _, next_cells) in itertools.pairwise(filled):
        if not _is_title(cells, next_cells, spaced=below > at + 1):
            return at, delimiter
    return filled[-1][:2] if filled else None


def find_named(lines: Sequence[Line], columns: Columns) -> tuple[int, str] | None:
    """The first line with the most of the run's columns. A line with only one must not be a row of a table above it."""
    question, wanted = set(map(folded, columns.question)), set(map(folded, columns.names))
    best, found = (False, 0, False), None
    for at, line in enumerate(lines):
        for delimiter, cells in line.items():
            names = {folded(cell) for cell in cells if 0 < len(cell) < 100}
            score = bool(names & question), len(names & (wanted | _USUAL)), len(names) > 1
            # "question,answer" may also be a row in a list of word pairs, where a line above is as wide.
            widths = [len(_filled(above[delimiter])) for above in lines[:at]]
            starts_table = not at or not widths[-1] or max(widths) < len(_filled(cells))
            if score > best and (len(names & wanted) > 1 or (starts_table and (score[0] or score[1] > 1))):
                best, found = score, (at, delimiter)
    return found


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _widest(line: Line) -> tuple[str, list[str]]:
    """The delimiter that gives the most cells with something in them, and those cells."""
    filled = {delimiter: _filled(cells) for delimiter, cells in line.items()}
    delimiter = max(line, key=lambda each: (len(filled[each]), len(line[each])))
    has_content = re.search(r"[^\s,;|]", "".join(filled[delimiter]))
    return delimiter, filled[delimiter] if has_content else []


def _is_title(cells: list[str], below: list[str], spaced: bool) -> bool:
    """Whether a line stands above the table. `below` is the next that is not blank; `spaced` says one was between."""
    first = cells[0].strip()
    is_lone = len(cells) == 1 or _is_prose(cells)
    if first.startswith(("sep=", "```")) or (first.endswith(":") and not cells[-1].strip().endswith(":")):
        return True
    if is_lone and (re.match(r"# \w|[\w ]+: \S", first) or (spaced and " " in first)):
        return True
    if re.fullmatch(r"[a-z_]+", first) and is_lone and not spaced:
        return False
    are_names = all(_NAME.fullmatch(cell.strip()) for cell in below) and not _is_prose(below)
    return are_names and len(below) > (1 if is_lone else len(cells)) and (is_lone or spaced)


def _is_prose(cells: list[str]) -> bool:
    """Whether these are the parts of a sentence that has commas."""
    return len(cells) > 1 and all(cell[0] == " " for cell in cells[1:]) and any(" " in cell.strip() for cell in cells)
