"""A small environment that misbehaves on request, and a way to play lists of actions through a pool."""

import asyncio
import os
import sys
import time

import gymnasium


class Echo(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return f"seed {seed}", {}

    def step(self, action):
        if action == "raise":
            raise ValueError("boom")
        if action == "sys.exit":
            sys.exit(3)
        if action == "os._exit":
            os._exit(3)
        if action == "hang":
            time.sleep(1000)
        while action == "spin":
            pass
        reward = {"nan": float("nan"), "inf": float("inf"), "none": None}.get(action, 1.0)
        return str(action), reward, False, False, {}

    def finish(self, end):
        return -1.0


async def play(pool, actions, seed=0, options=None, timeout=30):
    """The steps of one episode, its reset first."""
    async with pool.lease(seed) as instance:
        steps = [await instance.reset(seed, options, 60)]
        for action in actions:
            steps.append(await instance.step(action, timeout))
            if steps[-1].terminated or steps[-1].truncated:
                break
        return steps


def play_all(pool, scripts, seeds=None, **settings):
    """Play all scripts at once. A failed episode gives its exception."""

    async def main():
        episodes = [play(pool, script, seeds[at] if seeds else at, **settings) for at, script in enumerate(scripts)]
        return await asyncio.gather(*episodes, return_exceptions=True)

    return asyncio.run(main())
