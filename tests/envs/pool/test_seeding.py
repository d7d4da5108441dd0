"""Environments that seed the global generator of `random`, numpy or torch get what they would get alone."""

import asyncio
import copy
import gc
import importlib
import os
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from playing import Echo, play, play_all

from turngym.envs import Action, EnvError, EnvPool, ToolCall, ToolEnv, UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*seeds the global generator")


def seed_with(way, seed):
    """Seed a global generator in one `way`, and give the function that draws from it."""
    if way == "random":
        random.seed(seed)
    elif way == "random.setstate":
        random.setstate(random.Random(seed).getstate())
    elif way == "numpy":
        np.random.seed(seed)
    elif way == "numpy.set_state":
        np.random.set_state(np.random.RandomState(seed).get_state())
    elif way == "random, in a thread":
        (thread := threading.Thread(target=random.seed, args=[seed])).start()
        thread.join()
    else:
        torch = importlib.import_module("torch")
        importlib.import_module("torch._dynamo")  # As in any training run. It wraps `manual_seed`.
        (torch.default_generator if way == "torch's generator" else torch).manual_seed(seed)
        return lambda: torch.rand(()).item()
    return random.random if way.startswith("random") else np.random.random


class Dice(Echo):
    """Seeds at call number `when` of each episode, where 0 is the reset. From then on it waits and draws."""

    def __init__(self, way="random", when=0, held=None):
        self.way, self.when = way, when

    def observe(self):
        if self.calls == self.when:
            self.draw = seed_with(self.way, self.seed)
        self.calls += 1
        time.sleep(0.001)
        return str(self.draw())

    def reset(self, *, seed=None, options=None):
        self.seed, self.calls, self.draw = seed, 0, lambda: seed
        return self.observe(), {"pid": os.getpid()}

    def step(self, action):
        return self.observe(), 0, False, False, {}


class AsyncDice(Dice):
    async def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)

    async def step(self, action):
        return await asyncio.to_thread(super().step, action)


class GuardedDice(Dice):
    def observe(self):
        try:
            return super().observe()
        except BaseException:
            return "swallowed"


def alone(seed, steps, **arguments):
    env = Dice(**arguments)
    return [env.reset(seed=seed)[0]] + [env.step("")[0] for _ in range(steps)]


def seen(episodes):
    return [[step.observation for step in steps] for steps in episodes]


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        (Dice, {"way": "random"}),
        (Dice, {"way": "numpy"}),
        (Dice, {"way": "random.setstate", "when": 2}),
        (AsyncDice, {"way": "numpy.set_state"}),
        (AsyncDice, {"way": "random", "when": 2}),
        (GuardedDice, {"way": "random"}),
        (Dice, {"way": "random, in a thread"}),
        (AsyncDice, {"way": "random, in a thread", "when": 2}),
        (Dice, {"way": "random", "held": threading.Lock()}),
        (AsyncDice, {"way": "numpy", "when": 1, "held": threading.Lock()}),
        pytest.param(Dice, {"way": "torch", "held": threading.Lock()}, marks=pytest.mark.slow),
        pytest.param(Dice, {"way": "torch"}, marks=pytest.mark.slow),
        pytest.param(Dice, {"way": "torch's generator"}, marks=pytest.mark.slow),
    ],
)
def test_every_episode_gets_the_draws_of_its_own_seed(env, arguments):
    seeds = [5, 5, 6, 5, 7, 6] * 2
    expected = [alone(seed, 3, **arguments) for seed in seeds]
    with EnvPool(env, arguments, max_envs=3 if arguments["way"] == "torch" else 8) as pool:
        assert seen(play_all(pool, [["a"] * 3] * len(seeds), seeds=seeds)) == expected


def test_a_program_that_seeds_in_the_thread_that_plays_moves_nothing():
    def program():
        with EnvPool(Dice, {"when": None}) as pool:
            random.seed(0)
            return play_all(pool, [["a"]], seeds=[1])[0][0].info["pid"]

    with ThreadPoolExecutor() as executor:
        assert executor.submit(program).result() == os.getpid()


def test_borrowed_instances_get_their_own_draws_and_stay_in_this_process():
    async def main():
        return await asyncio.gather(*(play(pool, ["a"] * 3, seed) for seed, pool in enumerate(pools)))

    envs = [Dice() for _ in range(8)]
    pools = [EnvPool.borrowing(env) for env in envs]
    assert seen(asyncio.run(main())) == [alone(seed, 3) for seed in range(8)]
    assert [env.calls for env in envs] == [4] * 8


def test_only_the_member_of_a_mixture_that_seeds_is_moved_and_the_user_is_told_once():
    class Harmless(Echo):
        def __init__(self):
            random.seed(0)

        def reset(self, *, seed=None, options=None):
            random.Random(seed).seed(1), np.random.RandomState(seed), random.random(), np.random.random()
            copy.deepcopy(np.random.get_bit_generator())
            return "harmless", {"pid": os.getpid()}

    with pytest.warns(match="Dice seeds the global generator of random") as told, EnvPool([Dice, Harmless]) as pool:
        firsts = [steps[0] for steps in play_all(pool, [[]] * 12)]
    assert len(told) == 1
    assert {(step.observation == "harmless", step.info["pid"] == os.getpid()) for step in firsts} == {(1, 1), (0, 0)}


def test_the_next_pool_does_not_import_the_environment_again_unless_something_has_changed(tmp_path, monkeypatch):
    code = """
import os, random
class Env:
    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        return f"{WORD} {os.environ.get('MOOD')}", {"helper": os.getppid()}
    def step(self, action): ...
"""

    def first_step():
        with EnvPool(f"{file}:Env") as pool:
            return play_all(pool, [[]])[0][0]

    monkeypatch.setattr(sys, "path", sys.path[:])
    (file := tmp_path / "kept_game.py").write_text(f"WORD = 'old'{code}")
    helper = psutil.Process(first_step().info["helper"])
    assert first_step().info["helper"] == helper.pid
    monkeypatch.setenv("MOOD", "glad")
    assert first_step().observation == "old glad"
    file.write_text(f"WORD = 'edited'{code}")
    assert first_step().observation == "edited glad"
    gc.collect()
    helper.wait(60)  # Only the newest is kept.


def test_a_module_that_seeds_when_it_is_imported_moves_nothing(tmp_path, monkeypatch):
    (tmp_path / "seeds_on_import.py").write_text("import random\nrandom.seed(0)")
    monkeypatch.syspath_prepend(tmp_path)

    class Importing(Echo):
        def reset(self, *, seed=None, options=None):
            return importlib.import_module("seeds_on_import").__name__, {"pid": os.getpid()}

    with EnvPool(Importing) as pool:
        assert play_all(pool, [[]])[0][0].info["pid"] == os.getpid()


@pytest.mark.slow
def test_compiling_a_model_moves_nothing():
    class Compiling(Echo):
        def reset(self, *, seed=None, options=None):
            torch = importlib.import_module("torch")
            return str(torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))), {"pid": os.getpid()}

    with EnvPool(Compiling) as pool:
        assert play_all(pool, [[]])[0][0].info["pid"] == os.getpid()


@pytest.mark.slow
def test_an_own_loop_and_a_tool_that_seed_get_their_own_draws():
    def loop(client, task, seed):
        random.seed(seed)
        for _ in range(2):
            client.chat.completions.create(model="", messages=[{"role": "user", "content": str(random.random())}])
        return 1

    def roll(seed: int):
        random.seed(seed)
        time.sleep(0.001)
        return random.random()

    draws = [[str(own.random()) for _ in range(2)] for own in map(random.Random, range(3))]
    with EnvPool(loop) as pool:
        episodes = seen(play_all(pool, [[Action("a")]] * 3))
    assert [[messages[0]["content"] for messages in episode] for episode in episodes] == draws
    scripts = [[Action(tool_calls=[ToolCall("id", "roll", {"seed": seed})])] for seed in range(3)]
    with EnvPool(ToolEnv, {"tools": [roll]}) as pool:
        episodes = seen(play_all(pool, scripts, options={"task": {"prompt": "Roll.", "answer": 1}}))
    assert [episode[1][0]["content"] for episode in episodes] == [first for first, _ in draws]


@pytest.mark.slow
def test_seeding_is_noticed_in_the_call_that_first_imports_torch():
    script = """
import asyncio, os
from turngym.envs import EnvPool
class Env:
    def reset(self, *, seed=None, options=None):
        import torch
        torch.manual_seed(seed)
        return str(os.getpid()), {}
    def step(self, action): ...
async def main():
    async with EnvPool(Env).lease() as instance:
        assert (await instance.reset(0, None)).observation != str(os.getpid())
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("held", [None, threading.Lock()])
def test_the_callers_global_generators_are_left_as_they_were(held):
    random.seed(1234), np.random.seed(1234)
    with EnvPool(Dice, {"held": held}) as pool:
        play_all(pool, [["a"]] * 4)
    assert random.random() == random.Random(1234).random()
    copied = pickle.loads(saved := pickle.dumps(np.random.get_bit_generator()))
    assert np.random.random() == np.random.RandomState(1234).random() == np.random.RandomState(copied).random()
    assert b"turngym" not in saved


def test_a_generator_that_is_only_drawn_from_follows_the_seed_too():
    class Mixed(Dice):
        def step(self, action):
            return str(np.random.random()), 0, False, False, {}

    with EnvPool(Mixed) as pool:
        one, same, other = seen(play_all(pool, [["a"]] * 3, seeds=[1, 1, 2]))
    assert one == same and one[1] != other[1]


def test_steps_that_wait_do_so_side_by_side_and_one_that_hangs_costs_one_episode(tmp_path):
    class Meeting(Dice):
        def step(self, action):
            (tmp_path / str(self.seed)).touch()
            while action == "hang" or len(os.listdir(tmp_path)) < 6:
                time.sleep(0.01)
            return super().step(action)

    async def main(pool):
        hung = play(pool, ["hang"], 0, timeout=0.5)
        return await asyncio.gather(hung, *(play(pool, ["a"], seed) for seed in range(1, 6)), return_exceptions=True)

    with EnvPool(Meeting) as pool:
        hung, *others = asyncio.run(main(pool))
    assert hung.end == "timeout" and seen(others) == [alone(seed, 1) for seed in range(1, 6)]


def test_an_episode_that_cannot_be_played_again_fails_and_the_next_is_right():
    class Unrepeatable(Dice):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0] + os.urandom(8).hex(), {}

    with EnvPool(Unrepeatable, {"when": 1}) as pool:
        [error] = play_all(pool, [["a"]])
        assert isinstance(error, EnvError) and "went another way" in str(error)
        assert seen(play_all(pool, [["a"]]))[0][1] == alone(0, 1, when=1)[1]


def test_a_hang_among_instances_that_take_turns_stops_the_run_and_blocks_no_later_one():
    class Hanging(Dice):
        def step(self, action):
            return Echo.step(self, action)

    with EnvPool(Hanging, {"held": threading.Lock()}) as pool:
        [error] = play_all(pool, [["hang"]], timeout=0.1)
        assert isinstance(error, UsageError) and "'process'" in str(error)
        assert seen(play_all(pool, [[]])) == [alone(0, 0)]
