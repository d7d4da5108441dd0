"""Environments that seed `random` or `numpy.random` get what they would get alone."""

import asyncio
import random
import threading
import time

import numpy as np
import pytest
from playing import Echo, play, play_all

from turngym.envs import EnvPool


class Global(Echo):
    def __init__(self, generator="random"):
        self.generator = generator

    def draw(self):
        time.sleep(0.0002)
        return str({"random": random, "numpy": np.random}[self.generator].random())

    def reset(self, *, seed=None, options=None):
        {"random": random, "numpy": np.random}[self.generator].seed(seed)
        return self.draw() + self.draw(), {}

    def step(self, action):
        return str({"random": random, "numpy": np.random}[self.generator].random()), 0, False, False, {}


def alone(env, seed, steps):
    state = random.getstate(), np.random.get_state()
    observations = [env.reset(seed=seed)[0]] + [env.step("")[0] for _ in range(steps)]
    random.setstate(state[0]), np.random.set_state(state[1])
    return observations


@pytest.mark.parametrize("generator", ["random", "numpy"])
@pytest.mark.parametrize("seeds", [[5] * 8, [5] * 8, [1, 2, 3, 4] * 8])
def test_a_group_shares_its_task_though_reset_seeds_a_global_generator(generator, seeds):
    with EnvPool(Global, {"generator": generator}, max_envs=12) as pool:
        episodes = play_all(pool, [["a"] * 3] * len(seeds), seeds=seeds)
    assert [[step.observation for step in steps] for steps in episodes] == [
        alone(Global(generator), seed, 3) for seed in seeds
    ]


@pytest.mark.parametrize("env", [Global, [Global, Global, Echo, Global]])
def test_the_first_resets_are_right_too_while_the_seeding_is_being_noticed(env):
    for first in range(12):
        seeds = [first + at // 3 for at in range(12)]
        with EnvPool(env) as pool:
            episodes = play_all(pool, [[]] * len(seeds), seeds=seeds)
        for seed, (step,) in zip(seeds, episodes, strict=True):
            assert step.observation in (f"seed {seed}", *alone(Global(), seed, 0))


def test_the_callers_global_generators_are_left_as_they_were():
    random.seed(1234)
    with EnvPool(Global) as pool:
        play_all(pool, [["a"]] * 4)
    assert random.random() == random.Random(1234).random()


def test_a_reset_that_hangs_in_its_turn_costs_one_episode():
    class Hanging(Global):
        def reset(self, *, seed=None, options=None):
            result = super().reset(seed=seed)
            time.sleep(1000 if seed == 13 else 0)
            return result

    async def main(pool):
        await play(pool, [])
        hung = asyncio.create_task(play(pool, [], seed=13))
        await asyncio.sleep(0.05)
        others = await asyncio.gather(*(play(pool, [], seed) for seed in range(4)))
        assert not hung.done()
        return [[step.observation for step in steps] for steps in others]

    with EnvPool(Hanging) as pool:
        assert asyncio.run(main(pool)) == [alone(Global(), seed, 0) for seed in range(4)]


def test_a_reset_that_is_overdue_does_not_spoil_the_turn_after_it():
    begun, seeded, ended = threading.Event(), threading.Event(), threading.Event()

    class Late(Global):
        def reset(self, *, seed=None, options=None):
            if seed == 13 and not ended.is_set():
                begun.wait(10), random.seed(13), seeded.set(), ended.wait(10)
            random.seed(seed)
            if seed == 1:
                begun.set(), seeded.wait(10)
            return self.draw() + self.draw(), {}

    async def main(pool):
        await play(pool, [])
        late = asyncio.create_task(play(pool, [], seed=13))
        await asyncio.sleep(0.1)
        (step,) = await play(pool, [], seed=1)
        ended.set()
        return [step.observation, (await late)[0].observation]

    with EnvPool(Late) as pool:
        assert asyncio.run(main(pool)) == alone(Global(), 1, 0) + alone(Global(), 13, 0)


def test_steps_that_wait_do_not_take_turns():
    barrier = threading.Barrier(30)

    class Waiting(Global):
        def step(self, action):
            return str(barrier.wait(2)), 0, False, False, {}

    async def main(pool):
        async def episode(seed):
            async with pool.lease(seed) as instance:
                await instance.reset(seed, None)
                await ready.wait()
                return await instance.step("a")

        ready = asyncio.Barrier(30)
        return await asyncio.gather(*map(episode, range(30)))

    with EnvPool(Waiting) as pool:
        assert len({step.observation for step in asyncio.run(main(pool))}) == 30
