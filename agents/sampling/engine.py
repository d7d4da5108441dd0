"""Runs a sampler in a thread of its own, so that episodes can come and go while the model computes."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol, Self

import torch

from ..model.threads import release_threads
from .generation import Generation

_LULL, _LONGEST_WAIT = 0.001, 0.02


class Stepper(Protocol):
    def step(self, generations: list[Generation]) -> None:
        """Advance some of the unfinished `generations`, which are in order of arrival."""
        ...


class Engine:
    """A sampler on a local model. `start` builds a stepper from the weights, and `stamp` changes when they do."""

    def __init__(self, start: Callable[[], Stepper], stamp: Callable[[], Callable[[], object]]) -> None:
        self._start, self._stamp = start, stamp
        self._lock = threading.Lock()
        self._users = self._entries = 0

    def __enter__(self) -> Self:
        self._entries += 1
        self._add_user()
        return self

    def _add_user(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._inbox: SimpleQueue[tuple[Generation, asyncio.Future[None]] | None] = SimpleQueue()
                self._thread = threading.Thread(target=self._serve, name="turngym-sampler", daemon=True)
                release_threads()
                self._thread.start()

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._inbox.put(None)
                self._thread.join()

    async def complete(self, generation: Generation) -> None:
        if generation.stop:
            return
        self._add_user()  # outside any rollout, the thread runs until the last reply is written
        try:
            done = asyncio.get_running_loop().create_future()
            self._inbox.put((generation, done))
            await done
        finally:
            self.__exit__()

    @torch.inference_mode()
    def _serve(self) -> None:
        waiting: dict[Generation, asyncio.Future[None]] = {}
        stepper, built_from, stamp = None, None, self._stamp()
        while self._admit(waiting):
            failure = None
            try:
                if (now := (self._entries, stamp())) != built_from:  # no cached key may outlive an update
                    stepper = None  # its pool is freed before the next is sized
                    stepper, built_from = self._start(), now
                if stepper and (live := [generation for generation, done in waiting.items() if not done.cancelled()]):
                    stepper.step(live)
            except Exception as error:
                failure, built_from = error, None
            ended = [
                generation for generation, done in waiting.items() if failure or generation.stop or done.cancelled()
            ]
            _wake([waiting.pop(generation) for generation in ended], failure)

    def _admit(self, waiting: dict[Generation, asyncio.Future[None]]) -> bool:
        """Take in new generations; False means stop. An idle engine waits out a burst, since a pass costs more."""
        idle = not waiting
        with suppress(Empty):
            item = self._inbox.get(block=idle)
            deadline = time.monotonic() + _LONGEST_WAIT
            while item is not None:
                waiting[item[0]] = item[1]
                item = self._inbox.get(idle and time.monotonic() < deadline, _LULL)
            return False
        return True


def _wake(futures: list[asyncio.Future[None]], failure: Exception | None) -> None:
    def resolve(some: list[asyncio.Future[None]]) -> None:
        for future in some:
            if not future.done():
                future.set_exception(failure) if failure else future.set_result(None)

    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for future in futures:
        by_loop[future.get_loop()].append(future)
    for loop, some in by_loop.items():
        with suppress(RuntimeError):  # that rollout was interrupted, and its loop is closed
            loop.call_soon_threadsafe(resolve, some)
