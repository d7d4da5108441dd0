"""Task files as people save them."""

import csv
import io
import json

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turngym.envs import EnvPool, TaskEnv, ToolEnv, UsageError, load_tasks

ROWS = [{"prompt": "Café, or tea; which?", "answer": "007"}, {"prompt": 'Say "hi"\ntwice', "answer": ""}]
CSV = 'prompt,answer\n"Café, or tea; which?",007\n"Say ""hi""\ntwice",\n'
SEMICOLONS = 'prompt;answer\n"Café, or tea; which?";007\n"Say ""hi""\ntwice";\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def loaded(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(load_tasks(folder / name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.encode("cp1252")),
        ("a.tsv", SEMICOLONS.replace('";', '"\t').replace("t;", "t\t").encode("utf-16")),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.jsonl", JSONL.replace('"prompt"', '"Prompt"')),
        ("a.CSV", "\ufeff" + CSV),
        ("a.csv", CSV.replace("r\n", "r\r\n").replace("7\n", "7\r\n")),
        ("a.csv", "\n" + CSV.replace("7\n", "7\n\n,\n") + " \n"),
        ("a.csv", SEMICOLONS),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.csv", "My tasks\n\n" + CSV),
        ("a.csv", "My tasks,\n,\n" + CSV),
        ("a.csv", "My tasks, second try\n" + SEMICOLONS),
        ("a.csv", "My tasks, second try\n\n" + CSV),
        ("a.csv", CSV.replace("prompt,answer", " prompt , answer,").replace("7\n", "7,\n")),
        ("a.tsv", 'prompt\tanswer\nCafé, or tea; which?\t007\n"Say ""hi""\ntwice"\t\n'),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\r\n" + JSONL.replace("}\n", "}\r\n \r\n")),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.json", JSONL),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.csv", CSV.replace("t,a", "t, a").replace(",007", ", 007")),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name, content):
    assert loaded(tmp_path, name, content) == ROWS


def test_a_single_column_keeps_its_commas_and_semicolons(tmp_path):
    rows = loaded(tmp_path, "a.csv", 'prompt\nthis; that\nup; down\n"a, b"\n')
    assert rows == [{"prompt": "this; that"}, {"prompt": "up; down"}, {"prompt": "a, b"}]


def test_a_mostly_empty_column_is_kept(tmp_path):
    assert loaded(tmp_path, "a.csv", "prompt,note\na,\nb,\nc,\n") == [{"prompt": p, "note": ""} for p in "abc"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": \n', "line 4, column 12"),
        ("a.jsonl", JSONL + "[1]", "line 3: each line must be one JSON object"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", '[\n{"a": 1},\n]', "line 2, column 9: Illegal trailing comma"),
        ("a.json", '{"train": []}', "a list of tasks"),
        ("a.csv", CSV + "What is 1,000 + 1?,1001\n", "line 5: 3 cells under a header of 2"),
        ("a.csv", "prompt,answer\na,b,c\nd,e,f\ng,h,i\n", "line 2: 3 cells under a header of 2"),
        ("a.csv", CSV + 'a,"never closed\nb,c\n', "line 5: unexpected end of data"),
        ("a.csv", "prompt,answer\nСколько?,4\n".encode("cp1251"), "line 2: this is not UTF-8"),
        ("a.csv", CSV.encode() + b"\xe9,1\n", "line 5: this is not UTF-8"),
        ("a.csv", "prompt,answer\na,b\n".encode("utf-16-le"), "line 1: .* UTF-16 without its mark"),
        ("a.jsonl", JSONL + '{"answer": ' + "9" * 5000 + "}", "line 3: a number has over 4,300 digits"),
        ("a.json", '[{},\n{"answer": ' + "9" * 5000 + "}]", "line 2: a number has over 4,300 digits"),
        ("a.csv", "a,a\n1,2\n", "2 columns named 'a'"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.parquet", "text", "not a Parquet file"),
        ("a.xlsx", "", "cannot be read as a workbook"),
        ("a.docx", "", "ends in one of"),
    ],
)
def test_a_bad_file_gives_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        loaded(tmp_path, name, content)


def test_rows_keep_uneven_keys_nesting_and_numpy_values(tmp_path):
    rows = [{"a": {"b": [1, 2.0, None]}, "text": "one\u2028line"}, {"c": 2**70}, {"a": "now a string"}]
    assert loaded(tmp_path, "a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)) == rows
    array = np.arange(2)
    assert load_tasks({"x": array} for _ in range(2))[1]["x"] is array


def test_parquet_datasets_and_data_frames_give_the_same_rows(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": str(n)}], "answer": n} for n in range(3)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=2)
    dataset = datasets.Dataset.from_list(rows)
    assert list(load_tasks(tmp_path / "a.parquet")) == list(load_tasks(dataset)) == rows
    assert [row["answer"] for row in load_tasks(dataset.to_pandas())] == [0, 1, 2]
    with pytest.raises(UsageError, match="pick one split"):
        load_tasks(datasets.DatasetDict(train=dataset))


CELL = st.text(st.sampled_from("ab ,;|\t\"\n\r'é"), max_size=6)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(CELL, CELL, CELL), min_size=1, max_size=6), st.integers(2, 3), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, cells, width, delimiter):
    names, text = ["prompt", "answer", "note"][:width], io.StringIO()
    rows = [("q" + first, *rest)[:width] for first, *rest in cells]
    csv.writer(text, delimiter=delimiter).writerows([names, *rows])
    expected = [dict(zip(names, row, strict=True)) for row in rows]
    assert loaded(tmp_path_factory.getbasetemp(), "written.csv", text.getvalue()) == expected


@pytest.mark.parametrize(
    ("row", "arguments", "cause"),
    [
        ({"question": "Two?", "answer": 2}, {}, "has no 'prompt'"),
        ({"prompt": 2, "answer": 2}, {}, "must be text"),
        ({"prompt": "Two?"}, {}, "has no 'answer'"),
        ({"prompt": "Two?", "answer": "two"}, {"reward": "number"}, "not a number"),
        ({"answer": 2}, {"prompt": "Solve: {prompt}"}, "does not fit"),
    ],
)
@pytest.mark.parametrize(("env", "fixed"), [(TaskEnv, {}), (ToolEnv, {"tools": []})])
def test_a_row_that_could_not_be_played_is_refused_before_any_is(env, fixed, row, arguments, cause):
    rows = [{"prompt": "One?", "answer": 1}] * 500 + [row]
    pool = EnvPool(env, fixed | arguments)
    pool.check_tasks(rows[:-1])
    with pytest.raises(UsageError, match=f"row 501 .*{cause}"):
        pool.check_tasks(rows)
    with pytest.raises(UsageError, match=f"row 501 .*{cause}"):
        EnvPool([{"env": env, "env_args": fixed | arguments, "tasks": rows}])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_file_that_is_nested_too_deeply_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"a":' * 100_000)
    with pytest.raises(UsageError, match="nested too deeply"):
        load_tasks(tmp_path / name)
