"""An agent that brings its own loop, turned inside out: its requests are observations, and actions answer them.

A request that adds to the last one and its reply is observed as just the added messages, so the sequence goes on from
the sampled tokens. Any other request replaces the history, which begins a new sequence of the same episode.
"""

import asyncio
import functools
import inspect
import secrets
import ssl
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium

from ..contract import Action, End, Message
from ..http.completions import ChatRequest
from ..http.serving import Answer, HttpServer, Post, Routes
from ..support.errors import EnvError
from ..support.loading import check_arguments, format_error
from ..support.signatures import signature_of

_BUDGET_SPENT = "the episode has reached its budget"


class _Asked(NamedTuple):
    request: ChatRequest
    answer: asyncio.Future[Answer]
    gone: Callable[[], bool]


class CompletionServer(HttpServer):
    """Serves chat completions under `/v1/episodes/KEY`, for each episode in `episodes`. A key is a secret."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0, token: str | None = None) -> None:
        super().__init__(host, port, token)
        self.episodes: dict[str, LoopEnv] = {}

    def routes(self) -> Routes:
        return {"/v1/episodes/{key}/chat/completions": self._complete}

    async def _complete(self, post: Post, key: str) -> Answer:
        if key not in self.episodes:
            return self.refuse(410, "this episode has ended, or never began")
        return await self.episodes[key].ask(post.read(ChatRequest), post.gone)


class LoopEnv(gymnasium.Env):
    """Plays whatever sends requests to `server`, one request a turn, in the order in which they arrive."""

    def __init__(self, server: CompletionServer) -> None:
        self.server, self.key = server, ""
        self.requests = 0
        """How many the episode has had."""
        self._loop: asyncio.Task[Any] | None = None
        self._waiting: set[asyncio.Future[Answer]] = set()
        self._refusal: Answer | None = None

    async def play(self, task: Any, seed: int | None) -> Any:
        """Run the agent against the episode `self.key`. Gives a reward, or a dict with `reward` and further `info`."""
        raise NotImplementedError

    async def ask(self, request: ChatRequest, gone: Callable[[], bool]) -> Answer:
        if self._refusal:
            return self._refusal
        self._waiting.add(answer := asyncio.get_running_loop().create_future())
        answer.add_done_callback(self._waiting.discard)
        self.requests += 1
        self._queue.put_nowait(_Asked(request, answer, gone))
        return await answer

    async def reset(self, *, seed: int | None = None, options: Any = None) -> Any:  # pyright: ignore
        await self._end()
        self.key, self.requests, self._refusal = secrets.token_hex(16), 0, None
        self.server.episodes[self.key] = self
        queue = self._queue = asyncio.Queue[_Asked | None]()
        self._loop = asyncio.create_task(self._outcome((options or {}).get("task"), seed))
        self._loop.add_done_callback(lambda _: queue.put_nowait(None))
        if not await self._next_request():
            await self._result()
            raise EnvError("the loop ended without a request to its client, so there is nothing to learn from")
        return self._from_the_start()

    async def step(self, action: Action) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        asked = self._asked
        asked.answer.set_result((200, asked.request.completion(action)))
        if not await self._next_request():
            reward, info = await self._result()
            return [], reward, True, False, info
        if added := self._asked.request.added_to(asked.request, action):
            return added, 0.0, False, False, self._asked.request.steering()
        messages, info = self._from_the_start()
        return messages, 0.0, False, False, info | {"replace_history": True}

    async def finish(self, end: End) -> Any:
        """Refuse further requests. The loop may catch that and still give a reward; if not, the ending has no price."""
        code = "context_length_exceeded" if end == "context_full" else end
        self._refuse((400, {"error": {"message": f"{_BUDGET_SPENT}: {end}", "code": code}}))
        try:
            return await self._result()
        except Exception as error:
            if _BUDGET_SPENT not in format_error(error):  # Frameworks wrap errors in their own.
                raise
            return None

    async def close(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        await self._end()

    async def _outcome(self, task: Any, seed: int | None) -> Any:
        try:
            return await self.play(task, seed)
        except BaseException as error:  # SystemExit too, which would stop every episode's event loop.
            return error

    async def _next_request(self) -> bool:
        """Wait for a request that is still wanted. False once the loop has ended."""
        while (asked := await self._queue.get()) and self._loop and not self._loop.done():
            if not asked.gone():
                self._asked = asked
                return True
        return False

    def _from_the_start(self) -> tuple[list[Message], dict[str, Any]]:
        request = self._asked.request
        return request.chat(), request.steering() | {"tools": request.offered_tools}

    async def _result(self) -> tuple[Any, dict[str, Any]]:
        assert self._loop
        outcome = await self._loop
        await self._end()
        if isinstance(outcome, BaseException):
            raise outcome
        info = dict(outcome) if isinstance(outcome, Mapping) else {"reward": outcome}
        return info.pop("reward", None), info

    def _refuse(self, refusal: Answer) -> None:
        self._refusal = refusal
        for answer in [each for each in self._waiting if not each.done()]:
            answer.set_result(refusal)

    async def _end(self) -> None:
        self.server.episodes.pop(self.key, None)
        self._refuse(self.server.refuse(410, "this episode has ended"))
        if self._loop and self._loop.cancel():
            await asyncio.wait([self._loop], timeout=1)


class OwnLoop(LoopEnv):
    """Calls `play(client, task, **arguments)` for each episode, with `seed` too if it has that parameter.

    An `async def` gets an `openai.AsyncOpenAI`. A plain function gets an `openai.OpenAI`, and a thread.
    """

    def __init__(self, play: Callable[..., Any], /, **arguments: Any) -> None:
        super().__init__(CompletionServer())
        self._play, self._is_async = functools.partial(play, **arguments), inspect.iscoroutinefunction(play)
        self._takes_seed = "seed" in signature_of(play).parameters.keys() - arguments.keys()
        self._http: Any = None

    @classmethod
    def factory(cls, play: Callable[..., Any], arguments: Mapping[str, Any], name: str) -> Callable[[], OwnLoop]:
        """What makes instances, once all has been checked that can be."""
        seed = {"seed": 0} if "seed" in signature_of(play).parameters else {}
        check_arguments(play, {**seed, **arguments}, f"{name} is called as play(client, task, **env_args)", 2)
        return functools.partial(cls, play, **arguments)

    async def play(self, task: Any, seed: int | None) -> Any:
        import openai  # It takes half a second, which no other environment should pay.

        if self._http is None:
            await self.server.__aenter__()
        if self._http is None or self._http.is_closed:
            # Loopback needs neither the user's HTTP proxy, nor certificates, which are slow to load.
            kind = openai.DefaultAsyncHttpxClient if self._is_async else openai.DefaultHttpxClient
            self._http = kind(trust_env=False, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        address = f"{self.server.url}/v1/episodes/{self.key}"
        client = (openai.AsyncOpenAI if self._is_async else openai.OpenAI)(
            base_url=address, api_key="turngym", http_client=self._http, timeout=None, max_retries=0
        )
        call = functools.partial(self._play, client, task, **({"seed": seed} if self._takes_seed else {}))
        return await (call() if self._is_async else asyncio.to_thread(call))

    async def close(self) -> None:
        await super().close()
        if http := self._http:
            self._http = None
            await (http.aclose() if self._is_async else asyncio.to_thread(http.close))
            await self.server.__aexit__()
