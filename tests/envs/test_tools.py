"""`ToolEnv`, with functions, an MCP server and the search tool."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import time
from typing import Literal

import psutil
import pytest
from playing import play_all

from turngym.envs import Action, EnvError, EnvPool, Search, ToolCall, ToolEnv, UsageError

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
    def spin():
        while True:
            pass

    with EnvPool(ToolEnv, {"tools": [add, spin]}) as pool:
        [error] = play_all(pool, [[calling(("add", {"a": 1}), ("spin", {}))]], options=TASK, timeout=0.2)
    used = time.process_time()
    time.sleep(0.2)
    assert error.end == "timeout" and time.process_time() - used < 0.05


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (["pyhton"], "did you mean 'python'"),
        (["search"], "missing a required argument: 'corpus'"),
        ([{"name": "search", "corpus": "nowhere.jsonl"}], "there is no corpus"),
        ([add, add], "two tools are named 'add'"),
        ([{"mcp": ["no-such-program"]}], "cannot start or reach the MCP server"),
        ([{"mcp": [sys.executable, "-c", "pass"]}], "cannot start or reach the MCP server"),
    ],
)
def test_a_mistake_in_the_tools_is_named_before_the_run(tools, message):
    with pytest.raises(UsageError, match=message):
        EnvPool(ToolEnv, {"tools": tools})


SERVER = '''
import os, sys
from mcp.server import MCPServer
server = MCPServer(log_level="CRITICAL")
@server.tool()
def double(n: int) -> int:
    """Double a number."""
    return 2 * n
@server.tool()
def about() -> str: return f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('SECRET')}"
@server.tool()
def crash() -> str: os._exit(1)
server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
'''


def test_episodes_share_an_mcp_server_that_is_replaced_when_it_dies_and_ends_with_them(monkeypatch):
    monkeypatch.setenv("GIVEN", "yes")
    monkeypatch.setenv("SECRET", "no")
    tools = [{"mcp": [sys.executable, "-c", SERVER], "pass_env": ["GIVEN"]}]
    with ToolEnv(tools) as one, ToolEnv(tools) as other:
        function = one.reset(options=TASK)[1]["tools"][0]["function"]
        assert (function["description"], function["parameters"]["required"]) == ("Double a number.", ["n"])
        doubled, refused, about = contents(one, ("double", {"n": 4}), ("double", {"n": "x"}), ("about", {}))
        assert doubled == "8" and refused.startswith("Error: ") and about.endswith(" yes None")
        assert contents(other, ("about", {})) == [about]
        for env, call in (one, "crash"), (other, "about"):
            with pytest.raises(EnvError, match="has gone away"):
                contents(env, (call, {}))
        with ToolEnv(tools) as new:
            pid = int(contents(new, ("about", {}))[0].split()[0])
    assert not psutil.pid_exists(pid)


@pytest.mark.slow
def test_an_mcp_server_is_reached_over_http_and_only_the_chosen_tools_are_offered():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, "-c", SERVER, str(port)]) as server:
        try:
            while not psutil.Process(server.pid).net_connections():
                time.sleep(0.1)
            with ToolEnv([{"mcp": f"http://127.0.0.1:{port}/mcp", "only": ["double"]}]) as env:
                assert contents(env, ("double", {"n": 4}))[0] == "8"
                assert "there is no tool" in contents(env, ("crash", {}))[0]
                server.kill()
                server.wait()
                with pytest.raises(EnvError, match="has gone away"):
                    contents(env, ("double", {"n": 4}))
        finally:
            server.kill()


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
