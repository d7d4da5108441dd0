"""Plays own_loop.py for `turngym proxy`, until its run ends:  python proxy_worker.py http://127.0.0.1:8800"""

import asyncio
import os
import sys

import httpx
from openai import AsyncOpenAI
from own_loop import play

TOKEN = os.environ.get("TURNGYM_PROXY_TOKEN", "none")


async def work(proxy, client):
    while (answer := await proxy.post("/v1/episodes", json={})).status_code != 410:
        episode = answer.raise_for_status().json()
        verdict = await play(client.with_options(base_url=episode["base_url"]), episode["task"], episode["seed"])
        await proxy.post(episode["base_url"] + "/reward", json=verdict)


async def main(url, at_once=32):
    async with (
        httpx.AsyncClient(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=None) as proxy,
        AsyncOpenAI(base_url=url, api_key=TOKEN) as client,
    ):
        await asyncio.gather(*(work(proxy, client) for _ in range(at_once)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
