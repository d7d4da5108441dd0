"""`serve-env` and its client, over real sockets on loopback."""

import asyncio
import contextlib
import functools
import logging
import queue
import signal
import socket
import subprocess
import sys
import threading
import time

import httpx
import numpy as np
import pytest
from playing import Echo, play_all

from turngym.agents import ScriptedAgent
from turngym.envs import Action, CrashError, EnvError, EnvPool, ToolCall, UsageError
from turngym.envs.http.remote import RemoteEnv
from turngym.envs.server import EnvServer
from turngym.interactions import InteractionConfig, InteractionManager

HEAD = b"POST /v1/hello HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
HALF_A_REQUEST = HEAD + b"Content-Length: 9\r\n\r\n{"


@contextlib.contextmanager
def serving(env, **settings):
    started = queue.Queue()

    async def serve(pool):
        async with EnvServer(pool, **settings) as server:
            started.put((server.url, asyncio.get_running_loop(), stop := asyncio.Event()))
            await stop.wait()

    with EnvPool(env) as pool:
        thread = threading.Thread(target=asyncio.run, args=(serve(pool),))
        thread.start()
        url, loop, stop = started.get(timeout=10)
        try:
            yield url
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


class Counter(Echo):
    closed = None

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return [{"role": "user", "content": f"seed {seed}"}], {"options": options, "array": np.arange(2)}

    def step(self, action):
        if action in ("raise", "hang", "nan"):
            return super().step(action)
        if action == "four":
            return "", 0, False, {}
        time.sleep(0.2 * (action == "slow"))
        self.count += 1
        info = {"action": [action, action.reasoning, action.stop, [vars(call) for call in action.tool_calls]]}
        return str(self.count), 0.5, action == "end", False, info

    def close(self):
        if self.closed:
            self.closed.set()


def test_a_served_loop_gets_whole_completions_and_keeps_its_info_when_a_budget_ends_it():
    openai = pytest.importorskip("openai")

    async def play(client, task):
        ask = functools.partial(client.chat.completions.create, model="", messages=[{"role": "user", "content": "Go"}])
        first = await ask()
        with pytest.raises(openai.BadRequestError):
            await ask()
        return {"reward": 0.5, "said": first.choices[0].message.content, "tokens": first.usage.total_tokens}

    action = Action("So <call>", tool_calls=[ToolCall("0", "f")])
    action.said, action.usage = "So", (3, 4)
    with serving(play) as url:
        (episode,) = InteractionManager(ScriptedAgent([action]), InteractionConfig(max_turns=1)).rollout(url)
    assert (episode.end, episode.reward) == ("max_turns", 0.5)
    assert (episode.turns[0].info["said"], episode.turns[0].info["tokens"]) == ("So", 7)


def test_episodes_play_over_http_as_they_do_in_process():
    action = Action("é\ud800", "why", "length", [ToolCall("0", "f", {"x": [1]}, "bad")])
    task = {"task": {"nested": [1, {"a": None}], "n": np.int64(3)}}
    with serving(Counter) as url, EnvPool(url) as pool:
        for _ in range(2):
            episodes = play_all(pool, [[action, "end"]] * 8, options=task)
        with RemoteEnv(url) as env:
            env.reset()
            assert env.finish("max_turns") == (-1, {})
    for seed, (first, second, last) in enumerate(episodes):
        assert first.observation == [{"role": "user", "content": f"seed {seed}"}]
        assert first.info == {"options": task, "array": [0, 1]}
        assert second.info["action"] == [action, "why", "length", [vars(action.tool_calls[0])]]
        assert (last.observation, last.reward, last.terminated) == ("2", 0.5, True)


def test_failures_on_the_server_keep_their_kind_and_a_hung_instance_is_closed():
    env = type("Closing", (Counter,), {"closed": threading.Event()})
    with serving(env) as url, EnvPool(url) as pool:
        [hung] = play_all(pool, [["hang"]], timeout=0.3)
        assert hung.end == "timeout" and env.closed.wait(5)
        raised, unpaid, broken, fine = play_all(pool, [["raise"], ["nan"], ["four"], ["a"]])
    assert isinstance(raised, EnvError) and "ValueError: boom" in str(raised)
    assert isinstance(unpaid, EnvError) and isinstance(broken, UsageError) and fine[1].observation == "1"


def test_a_step_whose_answer_was_lost_is_sent_again_but_applied_once():
    lost = []

    def forward(client, port):
        """Cuts the connection as soon as the server has the first slow step."""
        with client, socket.create_connection(("127.0.0.1", port)) as server:
            threading.Thread(target=answer, args=(server, client), daemon=True).start()
            while data := client.recv(65536):
                server.sendall(data)
                if b"slow" in data and not lost:
                    lost.append(data)
                    return client.shutdown(socket.SHUT_RDWR)

    def answer(server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(65536):
                client.sendall(data)

    def accept(listener, port):
        for _ in range(2):
            threading.Thread(target=forward, args=(listener.accept()[0], port), daemon=True).start()

    with serving(Counter) as url, socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=(listener, httpx.URL(url).port), daemon=True).start()
        with RemoteEnv(f"http://127.0.0.1:{listener.getsockname()[1]}") as env:
            env.reset()
            assert [env.step(action)[0] for action in ("a", "slow", "a")] == ["1", "2", "3"]
    assert lost


def test_a_finished_call_is_repeated_from_memory_and_an_older_one_is_refused():
    with serving(Counter) as url, httpx.Client(base_url=f"{url}/v1/instances/mine", trust_env=False) as client:
        client.post("/reset", json={"call": 1})
        answers = [client.post("/step", json={"call": call, "action": "a"}) for call in (2, 2, 3, 2)]
    assert [answer.json().get("observation") for answer in answers] == ["1", "1", "2", None]
    assert answers[-1].status_code == 409


def test_an_idle_instance_is_closed_and_its_client_is_told_and_can_start_again():
    env = type("Closing", (Counter,), {"closed": threading.Event()})
    with serving(env, idle_timeout=0.4) as url, RemoteEnv(url) as client:
        client.reset()
        assert env.closed.wait(5)
        with pytest.raises(EnvError, match="expired"):
            client.step("a")
        client.reset()
        assert client.step("a")[0] == "1"


def test_a_token_is_needed_beyond_loopback_and_checked_when_there_is_one(monkeypatch):
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(UsageError, match="TURNGYM_ENV_TOKEN"):
            EnvServer(EnvPool(Echo), host)
    with serving(Echo, token="secret") as url:
        for token in ("", "wrong"):
            monkeypatch.setenv("TURNGYM_ENV_TOKEN", token)
            with pytest.raises(UsageError, match="refused the token"):
                EnvPool(url)
        monkeypatch.setenv("TURNGYM_ENV_TOKEN", "secret")
        with EnvPool(url) as pool:
            assert play_all(pool, [["a"]])[0][1].observation == "a"


def test_only_small_json_requests_to_a_loopback_name_are_served():
    with serving(Echo) as url, httpx.Client(base_url=url, trust_env=False) as client:
        path, as_json = "/v1/instances/a/reset", {"Content-Type": "application/json"}
        assert client.post(path, content='{"call": 1}', headers={"Content-Type": "text/plain"}).status_code == 415
        assert client.post(path, json={"call": 1}, headers={"Host": "example.invalid"}).status_code == 403
        assert client.post(path, content=b"\x80\x04not json", headers=as_json).status_code == 400
        assert client.post(path, json={"call": "first"}).status_code == 400
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as raw:
            head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            raw.sendall(f"{head}Content-Length: {10**10}\r\n\r\n".encode())
            assert raw.recv(100).startswith(b"HTTP/1.1 413")
        assert client.post(path, json={"call": 1}).status_code == 200


def test_a_server_logs_nothing_and_leaves_the_programs_signals_and_loggers_alone(caplog, capfd):
    def settings():
        loggers = map(logging.getLogger, ("uvicorn", "uvicorn.error", "uvicorn.access"))
        return [(each.level, each.propagate, each.handlers[:]) for each in loggers], signal.getsignal(signal.SIGTERM)

    async def main(pool):
        before = settings()
        async with EnvServer(pool) as server:
            connect = functools.partial(asyncio.open_connection, "127.0.0.1", httpx.URL(server.url).port)
            silent, halfway, good, bad = [await connect() for _ in range(4)]
            halfway[1].write(HALF_A_REQUEST)
            for (reader, writer), request, status in (good, HEAD + b"\r\n", b" 200 "), (bad, b"no\r\n\r\n", b" 400 "):
                writer.write(request)
                assert status in await reader.readline()
            assert settings() == before
        for reader, writer in silent, halfway, good, bad:
            await reader.read()  # It returns once the server has hung up.
            writer.close()

    with EnvPool(Echo) as pool, caplog.at_level(logging.INFO):
        asyncio.run(asyncio.wait_for(main(pool), 60))
    assert not caplog.records and capfd.readouterr() == ("", "")


def test_a_client_that_falls_silent_is_hung_up_on(monkeypatch):
    monkeypatch.setattr("turngym.envs.http.serving._PATIENCE", 0.5)
    with serving(Echo) as url:
        for sent in b"", HALF_A_REQUEST:
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=60) as raw:
                raw.sendall(sent)
                while raw.recv(1000):
                    pass


def test_the_server_libraries_are_imported_only_when_a_server_starts():
    code = "import sys, turngym.cli.env_commands, turngym.cli.view_commands, turngym.envs.adapters.own_loop"
    check = "assert not sys.modules.keys() & {'starlette', 'uvicorn'}"
    subprocess.run([sys.executable, "-c", f"{code}; {check}"], check=True)


def test_a_killed_server_gives_clear_errors_and_no_hang(tmp_path):
    command = [sys.executable, "-m", "turngym.cli", "serve-env", f"{sys.modules['playing'].__file__}:Echo", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with EnvPool(url) as pool:
                assert play_all(pool, [["a"]])[0][1].observation == "a"
                threading.Timer(0.3, server.kill).start()
                errors = play_all(pool, [["hang"]] * 3, timeout=300)
        finally:
            server.kill()
    assert all(isinstance(error, EnvError) and f"{url} does not answer" in str(error) for error in errors)
    with pytest.raises(UsageError, match="no `turngym serve-env` answers"):
        EnvPool(url)


def test_a_crash_on_the_server_stays_a_crash_and_an_outage_an_outage():
    class Failing(Echo):
        def step(self, action):
            if action == "outage":
                raise EnvError("the database is down")
            return super().step(action)

    with serving(Failing) as url, EnvPool(url) as pool:
        errors = play_all(pool, [["raise"], ["nan"], ["outage"]])
    assert [type(error) for error in errors] == [CrashError, CrashError, EnvError]
