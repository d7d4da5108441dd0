"""The sampler's thread lives as long as anyone waits for it, and no longer."""

import asyncio
import threading

import tiny

from turngym.agents import Request, Sampling


def test_replies_awaited_together_outside_a_rollout_all_end():
    agent, greedy = tiny.agent(), Sampling(temperature=0)
    requests = [Request([{"role": "user", "content": "Go."}], max_tokens=most, sampling=greedy) for most in (1, 200)]

    async def together():
        return await asyncio.wait_for(asyncio.gather(*map(agent.reply, requests)), 20)

    before = set(threading.enumerate())
    assert [reply.action.usage[1] for reply in asyncio.run(together())] == [1, 200]
    assert set(threading.enumerate()) <= before
