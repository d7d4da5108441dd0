"""A table gives the rows of the clean file, however it was saved, or a message that names the cause."""

import datetime
import tracemalloc

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turngym.agents import ScriptedAgent
from turngym.envs import UsageError, load_tasks
from turngym.envs.tasks.files.columns import Columns
from turngym.rl import evaluate

SUMS = Columns(question=("prompt",), numbers=("answer",))
QUIZ = Columns(question=("prompt",), answers=("answer",))
UNKNOWN = Columns()
BODY = "Six sevens?,42\nOne and two?,3\n"
CLEAN = "prompt,answer\n" + BODY
ROWS = [{"prompt": "Six sevens?", "answer": "42"}, {"prompt": "One and two?", "answer": "3"}]


@pytest.fixture
def read(tmp_path):
    def rows(text, columns=SUMS, name="a.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return list(load_tasks(tmp_path / name, columns))

    return rows


@pytest.fixture
def book(tmp_path):
    def rows(hidden=(), **sheets):
        made = openpyxl.Workbook()
        for name, lines in sheets.items():
            sheet = made.create_sheet(name)
            sheet.sheet_state = "hidden" if name in hidden else "visible"
            for line in lines:
                sheet.append(line)
        made.save(tmp_path / "a.xlsx")
        return list(load_tasks(tmp_path / "a.xlsx", QUIZ))

    return rows


@pytest.mark.parametrize(
    "text",
    [
        "Prompt,ANSWER \n" + BODY,
        "tasks\n" + CLEAN,
        "Prompt\n" + CLEAN,
        "Author,Maria\nExported,2024-01-01\n" + CLEAN,
        "Inputs,Outputs\n" + CLEAN,
        "```csv\n" + CLEAN + "```\n",
        CLEAN.replace(",", ",,,"),
        CLEAN + "Total,45\n",
        CLEAN + "\nTOTAL:,45.00\n\nSource: the shop\n",
        CLEAN + "Total,\n",
        CLEAN + " Total ,45\n",
        CLEAN + "Total (2 rows),45\n",
        CLEAN + "sum,45\n",
        "prompt,answer\nSix sevens?,42\nSubtotal,42\nOne and two?,3\nSubtotal,3\nGrand Total,45\n",
        "answer,prompt\n42,Six sevens?\n3,One and two?\n45,Total\n",
        CLEAN + "prompt,answer\n",
        'prompt,answer\nSix sevens?,42\n\ufeff"Prompt","Answer"\nOne and two?,3\n',
        "prompt,answer\nSix sevens?,42\nanswer,prompt\n3,One and two?\n",
    ],
)
def test_what_stands_around_the_rows_is_not_a_row(read, text):
    assert read(text) == ROWS


@pytest.mark.parametrize(
    ("text", "first", "count"),
    [
        ("word,hint,checked?\napple,fruit,yes\npear,fruit,no\n", {"word": "apple"}, 2),
        ("country,capital,2024\nFrance,Paris,yes\nPeru,Lima,no\n", {"2024": "yes"}, 2),
        ("Word\napple\nanswer\nWord\n", {"Word": "apple"}, 3),
        ("Prompt,Secret\nGuess,apple\n", {"Prompt": "Guess"}, 1),
        ("word,hint\n\napple,fruit\n\npear,fruit\n", {"word": "apple"}, 2),
        ("word,length\ntotal,5\nsum,3\ncat,3\n", {"word": "total"}, 3),
        ("My words\n\nword\napple\n", {"word": "apple"}, 1),
        ("Words\nword,hint\napple,fruit\n", {"hint": "fruit"}, 1),
        ("Author:,Maria\n\nword,hint\napple,fruit\n", {"hint": "fruit"}, 1),
        ("Author,Maria\n\nword,hint,level\napple,fruit,1\n", {"hint": "fruit"}, 1),
        ("word,opposite\nup,down\nquestion,answer\nhot,cold\n", {"word": "up"}, 3),
        ("# of moves,board\n3,xo\n", {"board": "xo"}, 1),
        ("Word:,Hint:\napple,fruit\n", {"Word:": "apple"}, 1),
        ("word,length\na,1\nto,2\nsum,3\ncat,3\n", {"word": "a"}, 4),
        ("word,level\ncat,1\nTotal,1\ndog,2\n", {"word": "cat"}, 3),
        ("id,op,a,b\n1,Max,4,5\n2,Min,7,9\n3,Sum,10,20\n4,Sum,1,1\n", {"op": "Max"}, 4),
        ("english,german\ncat,Katze\nTotal,Gesamt\n", {"english": "cat"}, 2),
        ("word,synonym,level\nbig,large,\nquestion,problem,2\n", {"word": "big"}, 2),
        ('level,board\n1,"Fill in:\nquestion,answer,id\nnow"\n2,c\n', {"level": "1"}, 2),
        (",word\n0,apple\n", {"": "0"}, 1),
    ],
)
def test_a_table_for_the_users_own_environment_keeps_its_header_and_every_row(read, text, first, count):
    rows = read(text, UNKNOWN)
    assert len(rows) == count and first.items() <= rows[0].items()


@pytest.mark.parametrize(
    ("cells", "delimiter", "columns", "meant"),
    [
        (["0,125"], ";", QUIZ, ["0.125"]),
        (["1,250", "3,5", "7", "3/4"], ";", SUMS, ["1.250", "3.5", "7", "3/4"]),
        (["1.250", "-1.234,5"], ";", SUMS, ["1250", "-1234.5"]),
        (["1,250", "0.5"], ";", SUMS, ["1250", "0.5"]),
        (["1\u202f234,5 €", "1,5E-03"], "\t", SUMS, ["1234.5 €", "1.5E-03"]),
        (["1,250", "3.142"], ",", SUMS, ["1250", "3.142"]),
        (["3,5", "\u22127"], ",", SUMS, ["3.5", "-7"]),
        (["1,2", "7"], ",", QUIZ, ["1,2", "7"]),
        (["1,2", "Paris"], ";", QUIZ, ["1,2", "Paris"]),
        (["2,3", "5,7"], "\t", QUIZ, ["2,3", "5,7"]),
        (["007", "1.10"], ";", QUIZ, ["007", "1.10"]),
        (["0,125"], ";", UNKNOWN, ["0,125"]),
    ],
)
def test_a_columns_cells_decide_its_decimal_mark_together(read, cells, delimiter, columns, meant):
    text = f"prompt{delimiter}answer\n" + "".join(f'1,5?{delimiter}"{cell}"\n' for cell in cells)
    rows = read(text.replace("1,5?", '"1,5?"'), columns)
    assert rows == [{"prompt": "1,5?", "answer": cell} for cell in meant]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(-(10**8), 10**8), st.integers(0, 4)), min_size=1, max_size=4),
    st.sampled_from([",.", ".,", " ,", "'.", "_.", "_,"]),
)
def test_between_semicolons_a_number_keeps_its_value_or_is_refused(tmp_path_factory, numbers, marks):
    values = [digits / 10**places for digits, places in numbers]
    spelling = str.maketrans({",": marks[0].strip("_"), ".": marks[1]})
    cells = [f"{value:,.{places}f}".translate(spelling) for value, (_, places) in zip(values, numbers, strict=True)]
    file = tmp_path_factory.getbasetemp() / "numbers.csv"
    file.write_text("prompt;answer\n" + "".join(f"q;{cell}\n" for cell in cells))
    try:
        assert [float(row["answer"]) for row in load_tasks(file, SUMS)] == values
    except UsageError as error:
        assert "could be" in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt;answer\na;7\nb;1,250\n", "line 3: .*'1,250' could be 1250 or 1.250"),
        ("prompt;answer\na;3,5\nb;2.5\n", "line 3: .*different decimal marks"),
        (CLEAN + "Total,46\n", "line 4: Total, 46 looks like a total"),
        (CLEAN + "Two?,#DIV/0!\n", "line 4: its 'answer' is the spreadsheet error #DIV/0!"),
        ("Prompt,PROMPT,answer\na,b,1\n", "could each be the column 'prompt'"),
        ("prompt,answer,image\na,1,\nb,2,cat.png\n", "line 3: it has an image in 'image'"),
        ('prompt,answer\n"He said "hi" twice",2\n', "line 2: .*check the double quotes"),
    ],
)
def test_a_table_that_could_be_read_two_ways_is_refused(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_a_row_that_holds_a_columns_name_is_not_the_header(read):
    rows = read("kind,word\nprompt,hello\nreply,bye\n")
    assert rows == [{"kind": "prompt", "word": "hello"}, {"kind": "reply", "word": "bye"}]


def test_a_cell_may_begin_with_a_quotation(read):
    rows = read('prompt\tanswer\n"Hamlet" has how many acts?\t5\n"two\nlines"\t2\n', name="a.tsv")
    assert [row["prompt"] for row in rows] == ['"Hamlet" has how many acts?', "two\nlines"]


def test_a_lone_column_of_questions_needs_no_quotes(read):
    assert read('Prompt\nWell, well; what?\n"a, b"\n') == [{"prompt": "Well, well; what?"}, {"prompt": "a, b"}]


def test_a_line_may_end_before_columns_that_are_not_read(read):
    assert read("prompt,answer,note\na,1\n") == [{"prompt": "a", "answer": "1", "note": ""}]


def test_a_workbook_gives_the_cells_of_its_csv(book):
    values = [42, 0.1 + 0.2, 1.234, "007", True, datetime.datetime(2024, 3, 1)]
    lines = [[], [None, "My quiz"], [None, "Prompt", "Answer"], *([None, "q", value] for value in values)]
    rows = book(About=[["Read me first"]], Quiz=lines)
    assert rows == [{"prompt": "q", "answer": cell} for cell in ["42", "0.3", "1.234", "007", "TRUE", "2024-03-01"]]


def test_a_workbook_with_two_tables_is_refused_unless_one_is_hidden(book):
    sheets = {name: [["prompt", "answer"], [name, 1]] for name in ("Train", "Test")}
    with pytest.raises(UsageError, match="sheets Train, Test"):
        book(**sheets)
    assert book(hidden=["Train"], **sheets) == [{"prompt": "Test", "answer": "1"}]


def test_an_error_in_a_workbook_is_named_by_sheet_and_row(book):
    with pytest.raises(UsageError, match=r"sheet Quiz, row 4: .*#N/A"):
        book(Quiz=[[], ["prompt", "answer"], ["a", 1], ["b", "#N/A"]])


def test_a_run_finds_the_columns_that_its_settings_name(tmp_path):
    (tmp_path / "a.csv").write_text("Von;Maria\nFrage;Lösung\nEin Achtel?;0,125\n", "cp1252")
    game = {"tasks": tmp_path / "a.csv", "reward": {"name": "number", "key": "lösung"}}
    game["env_args"] = {"prompt": "Löse: {frage}"}
    assert [evaluate(model=ScriptedAgent([reply]), **game)["reward/mean"] for reply in ("0.125", "125")] == [1, 0]


def test_a_csv_file_is_not_held_in_memory_several_times(tmp_path):
    size = (tmp_path / "a.csv").write_text("prompt,answer\n" + ("word " * 200 + ",1\n") * 2000)
    tracemalloc.start()
    try:
        load_tasks(tmp_path / "a.csv")
        assert tracemalloc.get_traced_memory()[1] < 2.5 * size
    finally:
        tracemalloc.stop()
