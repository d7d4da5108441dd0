"""`turngym proxy`: own loops in other processes. Each takes an episode, plays it at its address, and gives its reward.

The run decides which episodes there are, so groups, steps and evaluation work as they do for any environment.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, FiniteFloat

from ..envs import EnvError
from ..envs.adapters.own_loop import CompletionServer, LoopEnv
from ..envs.http.serving import Answer, Post, Routes
from ..envs.support.background import settle
from ..envs.support.errors import CrashError


class _Verdict(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    reward: FiniteFloat | bool | None
    error: str | None = None
    outage: bool = False


@dataclass
class _Offer:
    """An episode that the run wants played."""

    key: str
    task: Any
    seed: int | None
    taken: asyncio.Event
    verdict: asyncio.Future[_Verdict]


class Proxy(CompletionServer):
    """Listens inside a `with` block. Its `environment` is the `env` of a rollout or a training run.

    A worker has `timeout` seconds from taking an episode to its first request. The wait for a worker counts
    towards `reset_timeout`, so set that high.
    """

    token_env = "TURNGYM_PROXY_TOKEN"

    def __init__(self, host: str = "127.0.0.1", port: int = 0, token: str | None = None, timeout: float = 300) -> None:
        super().__init__(host, port, token)
        self.timeout = timeout
        self.offers: dict[str, _Offer] = {}
        self.untaken: asyncio.Queue[_Offer | None] = asyncio.Queue()
        """None, once the run is over."""

    def environment(self) -> LoopEnv:
        return _Offered(self)

    def __enter__(self) -> Self:
        return settle(self.__aenter__())  # On the event loop of async environments.

    def __exit__(self, *error: object) -> None:
        settle(self._dismiss())

    async def _dismiss(self) -> None:
        self.untaken.put_nowait(None)
        await asyncio.sleep(0.5)  # For workers that have just given a reward, and are about to ask for more.
        await self.__aexit__()

    def routes(self) -> Routes:
        return super().routes() | {"/v1/episodes": self._begin, "/v1/episodes/{key}/reward": self._reward}

    async def _reward(self, post: Post, key: str) -> Answer:
        verdict, offer = post.read(_Verdict), self.offers.get(key)
        if offer is None or offer.verdict.done():
            return self.refuse(410, "this episode has ended, or never began")
        offer.verdict.set_result(verdict)
        return 200, {}

    async def _begin(self, post: Post) -> Answer:
        while (offer := await self.untaken.get()) and offer.key not in self.offers:
            pass
        if offer is None or post.gone():
            self.untaken.put_nowait(offer)
            return self.refuse(410, "the run has ended")
        offer.taken.set()
        return 200, {"base_url": f"http://{post.host}/v1/episodes/{offer.key}", "task": offer.task, "seed": offer.seed}


class _Offered(LoopEnv):
    def __init__(self, proxy: Proxy) -> None:
        super().__init__(proxy)
        self._proxy = proxy

    async def play(self, task: Any, seed: int | None) -> Any:
        proxy, offer = self._proxy, _Offer(self.key, task, seed, asyncio.Event(), asyncio.Future())
        proxy.offers[offer.key] = offer
        proxy.untaken.put_nowait(offer)
        try:
            await offer.taken.wait()
            await asyncio.wait([offer.verdict], timeout=proxy.timeout)
            if not (offer.verdict.done() or self.requests):
                raise EnvError(f"a worker took the episode, and sent no request in {proxy.timeout:g} s", "timeout")
            verdict = await offer.verdict
        finally:
            del proxy.offers[offer.key]
        if verdict.reward is None:
            kind = EnvError if verdict.outage else CrashError
            raise kind(f"the worker gave no reward: {verdict.error or 'it did not say why'}")
        return verdict.model_dump(exclude={"error", "outage"})
