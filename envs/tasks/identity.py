"""When two rows are the same task, or ask the same question. Content decides, never a row's place in its file."""

import hashlib
import json
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from ..support.loading import name_of
from ..support.values import plain_json
from .files.columns import folded

_QUESTIONS = ("prompt", "question", "problem", "messages", "instruction", "query")
_LABELS = {"", "#", "id", "uid", "uuid", "idx", "index", "indexlevel0", "unnamed0", "source", "datasource", "split"}
"""Columns that say where a row came from, as `folded` spells them."""
_SAMPLE = 2000


def task_identity(task: Any) -> int:
    """64 bits that are equal for rows of equal content, whatever the order of their keys, and in any process."""
    return _digest(_spelled(task))


def question_identity(task: Any, columns: Sequence[str]) -> int:
    """As `task_identity`, of these columns' values only, and apart from case and spacing.

    A question is the same as text or as a message, and under any column name. With no columns, it is the whole row.
    """
    if (type(task) is dict or isinstance(task, Mapping)) and (values := [task[key] for key in columns if key in task]):
        text = "\0".join(map(_text, values))
    else:
        text = _text(task)
    return _digest(" ".join(unicodedata.normalize("NFC", text).casefold().split()))


def likely_question(rows: Sequence[Any]) -> tuple[str, ...]:
    """The columns that make up a question, for an environment that does not say which it reads.

    They are a column such as `prompt` if it tells most rows apart, or else all but labels such as `id`.
    """
    sample = [row for row in rows[:: len(rows) // _SAMPLE + 1] if isinstance(row, Mapping)]
    keys = sorted({key for row in sample for key in row if isinstance(key, str)})
    content = tuple(key for key in keys if folded(key) not in _LABELS)
    named = tuple(key for name in _QUESTIONS for key in keys if folded(key) == name)[:1]
    by_content, by_name = (len({question_identity(row, each) for row in sample}) for each in (content, named))
    if by_content < 2:
        return ()
    return named if named and by_name > 1 and 2 * by_name >= by_content else content


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(isinstance(item, Mapping) and "role" in item for item in value):
        return "\0".join(_text(item.get("content")) for item in value)
    return _spelled(value)


def _spelled(value: Any) -> str:
    return json.dumps(_ordered(value), ensure_ascii=False)


def _ordered(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _ordered(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [_ordered(item) for item in value]
    if type(value).__repr__ is object.__repr__:  # Its text would be an address in memory.
        return [name_of(value), _ordered(getattr(value, "__dict__", None))]
    return _ordered(plain_json(value))


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())
