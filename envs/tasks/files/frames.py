"""Rows from Parquet, `datasets` and data frames, as they were before they were put in columns.

A column gives every row every key, at any depth, and fills the gaps with nulls. pandas also turns lists into arrays,
and integers beside a gap into floats. A null is kept only where it cannot be such a gap.
"""

import contextlib
import functools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...support.errors import UsageError
from ...support.loading import require
from ...support.values import is_gap
from .rows import RowRules, Rows

_BATCH = 1024
Restore = Callable[[Any], Any]


def frame_reader(source: Any) -> Callable[[Any, RowRules], Rows] | None:
    """What reads `source`, if it keeps its rows in columns. That is told without importing any of the libraries."""
    readers = {"pandas": _from_pandas, "pyarrow": _from_arrow, "datasets": _from_dataset}
    if type(source).__name__ == "IterableDataset" and source.features is not None:
        return _from_stream
    libraries = (kind.__module__.partition(".")[0] for kind in type(source).__mro__)
    is_table = hasattr(source, "shape") and not isinstance(source, dict)
    return next((readers[name] for name in libraries if name in readers and is_table), None)


def read_parquet(path: Path, rules: RowRules) -> Rows:
    parquet = require("pyarrow.parquet", "parquet")
    try:
        table = parquet.read_table(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is not a Parquet file: {error}") from None
    return _from_arrow(table, rules)


def _from_arrow(table: Any, rules: RowRules) -> Rows:
    for at, name in enumerate(table.column_names) if table.schema.pandas_metadata else ():
        if str(table[at].type) == "double" and table[at].null_count:  # pandas makes floats of integers beside a gap.
            with contextlib.suppress(ValueError):  # Arrow refuses to cast a fraction.
                table = table.set_column(at, name, table[at].cast("int64"))
    restore = _struct_restorer(table.schema, decodes=True)
    batches = [table.slice(start, _BATCH) for start in range(0, len(table), _BATCH)]

    def rows_of(*parts: Any) -> Iterator[Any]:
        return (restore(row) for part in parts for row in part.to_pylist(maps_as_pydicts="lossy"))

    rows = Rows(len(table), lambda at: next(rows_of(table.slice(at, 1))), lambda: rows_of(*batches))
    return _checked(rows, batches, rules)


def _from_stream(dataset: Any, rules: RowRules) -> Rows:
    return rules.checked([*map(_struct_restorer(dataset.features.arrow_schema, False), dataset.with_format(None))])


def _from_dataset(dataset: Any, rules: RowRules) -> Rows:
    if dataset.format["type"] == "custom":  # Its transform makes the rows.
        return Rows(len(dataset), lambda at: rules.check(dataset[at], at + 1))
    plain = dataset.with_format(None, dataset.format["columns"])
    restore = _struct_restorer(dataset.features.arrow_schema, decodes=False)
    rows = Rows(len(plain), lambda at: restore(plain[at]), lambda: map(restore, plain))
    return _checked(rows, plain.with_format("arrow", dataset.format["columns"]).iter(_BATCH), rules)


def _checked(rows: Rows, batches: Iterable[Any], rules: RowRules) -> Rows:
    """Only rows that a batch's size or columns put in doubt are built. Arrow has a limit of its own on depth."""
    for number, batch in enumerate(batches):
        images = rules.refused.intersection(batch.column_names)
        for at in range(len(batch)) if images or batch.nbytes > rules.max_size else ():
            rules.check({name: batch[name][at].as_py() for name in images}, number * _BATCH + at + 1)
            if batch.slice(at, 1).nbytes > rules.max_size:
                rules.check(rows[number * _BATCH + at], number * _BATCH + at + 1)
    return rows


def _restorer(kind: Any, decodes: bool) -> Restore | None:
    """What restores a value of this Arrow type; None if nothing need be done. `decodes` is for columns of JSON."""
    types = require("pyarrow", "parquet").types
    if types.is_struct(kind):
        return _struct_restorer(kind, decodes)
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads if decodes else None
    if types.is_map(kind) or not hasattr(kind, "value_field") or not (inner := _restorer(kind.value_type, decodes)):
        return None
    return lambda items: [item if item is None else inner(item) for item in items]


def _struct_restorer(fields: Iterable[Any], decodes: bool) -> Restore:
    inner = {field.name: _restorer(field.type, decodes) for field in fields}
    always_null = {field.name for field in fields if str(field.type) == "null"}

    def restore(record: Any) -> Any:
        if not isinstance(record, dict):  # `datasets` decodes an image or a sound.
            return record
        return {
            key: value if value is None or not (step := inner.get(key)) else step(value)
            for key, value in record.items()
            if value is not None or key in always_null
        }

    return restore


class _Place:
    """All the values that a data frame has under one path of keys."""

    def __init__(self) -> None:
        self.records = 0
        self.keys: Counter[Any] = Counter()
        self.below: dict[Any, _Place] = defaultdict(_Place)
        self.has_gap = self.has_value = self.has_fraction = False

    def add(self, value: Any) -> None:
        if is_gap(value):
            self.has_gap = True
            return
        self.has_value = True
        if isinstance(value, dict):
            self.records += 1
            self.keys.update(value.keys())
            for key, item in value.items():
                self.below[key].add(item)
        elif _is_list(value):
            for item in value:
                self.below[list].add(item)
        elif isinstance(value, float) and not value.is_integer():
            self.has_fraction = True

    @functools.cached_property
    def is_padded(self) -> bool:
        """Whether every record here has the same keys, as those in a column do."""
        return all(count == self.records for count in self.keys.values())

    def restored(self, value: Any, in_gaps: bool = False) -> Any:
        """`in_gaps` says that a record above is missing in some row, which leaves a gap in each of its fields."""
        if isinstance(value, dict):
            return {
                key: self.below[key].restored(item, self.is_padded and (in_gaps or self.below[key].has_gap))
                for key, item in value.items()
                if not (is_gap(item) and self.is_padded and (item is not None or self.below[key].has_value))
            }
        if _is_list(value):
            return [self.below[list].restored(item) for item in (value if isinstance(value, list) else value.tolist())]
        return int(value) if in_gaps and isinstance(value, float) and not self.has_fraction else value


def _is_list(value: Any) -> bool:
    """An array that Arrow made of a list holds objects, or is a view of its column. The user's own is neither."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and (value.dtype == object or not value.flags.owndata)
    return isinstance(value, list)


def _from_pandas(frame: Any, rules: RowRules) -> Rows:
    rows, top = frame.to_dict("records") if frame.ndim == 2 else frame.tolist(), _Place()
    for number, row in enumerate(rows, 1):
        try:
            top.add(row)
        except RecursionError:
            raise rules.too_deep(number, "row") from None
    return rules.checked([*map(top.restored, rows)])
