"""Playing environments through a pool, in threads."""

import asyncio
import collections
import ctypes
import gc
import random
import sqlite3
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import pytest
from playing import Echo, play, play_all

from turngym.envs import EnvError, EnvPool, UsageError


def recording(base=Echo):
    """A subclass that lists its instances and counts how often each was closed."""

    class Recording(base):
        made = []

        def __init__(self):
            self.closes = 0
            self.made.append(self)

        def close(self):
            self.closes += 1

    return Recording


class AsyncEcho(gymnasium.Env):
    async def reset(self, *, seed=None, options=None):
        await asyncio.sleep(0)
        return f"seed {seed}", {}

    async def step(self, action):
        if action == "exit":
            sys.exit(3)
        await asyncio.sleep(1000 if action == "hang" else 0)
        return action, 1.0, False, False, {}

    async def finish(self, end):
        return -2


@pytest.mark.parametrize("env", [Echo, AsyncEcho, lambda: Echo(), "playing:Echo"])
def test_plays_classes_factories_and_async_environments(env):
    with EnvPool(env) as pool:
        (first, second) = play_all(pool, [["hello"]], seeds=[7])[0]
    assert (first.observation, second.observation, second.reward) == ("seed 7", "hello", 1.0)


def test_instances_are_reused_across_event_loops_and_closed_once():
    env = recording()
    with EnvPool(env) as pool:
        for _ in range(3):
            play_all(pool, [["a"]] * 4)
    assert [instance.closes for instance in env.made] == [1] * 4


def test_a_failed_instance_is_closed_and_replaced():
    env = recording()
    with EnvPool(env) as pool:
        [error] = play_all(pool, [["raise"]])
        assert isinstance(error, EnvError) and "ValueError: boom" in str(error) and "playing.py" in str(error)
        assert env.made[0].closes == 1
        assert play_all(pool, [["a"]])[0][1].observation == "a"
    assert len(env.made) == 2


@pytest.mark.parametrize("action", ["nan", "inf", "none", "sys.exit"])
def test_a_bad_reward_or_an_exit_is_a_failure_of_one_episode(action):
    with EnvPool(Echo) as pool:
        failed, fine = play_all(pool, [[action], ["a"]])
    assert isinstance(failed, EnvError) and failed.end == "error"
    assert fine[1].reward == 1.0


def test_an_async_environment_that_exits_or_hangs_costs_one_episode():
    with EnvPool(AsyncEcho) as pool:
        exited, hung, fine = play_all(pool, [["exit"], ["hang"], ["a"] * 5], timeout=0.5)
        assert (exited.end, hung.end, len(fine)) == ("error", "timeout", 6)


def test_blocking_environments_wait_side_by_side():
    barrier = threading.Barrier(100)

    class Meeting(Echo):
        def reset(self, *, seed=None, options=None):
            random.random(), np.random.random(50)  # Drawing is not seeding: it must not make resets take turns.
            return str(barrier.wait(10)), {}

        def step(self, action):
            return str(barrier.wait(10)), 0, True, False, {}

    with EnvPool(Meeting) as pool:
        episodes = play_all(pool, [["a"]] * 100)
    assert {int(steps[1].observation) for steps in episodes} == set(range(100))


def test_calls_that_are_given_up_before_their_threads_wake_hold_up_no_other():
    async def main(pool):
        for lap in range(6):
            episodes = [asyncio.ensure_future(play(pool, ["a"] * 3, timeout=20)) for _ in range(60)]
            for _ in range(lap + 1):
                await asyncio.sleep(0)
            for episode in episodes[::2]:
                episode.cancel()
            played = await asyncio.gather(*episodes, return_exceptions=True)
            assert [len(steps) for steps in played[1::2]] == [4] * 30

    with EnvPool(Echo) as pool:
        asyncio.run(main(pool))


def test_an_instance_stays_on_the_thread_that_made_it():
    class Database(Echo):
        def __init__(self):
            self.connection = sqlite3.connect(":memory:")

        def step(self, action):
            return str(self.connection.execute("select 1 + 1").fetchone()), 0, False, False, {}

    with EnvPool(Database) as pool:
        assert {steps[-1].observation for steps in play_all(pool, [["a"] * 5] * 20)} == {"(2,)"}


@pytest.mark.parametrize("action", ["hang", "spin"])
def test_an_environment_that_hangs_costs_one_episode_and_stops_computing(action):
    left = threading.Event()

    class Leaving(Echo):
        def step(self, action):
            try:
                return super().step(action)
            except BaseException:
                left.set()
                raise

    env = recording(Leaving)
    with EnvPool(env) as pool:
        hung, fine = play_all(pool, [[action], ["a"] * 3], timeout=0.5)
        assert action == "hang" or left.wait(60)  # A thread that only sleeps is abandoned.
    assert hung.end == "timeout" and "step timed out after 0.5 s" in str(hung)
    assert len(fine) == 4
    assert [instance.closes for instance in env.made] == [1, 1]


def test_a_thread_that_cannot_be_stopped_ends_the_run_and_names_process_isolation():
    libc, lock = ctypes.CDLL(None), ctypes.pointer(ctypes.c_int())
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)

    class Stubborn(Echo):
        def step(self, action):
            libc.pthread_spin_lock(lock)  # It computes in C, where no exception can reach it.

    try:
        with EnvPool(Stubborn) as pool:
            [error] = play_all(pool, [["a"]], timeout=0.1)
    finally:
        libc.pthread_spin_unlock(lock)
    assert isinstance(error, UsageError) and "'process'" in str(error)


def test_an_async_method_that_blocks_ends_the_run_and_names_process_isolation():
    class Blocking(Echo):
        async def step(self, action):
            time.sleep(1000)

    with EnvPool(Blocking) as pool:
        [error] = play_all(pool, [["a"]], timeout=0.2)
    assert isinstance(error, UsageError) and "'process'" in str(error)
    with EnvPool(AsyncEcho) as pool:
        assert play_all(pool, [["a"]])[0][1].observation == "a"


def test_a_result_that_came_in_time_is_kept_though_the_loop_was_busy():
    async def main(pool):
        async with pool.lease() as instance:
            await instance.reset(0, None)
            asyncio.get_running_loop().call_soon(time.sleep, 0.6)
            return await instance.step("a", 0.3)

    with EnvPool(Echo) as pool:
        assert asyncio.run(main(pool)).observation == "a"


def test_hung_environments_do_not_block_exit_and_the_others_are_closed(tmp_path):
    script = """
import asyncio, time
from turngym.envs import EnvPool, EnvError
class Env:
    def reset(self, *, seed=None, options=None): return "", {}
    async def step(self, action):
        await asyncio.to_thread(time.sleep, float(action))
        return "", 0, True, False, {}
    def close(self): print("closed", flush=True)
async def play(action):
    async with pool.lease() as instance:
        await instance.reset(0, None)
        await instance.step(action, 0.3)
async def main(): await asyncio.gather(play("1000"), play("0"), return_exceptions=True)
pool = EnvPool(Env)
asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stdout.count("closed"), result.stderr) == (0, 2, "")


def test_cancelling_closes_every_environment_and_leaves_no_thread():
    env, before = recording(), set(threading.enumerate())

    async def main(pool):
        episodes = asyncio.gather(*(play(pool, [action]) for action in ["spin", "a", "spin"]))
        await asyncio.sleep(0.3)
        episodes.cancel()
        await asyncio.wait([episodes])

    with EnvPool(env) as pool:
        asyncio.run(main(pool))
    assert [instance.closes for instance in env.made] == [1, 1, 1]
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()


def test_a_dropped_pool_closes_its_instances():
    env = recording()
    play_all(EnvPool(env), [["a"]])
    gc.collect()
    assert env.made[0].closes == 1


def test_max_envs_caps_the_live_instances_of_a_mixture():
    live, most = set(), []

    class Counted(Echo):
        def __init__(self):
            live.add(self)
            most.append(len(live))

        def close(self):
            live.remove(self)

    with EnvPool([{"env": Counted}, {"env": Counted}], max_envs=3) as pool:
        episodes = play_all(pool, [["a"], ["raise"], ["b"]] * 10)
    assert max(most) == 3 and not live
    assert sum(isinstance(steps, list) for steps in episodes) == 20


def test_a_mixture_follows_its_weights_and_a_seed_always_picks_the_same_member():
    async def pick(pool, seed):
        async with pool.lease(seed) as instance:
            await instance.reset(seed, {"task": "common"})
            return instance.name, instance.task

    async def main(pool):
        return [await pick(pool, seed) for seed in range(400)]

    mixture = [{"env": Echo, "weight": 3, "name": "a"}, {"env": Echo, "name": "b", "tasks": ["x", "y"]}]
    with EnvPool(mixture) as pool:
        picks = asyncio.run(main(pool))
        assert picks == asyncio.run(main(pool))
    counts = collections.Counter(picks)
    assert counts.keys() == {("a", "common"), ("b", "x"), ("b", "y")}
    assert 270 < counts["a", "common"] < 330


def test_a_borrowed_instance_is_played_but_never_closed():
    env = recording()()
    with EnvPool.borrowing(env) as pool:
        assert play_all(pool, [["a"]])[0][1].observation == "a"
        assert isinstance(play_all(pool, [["raise"]])[0], EnvError)
    assert env.closes == 0


@pytest.mark.parametrize(
    ("env", "reward"), [(Echo, -1.0), (AsyncEcho, -2.0), (lambda: gymnasium.Wrapper(Echo()), -1.0), (gymnasium.Env, 0)]
)
def test_finish_adds_a_reward_if_the_environment_has_it(env, reward):
    if env is gymnasium.Env:
        env = type("Plain", (), {"reset": Echo.reset, "step": Echo.step})

    async def main(pool):
        async with pool.lease() as instance:
            await instance.reset(0, None)
            return (await instance.finish("max_turns", 5)).reward

    with EnvPool(env) as pool:
        assert asyncio.run(main(pool)) == reward


def test_tasks_and_info_arrive_unchanged_whatever_the_environment_does_later():
    class Mutating(Echo):
        def reset(self, *, seed=None, options=None):
            self.info = {"task": options["task"], "board": np.zeros(2, np.int8), "choices": ["a"], 3: (1, [2])}
            self.messages = [{"role": "user", "content": "first"}]
            return self.messages, self.info

        def step(self, action):
            self.info["task"]["nested"]["list"].append(2)
            self.info["board"] += 1
            self.info["choices"].append("b")
            self.info[3][1].clear()
            self.messages[0]["content"] = "second"
            return self.messages, np.float32(0.5), np.False_, False, self.info

    task = {"nested": {"list": [1]}, "value": np.float16(2)}
    with EnvPool(Mutating) as pool:
        episodes = play_all(pool, [["a"]] * 2, options={"task": task})
    assert task["nested"] == {"list": [1]}
    for first, second in episodes:
        assert first.info["task"] == task and type(first.info["task"]["value"]) is np.float16
        assert first.info["board"].tolist() == [0, 0] and first.info["board"].dtype == np.int8
        assert (first.info["choices"], first.info[3], first.observation[0]["content"]) == (["a"], (1, [2]), "first")
        assert (second.info["choices"], second.info["task"]["nested"]) == (["a", "b"], {"list": [1, 2]})
        assert (type(second.reward), type(second.terminated)) == (float, bool)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (("a", 0, False, {}), "returned 4 values"),
        (None, "returned None"),
        ((np.zeros(3), 0, False, False, {}), "not ndarray"),
        (([{"content": "no role"}], 0, False, False, {}), "not text"),
        (("a", "1", False, False, {}), "must be a number"),
        (("a", np.ones(2), False, False, {}), "must be a number"),
        (("a", 0, False, {}, False), "must be booleans"),
        (("a", 0, False, False, None), "must be a dict"),
        (("a", 0, False, False, {"choices": "abc"}), "list of one or more strings"),
        (("a", 0, False, False, {"choices": [1, 2]}), "list of one or more strings"),
        (("a", 0, False, False, {"choices": []}), "list of one or more strings"),
        (("a", 0, False, False, {"max_tokens": 0}), "at least 1"),
        (("a", 0, False, False, {"choices": ["a", "b" * 10**7]}), "at most 65,536 characters"),
        (("a", 0, False, False, {"choices_after": "b" * 10**7}), "at most 65,536 characters"),
        (("a", 0, False, False, {"stop_sequences": [1]}), "a list of strings"),
        (("a", 0, False, False, {"tools": [print]}), "function schemas"),
        (("a", 0, True, False, {"success": np.ones(2)}), "must be a boolean"),
        (("a", 0, True, False, {"success": "false"}), "must be a boolean"),
        (([{"role": "assistant", "tool_calls": "f"}], 0, False, False, {}), "not text"),
    ],
)
def test_a_broken_contract_is_a_usage_error_that_names_the_cause(result, message):
    class Broken(Echo):
        def step(self, action):
            return result

    with EnvPool(Broken) as pool:
        [error] = play_all(pool, [["a"]])
    assert isinstance(error, UsageError) and message in str(error) and "Broken" in str(error)


@pytest.mark.parametrize(
    ("reset", "message"),
    [(lambda self: ("a", {}), "seed=None, options=None"), (lambda self, **_: "a", "(observation, info)")],
)
def test_an_old_style_reset_is_a_usage_error(reset, message):
    with EnvPool(type("Old", (Echo,), {"reset": reset})) as pool:
        [error] = play_all(pool, [[]])
    assert isinstance(error, UsageError) and message in str(error)
