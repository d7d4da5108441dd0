"""`ToolEnv`, with functions, classes and the search tool."""

import asyncio
import base64
import io
import json
import sys
import threading
from collections import Counter, defaultdict, deque
from typing import Literal

import numpy as np
import pytest
from PIL import Image
from playing import play_all

from turngym.envs import Action, EnvError, EnvPool, Search, ToolCall, ToolEnv, UsageError, to_json

TASK = {"task": {"prompt": "What is 2 + 3?", "answer": 5}}


def calling(*calls):
    return Action(tool_calls=[ToolCall(f"id{at}", *call) for at, call in enumerate(calls)])


def contents(env, *calls):
    return [message["content"] for message in env.step(calling(*calls))[0]]


def add(a: int, json: float = 1, mode: Literal["up", "down"] = "up") -> dict:
    """Add two numbers.

    Args:
        a: The first.
    """
    return {"sum": a + json}


def test_a_typed_function_is_described_called_and_followed_by_a_rewarded_answer():
    env = ToolEnv([add], reward="number", system="Be brief.")
    prompt, info = env.reset(options=TASK)
    properties = {
        "a": {"type": "integer", "description": "The first."},
        "json": {"type": "number", "default": 1},
        "mode": {"type": "string", "enum": ["up", "down"], "default": "up"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    function = {"name": "add", "description": "Add two numbers.", "parameters": parameters}
    assert (prompt, info) == (
        "What is 2 + 3?",
        {"system": "Be brief.", "tools": [{"type": "function", "function": function}]},
    )
    message = {"role": "tool", "tool_call_id": "id0", "name": "add", "content": '{"sum": 5.0}'}
    assert env.step(calling(("add", {"a": "2", "json": 3}))) == ([message], 0, False, False, {"tool_errors": 0})
    assert env.step(Action("It is 5.")) == ("", 1, True, False, {"success": True})


def test_a_bad_call_becomes_an_error_observation():
    def divide(by: int) -> float:
        return 1 / by

    env = ToolEnv([add, divide], max_calls=6)
    calls = [("", {}, "not valid JSON"), ("ad", {}), ("add", {}), ("add", {"a": "x"}), ("add", {"a": 1, "b": 2})]
    shown = contents(env, *calls, ("divide", {"by": 0}), ("add", {"a": 1}))
    causes = [
        "valid JSON",
        "The tools are add, divide",
        "a: Field required",
        "valid integer",
        "b: Extra",
        "by zero",
        "only 6",
    ]
    assert all(text.startswith("Error: ") and cause in text for text, cause in zip(shown, causes, strict=True))


def test_a_tool_that_raises_env_error_fails_the_episode():
    def fetch():
        raise EnvError("the database is down")

    with pytest.raises(EnvError, match="is down"):
        contents(ToolEnv([add, fetch]), ("add", {"a": 1}), ("fetch", {}))


def test_the_calls_of_one_reply_run_side_by_side_and_answer_in_order():
    barrier = threading.Barrier(3)

    def meet(name: str):
        barrier.wait(5)
        return name

    async def meet_later(name: str):
        return await asyncio.to_thread(meet, name)

    calls = [("meet", {"name": "a"}), ("meet_later", {"name": "b"}), ("meet", {"name": "c"})]
    assert contents(ToolEnv([meet, meet_later]), *calls) == ["a", "b", "c"]


def test_tools_that_spin_are_stopped_at_the_timeout():
    started, left = threading.Event(), threading.Event()

    def spin():
        try:
            started.set()
            while True:
                pass
        finally:
            left.set()

    with EnvPool(ToolEnv, {"tools": [add, spin]}) as pool:
        [error] = play_all(pool, [[calling(("add", {"a": 1}), ("spin", {}))]], options=TASK, timeout=0.5)
    assert error.end == "timeout" and (not started.is_set() or left.wait(60))


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (["pyhton"], "did you mean 'python'"),
        (["search"], "missing a required argument: 'corpus'"),
        ([{"name": "search", "corpus": "nowhere.jsonl"}], "there is no corpus"),
        ([{"name": "playing:Echo"}], "needs a __call__ method"),
        ([{"mcp": ["server"], "shared": "no"}], "must be true or false"),
        ([{"mcp": ["server"], "only": "note"}], "are lists of names"),
        ([{"mcp": ""}], "is empty"),
        ([add, add], "two tools are named 'add'"),
        ([{"mcp": ["no-such-program"]}], "cannot start or reach the MCP server"),
        ([{"mcp": [sys.executable, "-c", "pass"]}], "cannot start or reach the MCP server"),
    ],
)
def test_a_mistake_in_the_tools_is_named_before_the_run(tools, message):
    with pytest.raises(UsageError, match=message):
        EnvPool(ToolEnv, {"tools": tools})


class Notes:
    closed = 0

    def __init__(self, kept):
        self.kept = kept

    def __call__(self, text: str):
        self.kept.append(text)
        return " ".join(self.kept)

    def close(self):
        Notes.closed += 1


def test_a_class_tool_remembers_within_an_episode_and_nothing_of_another(monkeypatch):
    monkeypatch.setattr(Notes, "closed", 0)
    scripts = [[calling(("notes", {"text": f"{word}{at}"})) for word in "ab"] for at in range(9)]
    with EnvPool(ToolEnv, {"tools": [{"name": Notes, "kept": []}]}, max_envs=3) as pool:
        episodes = play_all(pool, scripts, options=TASK)
    assert [steps[-1].observation[0]["content"] for steps in episodes] == [f"a{at} b{at}" for at in range(9)]
    assert Notes.closed == 9 + 1  # One was made to check the arguments.


def test_a_shared_class_tool_is_one_object_for_all_episodes_until_the_last_has_closed(monkeypatch):
    monkeypatch.setattr(Notes, "closed", 0)
    tools = [{"name": Notes, "kept": [], "shared": True}]
    with ToolEnv(tools) as one:
        with ToolEnv(tools) as other:
            contents(one, ("notes", {"text": "a"}))
            contents(other, ("notes", {"text": "b"}))
        one.reset(options=TASK)
        assert contents(one, ("notes", {"text": "c"})) == ["a b c"] and not Notes.closed
    assert Notes.closed == 1


def png():
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "result",
    [
        Image.new("RGB", (2, 2)),
        np.zeros((2, 2, 3), np.uint8),
        png(),
        io.BytesIO(png()),
        base64.b64encode(png()).decode(),
        {"page": "home", "shots": [Image.new("L", (2, 2))]},
        {"shot": "data:image/png;base64,AAAA"},
        [{"type": "text", "text": "Here:"}, {"type": "image_url", "image_url": {"url": "a.png"}}],
        {"type": "image", "source": {"type": "url", "url": "a.png"}},
    ],
    ids=lambda result: type(result).__name__,
)
def test_an_image_from_a_tool_is_refused(result):
    def screenshot():
        return result

    with pytest.raises(UsageError, match="the tool screenshot returned an image"):
        contents(ToolEnv([screenshot]), ("screenshot", {}))


@pytest.mark.parametrize("result", [np.ones((2, 2, 3)), {"type": "image", "source": "wiki"}, ["a.png"], b"PNG"])
def test_what_only_resembles_an_image_is_shown(result):
    assert contents(ToolEnv([lambda: result]), ("<lambda>", {})) == [to_json(result)]


def test_an_errors_note_does_not_take_the_place_of_its_cause():
    def fail():
        error = ValueError("no such city")
        error.add_note("try another")
        raise error

    assert contents(ToolEnv([fail]), ("fail", {})) == ["Error: ValueError: no such city\ntry another"]


def test_no_container_among_a_classs_arguments_carries_state_to_the_next_episode():
    class Notes:
        def __init__(self, recent, counts, groups):
            self.recent, self.counts, self.groups = recent, counts, groups

        def __call__(self):
            self.recent.append("a")
            self.counts["a"] += 1
            self.groups["a"].append("a")
            return [len(self.recent), self.counts["a"], len(self.groups["a"])]

    env = ToolEnv([{"name": Notes, "recent": deque(), "counts": Counter(a=1), "groups": defaultdict(list, a=[])}])
    for _ in range(2):
        env.reset(options=TASK)
        assert contents(env, ("notes", {})) == ["[1, 2, 1]"]


def test_search_ranks_passages_and_returns_only_those_that_match(tmp_path):
    rows = [
        {"title": "Otters", "text": "Otters swim in rivers. Otters eat fish."},
        {"contents": "Bears eat fish and honey."},
        {"text": "Granite is a rock."},
    ]
    (tmp_path / "corpus.jsonl").write_text("\n".join(map(json.dumps, rows)))
    env = ToolEnv([{"name": "search", "corpus": tmp_path / "corpus.jsonl", "max_chars": 14}])
    queries = ["what do otters eat", "zebra", "the", ""]
    assert contents(env, *(("search", {"query": query}) for query in queries)) == [
        "[1] Otters: Otters\n[2] Bears eat fish",
        *["No results."] * 3,
    ]
    assert Search(rows, top_k=1)("fish honey") == "[1] Bears eat fish and honey."


def test_search_reads_a_folder_by_paragraph(tmp_path):
    (tmp_path / "notes.md").write_bytes(b"\xef\xbb\xbfFirst part.\r\n\r\nSecond part, on owls.\r\n")
    assert Search(tmp_path)("owls") == "[1] notes: Second part, on owls."
