"""Environments in processes of their own."""

import asyncio
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from playing import Echo, play_all

from turngym.envs import Action, EnvPool, ToolCall, UsageError


def gone(pids, seconds=10):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(running, pids))


class Faulty(Echo):
    def step(self, action):
        if action == "signal":
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "stubborn":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            action = "spin"
        return super().step(action)


def test_each_fault_costs_only_its_own_episode_and_is_recorded_with_its_cause():
    causes = {
        "spin": "step timed out after 1 s",
        "stubborn": "step timed out after 1 s",
        "hang": "step timed out after 1 s",
        "raise": "ValueError: boom",
        "sys.exit": "SystemExit: 3",
        "os._exit": "exited with code 3",
        "signal": "killed by SIGKILL",
        "nan": "reward of nan",
    }
    before = set(psutil.Process().children(recursive=True))
    with EnvPool(Faulty, isolation="process") as pool:
        *failed, fine = play_all(pool, [[action] for action in causes] + [["a"] * 3], timeout=1)
        assert len(set(psutil.Process().children(recursive=True)) - before) == 2  # The helper, and the healthy one.
        assert all(steps[1].reward == 1 for steps in play_all(pool, [["a"]] * 4))
    for error, cause in zip(failed, causes.values(), strict=True):
        assert cause in str(error) and error.end == ("timeout" if "timed out" in cause else "error")
    assert len(fine) == 4
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_default_timeout_for_sockets_does_not_break_the_processes():
    socket.setdefaulttimeout(60)
    try:
        with EnvPool(Echo, isolation="process") as pool:
            assert [steps[1].observation for steps in play_all(pool, [["a"], ["b"]])] == ["a", "b"]
    finally:
        socket.setdefaulttimeout(None)


def test_a_class_from_a_notebook_gets_tasks_and_actions_unchanged_and_keeps_its_process():
    suffix = "from a closure"

    class Local(Echo):
        def reset(self, *, seed=None, options=None):
            chance = (random.random(), np.random.random())
            return suffix, {"task": options["task"], "pid": os.getpid(), "chance": chance, "lock": threading.Lock()}

        async def step(self, action):
            return action.reasoning, 0, True, False, {"calls": action.tool_calls, "stop": action.stop}

    task = {"array": np.arange(3, dtype=np.int16), "nested": [{1: (2,)}]}
    action = Action("a", "because", "length", [ToolCall("0", "f", {"x": 1})])
    with EnvPool(Local, isolation="process") as pool:
        episodes = play_all(pool, [[action]] * 2, options={"task": task})
        later = play_all(pool, [[]] * 2, options={"task": None})
    (first, second), (other, _) = episodes
    assert (first.observation, second.observation) == (suffix, "because")
    assert second.info == {"calls": action.tool_calls, "stop": "length"}
    assert first.info["task"]["array"].dtype == np.int16 and first.info["task"]["nested"] == [{1: (2,)}]
    assert "lock" in first.info["lock"]
    assert len({*first.info["chance"], *other.info["chance"]}) == 4
    assert {steps[0].info["pid"] for steps in later} == {first.info["pid"], other.info["pid"]}
    assert os.getpid() != first.info["pid"] != other.info["pid"]


def test_a_file_that_shares_a_name_with_a_module_loads_in_a_process_and_its_mistakes_stop_the_run(tmp_path):
    (tmp_path / "json.py").write_text(
        "import threading\nLOCK = threading.Lock()\nclass Old:\n"
        "    def reset(self, *, seed=None, options=None): return str(LOCK.locked()), {}\n"
        "    def step(self, action): return '', 0, True, {}"
    )
    with EnvPool(f"{tmp_path}/json.py:Old", isolation="process") as pool:
        fine, broken = play_all(pool, [[], ["a"]])
    assert fine[0].observation == "False"
    assert isinstance(broken, UsageError) and "returned 4 values" in str(broken)


def test_an_argument_that_cannot_be_sent_is_a_usage_error():
    with pytest.raises(UsageError, match="cannot be sent to another process"):
        EnvPool(lambda lock: Echo(), {"lock": threading.Lock()}, "process")


PLAYER = """
import asyncio, os, subprocess, sys, time
from turngym.envs import EnvPool
class Env:
    def reset(self, *, seed=None, options=None):
        self.child = subprocess.Popen(["sleep", "100"])
        return "", {}
    def step(self, action):
        os.write(1, f"{os.getpid()} {os.getppid()} {self.child.pid}\\n".encode())
        time.sleep(100)
    def close(self): os.write(1, b"closed\\n")
async def play(pool):
    async with pool.lease() as instance:
        await instance.reset(0, None)
        await instance.step("")
async def main(pool):
    playing = asyncio.gather(play(pool), play(pool))
    # Python sees a signal that comes just before the loop sleeps only when the loop next wakes.
    async def tick():
        while True: await asyncio.sleep(0.1)
    await asyncio.gather(playing, tick())
with EnvPool(Env, isolation="process") as pool:
    asyncio.run(main(pool))
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_when_the_player_is_interrupted_or_killed_environments_close_and_no_process_is_left(how):
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", start + PLAYER], text=True, **pipes) as player:
        pids = [int(pid) for _ in range(2) for pid in player.stdout.readline().split()]
        player.send_signal(how)
        assert len(pids) == 6 and gone([*pids, player.pid])
        assert player.stdout.read() == "closed\n" * 2


def test_a_reset_that_times_out_before_its_process_has_started_leaves_none():
    before = set(psutil.Process().children(recursive=True))

    async def main(pool):
        async with pool.lease() as instance:
            await instance.reset(0, None, 0.001)

    with EnvPool(Echo, isolation="process") as pool, pytest.raises(Exception, match="reset timed out"):
        asyncio.run(main(pool))
    assert gone([child.pid for child in set(psutil.Process().children(recursive=True)) - before])
