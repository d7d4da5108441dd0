"""`turngym proxy`: own loops in other processes. Each takes an episode, plays it at its address, and gives its reward.

The run decides which episodes there are, so groups, steps and evaluation work as they do for any environment.
"""

import asyncio
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, FiniteFloat

from ..envs import CrashError, EnvError
from ..envs.adapters.own_loop import CompletionServer, LoopEnv
from ..envs.http.serving import Answer, Post, Routes
from ..envs.support.background import settle


class _Verdict(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    reward: FiniteFloat | bool | None
    error: str | None = None
    outage: bool = False


class _Offer(NamedTuple):
    """An episode that the run wants played."""

    key: str
    task: Any
    seed: int | None
    taken: asyncio.Future[None]
    """Cancelled if the episode ends first."""


class Proxy(CompletionServer):
    """Listens inside a `with` block. Its `environment` is the `env` of a rollout or a training run.

    A worker has `timeout` seconds from taking an episode to its first request. The wait for a worker counts
    towards `reset_timeout`, so set that high.
    """

    token_env = "TURNGYM_PROXY_TOKEN"

    def __init__(self, host: str = "127.0.0.1", port: int = 0, token: str | None = None, timeout: float = 300) -> None:
        super().__init__(host, port, token)
        self.timeout = timeout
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
        verdict, env = post.read(_Verdict), self.episodes.get(key)
        if not isinstance(env, _Offered) or env.verdict.done():
            return self.refuse(410, "this episode has ended, or never began")
        env.verdict.set_result(verdict)
        return 200, {}

    async def _begin(self, post: Post) -> Answer:
        while (offer := await self.untaken.get()) and offer.taken.cancelled():
            pass
        if offer is None or post.gone():
            self.untaken.put_nowait(offer)
            return self.refuse(410, "the run has ended")
        offer.taken.set_result(None)
        return 200, {"base_url": f"http://{post.host}/v1/episodes/{offer.key}", "task": offer.task, "seed": offer.seed}


class _Offered(LoopEnv):
    server: Proxy

    async def play(self, task: Any, seed: int | None) -> Any:
        self.verdict, timeout = asyncio.Future[_Verdict](), self.server.timeout
        self.server.untaken.put_nowait(offer := _Offer(self.key, task, seed, asyncio.Future()))
        await offer.taken
        await asyncio.wait([self.verdict], timeout=timeout)
        if not (self.verdict.done() or self.requests):
            raise EnvError(f"a worker took the episode, and sent no request in {timeout:g} s", "timeout")
        verdict = await self.verdict
        if verdict.reward is None:
            kind = EnvError if verdict.outage else CrashError
            raise kind(f"the worker gave no reward: {verdict.error or 'it did not say why'}")
        return verdict.model_dump(exclude={"error", "outage"})
