"""Rows are the same from every kind of source, and are held to the same limits."""

import json

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turngym.envs import UsageError, load_tasks
from turngym.envs.tasks.files.columns import Columns

SHOWN = Columns(question=("prompt",))


def table(rows):
    return pyarrow.Table.from_struct_array(pyarrow.array(rows))


def written(file, write):
    write(file)
    return file


SOURCES = {
    "list": lambda rows, folder: rows,
    "json": lambda rows, folder: written(folder / "a.json", lambda file: file.write_text(json.dumps(rows))),
    "jsonl": lambda rows, folder: written(
        folder / "a.jsonl", lambda file: file.write_text("\n".join(map(json.dumps, rows)))
    ),
    "arrow": lambda rows, folder: table(rows),
    "parquet": lambda rows, folder: written(
        folder / "a.parquet", lambda file: pyarrow.parquet.write_table(table(rows), file)
    ),
    "parquet of pandas": lambda rows, folder: written(folder / "b.parquet", pandas.DataFrame(rows).to_parquet),
    "datasets": lambda rows, folder: datasets.Dataset(table(rows)),
    "datasets as numpy": lambda rows, folder: datasets.Dataset(table(rows)).with_format("numpy"),
    "datasets as a stream": lambda rows, folder: datasets.Dataset(table(rows)).to_iterable_dataset(),
    "frame": lambda rows, folder: pandas.DataFrame(rows),
    "frame of arrow": lambda rows, folder: table(rows).to_pandas(),
    "frame of nullable types": lambda rows, folder: pandas.DataFrame(rows).convert_dtypes(),
}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def spelled(rows):
    """Unlike ==, this tells 1 from 1.0 and a list from an array."""
    return json.dumps(list(rows), sort_keys=True)


def chat(name, **arguments):
    call = {"function": {"name": name, "arguments": arguments}}
    return {"prompt": [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [call]}]}


@every_source
def test_uneven_rows_come_back_as_they_were_written(source, tmp_path):
    rows = [
        chat("add", a=1, b=[1, 2], scale=2.0) | {"answer": 3, "weight": 1.0},
        chat("count", words="a b", deep={"n": 7}, scale=0.5) | {"hint": "", "weight": 2.5},
    ]
    loaded = load_tasks(source(rows, tmp_path))
    assert spelled(loaded) == spelled([loaded[0], loaded[-1]]) == spelled(rows)


def some(**keys):
    return st.fixed_dictionaries({"always": st.booleans()}, optional=keys)


LEAVES = {"n": st.integers(-99, 99), "x": st.sampled_from([0.5, -2.25]), "s": st.sampled_from(["", "a"])}
ROW = some(**LEAVES, items=st.lists(some(**LEAVES), max_size=2), inner=some(**LEAVES, ns=st.lists(st.integers(0, 9))))


@pytest.mark.parametrize("name", ["parquet", "datasets", "frame", "frame of arrow"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(rows=st.lists(ROW, min_size=1, max_size=4))
def test_any_uneven_rows_come_back(name, tmp_path_factory, rows):
    assert spelled(load_tasks(SOURCES[name](rows, tmp_path_factory.getbasetemp()))) == spelled(rows)


@every_source
def test_a_null_that_cannot_be_a_gap_is_kept(source, tmp_path):
    rows = [{"schema": {"default": None, "enum": ["a", None]}}] * 2
    assert list(load_tasks(source(rows, tmp_path))) == rows


def test_a_frames_own_arrays_and_nulls_are_kept():
    grid = np.arange(3)
    rows = [{"grid": grid, "options": {"a": None}}, {"grid": grid, "options": {"a": 1, "b": 2}}]
    first = load_tasks(pandas.DataFrame(rows))[0]
    assert first["grid"] is grid and first["options"] == {"a": None}


def test_columns_of_json_are_decoded(tmp_path):
    rows = [{"arguments": {"a": None}}, {"arguments": {"a": [1]}}]
    dataset = datasets.Dataset.from_list(rows, features=datasets.Features({"arguments": datasets.Json()}))
    dataset.to_parquet(tmp_path / "a.parquet")
    assert list(load_tasks(dataset)) == list(load_tasks(tmp_path / "a.parquet")) == rows


@every_source
def test_a_column_is_found_in_any_case(source, tmp_path):
    assert list(load_tasks(source([{"Prompt": "a", "Hint": "b"}], tmp_path), SHOWN)) == [{"prompt": "a", "Hint": "b"}]


@every_source
def test_an_image_is_refused_unless_the_users_own_code_reads_the_row(source, tmp_path):
    rows = [{"prompt": "a", "images": []}, {"prompt": "<image>What is it?", "images": ["cat.png"]}]
    with pytest.raises(UsageError, match="2: it has an image in 'images'"):
        load_tasks(source(rows, tmp_path), SHOWN)
    assert list(load_tasks(source(rows, tmp_path), Columns())) == rows


@every_source
def test_a_containers_image_is_no_picture(source, tmp_path):
    rows = [{"prompt": "a", "image": "python:3.12"}, {"prompt": "b", "image": "ghcr.io/me/task-1:latest"}]
    assert list(load_tasks(source(rows, tmp_path), SHOWN)) == rows


@every_source
def test_a_row_past_the_limit_on_size_is_refused(source, tmp_path):
    rows = [{"tests": ["x" * 400]}] * 1500 + [{"tests": ["x" * 600] * 2}]
    assert len(load_tasks(source(rows[:-1], tmp_path), max_size=1000)) == 1500
    with pytest.raises(UsageError, match="1501: a row may hold at most 1,000 characters"):
        load_tasks(source(rows, tmp_path), max_size=1000)


@pytest.mark.parametrize("name", ["list", "json", "jsonl", "frame"])
def test_a_row_past_the_limit_on_depth_is_refused(name, tmp_path):
    def nested(levels):
        return [{"a": "[{" * 200}, {"a": json.loads("[" * (levels - 1) + "1" + "]" * (levels - 1))}]

    assert list(load_tasks(SOURCES[name](nested(100), tmp_path))) == nested(100)
    with pytest.raises(UsageError, match=r"2: it is nested too deeply.*100 levels"):
        load_tasks(SOURCES[name](nested(101), tmp_path))


def test_a_row_that_holds_itself_is_refused():
    row = {}
    row["left"] = row["right"] = row
    with pytest.raises(UsageError, match="row 1"):
        load_tasks([row], max_size=10_000)
