"""`ToolEnv` with real MCP servers, over stdio and over HTTP on loopback."""

import asyncio
import contextlib
import json
import socket
import sys
import threading
import time

import psutil
import pytest
import uvicorn
from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.types import CallToolResult, ResourceLink, TextContent
from playing import play_all
from starlette.responses import PlainTextResponse

from turngym.envs import Action, CrashError, EnvError, EnvPool, ToolCall, ToolEnv, UsageError

TASK = {"task": {"prompt": "Take notes.", "answer": "done"}}
PROGRAM = '''
import os
from mcp.server import MCPServer
server, notes = MCPServer(log_level="CRITICAL"), []
@server.tool()
def note(text: str) -> str:
    """Take a note."""
    notes.append(text)
    return " ".join(notes)
@server.tool()
def about() -> str: return f"{os.getpid()} {os.environ.get('GIVEN')} {os.environ.get('WITHHELD')}"
@server.tool()
def crash() -> str: os._exit(1)
server.run()
'''
COMMAND = [sys.executable, "-c", PROGRAM]


def calling(name, **arguments):
    return Action(tool_calls=[ToolCall("id", name, arguments)])


def call(env, name, /, **arguments):
    return env.step(calling(name, **arguments))[0][0]["content"]


@pytest.mark.slow
def test_each_episode_has_its_own_process_which_ends_with_it(monkeypatch):
    monkeypatch.setenv("GIVEN", "yes")
    monkeypatch.setenv("WITHHELD", "no")
    scripts = [[calling("note", text=f"a{at}"), calling("note", text="b"), calling("about")] for at in range(4)]
    with EnvPool(ToolEnv, {"tools": [{"mcp": COMMAND, "pass_env": ["GIVEN"]}]}, max_envs=2) as pool:
        episodes = play_all(pool, scripts, options=TASK)
    function = episodes[0][0].info["tools"][0]["function"]
    assert (function["description"], function["parameters"]["required"]) == ("Take a note.", ["text"])
    assert [steps[2].observation[0]["content"] for steps in episodes] == [f"a{at} b" for at in range(4)]
    for pid, *variables in (steps[3].observation[0]["content"].split() for steps in episodes):
        assert variables == ["yes", "None"] and not psutil.pid_exists(int(pid))


def test_an_episode_that_ends_its_own_process_has_crashed_and_the_next_gets_another():
    with ToolEnv([{"mcp": COMMAND}]) as env:
        assert call(env, "note").startswith("Error: ") and call(env, "note", text="\ud800").startswith("Error: ")
        assert call(env, "note", text="a") == "a"
        with pytest.raises(CrashError, match="has gone away"):
            call(env, "crash")
        env.reset(options=TASK)
        assert call(env, "note", text="b") == "b"


def test_a_shared_process_keeps_its_state_is_replaced_when_it_dies_and_ends_with_its_last_user():
    tools = [{"mcp": COMMAND, "shared": True}]
    with ToolEnv(tools) as one, ToolEnv(tools) as other:
        call(one, "note", text="a")
        one.reset(options=TASK)
        assert call(other, "note", text="b") == "a b"
        with pytest.raises(EnvError, match="has gone away") as lost:
            call(one, "crash")
        assert lost.type is EnvError and call(other, "note", text="c") == "c"
        pid = int(call(one, "about").split()[0])
    assert not psutil.pid_exists(pid)


class Site:
    """A server on a thread. With `sessions`, it knows only the versions of the protocol that have them."""

    def __init__(self, sessions):
        self.sessions, self.port, self.status = sessions, 0, None
        self.entered = threading.Event()

    def start(self):
        server, notes = MCPServer(log_level="CRITICAL"), {}

        @server.tool()
        def note(text: str, context: Context) -> str:
            session = context.request_context.request.headers.get("mcp-session-id")
            notes.setdefault(session, []).append(text)
            return " ".join(notes[session])

        @server.tool()
        def give(texts: list[str], structured: dict | None = None) -> CallToolResult:
            return CallToolResult(content=[TextContent(text=text) for text in texts], structured_content=structured)

        @server.tool()
        def same(value: int | str | list[int] | dict[str, int] | None) -> int | str | list[int] | dict[str, int] | None:
            return value

        @server.tool()
        def refuse() -> str:
            raise MCPError(-32602, "no such city")

        @server.tool()
        async def hang() -> str:
            self.entered.set()
            await asyncio.Future()

        server.tool("link")(lambda: ResourceLink(uri="file:///report.txt", name="report"))
        server.tool("screenshot")(lambda: Image(data=b"\x89PNG", format="png"))
        app = server.streamable_http_app()

        async def front(scope, receive, send):
            is_modern = dict(scope.get("headers", ())).get(b"mcp-protocol-version", b"") >= b"2026"
            status = scope["type"] == "http" and (self.status or (self.sessions and is_modern and 400))
            await (PlainTextResponse("no", status) if status else app)(scope, receive, send)

        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        config = uvicorn.Config(front, log_config=None, log_level="critical", timeout_graceful_shutdown=0, ws="none")
        self.server = uvicorn.Server(config)
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()
        while not self.server.started and self.thread.is_alive():
            time.sleep(0.01)

    def stop(self):
        self.server.should_exit = True
        self.thread.join(30)

    def restart(self):
        self.stop()
        self.start()


@contextlib.contextmanager
def serving(sessions=True):
    (site := Site(sessions)).start()
    try:
        yield site
    finally:
        site.stop()


def test_each_episode_has_its_own_session_and_only_the_chosen_tools():
    scripts = [[calling("note", text=f"a{at}"), calling("note", text="b"), calling("link")] for at in range(6)]
    with serving() as site, EnvPool(ToolEnv, {"tools": [{"mcp": site.url, "only": ["note"]}]}, max_envs=3) as pool:
        episodes = play_all(pool, scripts, options=TASK)
    assert [steps[2].observation[0]["content"] for steps in episodes] == [f"a{at} b" for at in range(6)]
    assert "there is no tool" in episodes[0][3].observation[0]["content"]


def test_an_ended_session_is_started_anew_and_costs_only_an_episode_whose_state_it_held():
    with serving() as site:
        own, shared = [{"mcp": site.url}], [{"mcp": site.url, "shared": True}]
        with ToolEnv(own) as unused, ToolEnv(own) as used, ToolEnv(shared) as sharing:
            assert call(used, "note", text="a") == call(sharing, "note", text="a") == "a"
            site.restart()
            assert call(unused, "note", text="b") == call(sharing, "note", text="b") == "b"
            with pytest.raises(EnvError, match="has gone away") as lost:
                call(used, "note", text="b")
            used.reset(options=TASK)
            assert lost.type is EnvError and call(used, "note", text="c") == "c"


@pytest.mark.parametrize("sessions", [True, False])
@pytest.mark.parametrize("status", [401, 503])
def test_a_server_in_trouble_is_an_outage_and_never_shown_to_the_model(sessions, status):
    with serving(sessions) as site, ToolEnv([{"mcp": site.url}]) as env:
        assert "no such city" in call(env, "refuse")
        site.status = status
        with pytest.raises(EnvError) as lost:
            call(env, "note", text="a")
        site.status = None
        env.reset(options=TASK)
        assert lost.type is EnvError and call(env, "note", text="b") == "b"


@pytest.mark.slow
@pytest.mark.parametrize("sessions", [True, False])
def test_a_server_that_is_down_costs_episodes_and_not_the_run(sessions):
    script = [calling("note", text="a")]
    with serving(sessions) as site, EnvPool(ToolEnv, {"tools": [{"mcp": site.url}]}) as pool:
        play_all(pool, [script], options=TASK)
        site.stop()
        assert [type(error) for error in play_all(pool, [script] * 2, options=TASK)] == [EnvError] * 2
        site.start()
        assert play_all(pool, [script], options=TASK)[0][1].observation[0]["content"] == "a"


@pytest.mark.parametrize("sessions", [True, False])
def test_a_call_ends_when_its_server_stops_or_its_environment_is_closed(sessions):
    def hang():
        with pytest.raises(EnvError):
            call(env, "hang")
        ended.set()

    for end in "close", "stop":
        with serving(sessions) as site, ToolEnv([{"mcp": site.url}]) as env:
            ended = threading.Event()
            threading.Thread(target=hang, daemon=True).start()
            assert site.entered.wait(30)
            env.close() if end == "close" else site.stop()
            assert ended.wait(30)


@pytest.mark.parametrize("sessions", [True, False])
def test_all_of_a_result_is_shown_once_and_an_image_is_refused(sessions):
    with serving(sessions) as site, ToolEnv([{"mcp": site.url}]) as env:
        assert call(env, "give", texts=[], structured={"é": 21}) == '{"é": 21}'
        assert call(env, "give", texts=["Found one."], structured={"id": 7}) == 'Found one.\n{"id": 7}'
        assert call(env, "give", texts=['{ "id": 7 }'], structured={"id": 7}) == '{ "id": 7 }'
        assert [call(env, "same", value=value) for value in (8, "hi", [1, 2], None)] == ["8", "hi", "1\n2", ""]
        assert json.loads(call(env, "same", value={"a": 1})) == {"a": 1}
        assert len(call(env, "same", value="x" * 2**20)) == 2**20
        assert json.loads(call(env, "link")) == {"uri": "file:///report.txt", "name": "report"}
        with pytest.raises(UsageError, match="screenshot returned image/png"):
            call(env, "screenshot")
