"""Run a rollout on an event loop of its own, so that it works from plain code and inside a notebook's loop alike."""

import asyncio
import atexit
import functools
import gc
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from ..agents import release_threads

_DONE: Any = object()
_YOUNG_OBJECTS = 20_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Let the garbage collector wait for more new objects than the turns in flight hold.

    It would otherwise take those for long-lived, and so walk all of torch's objects every few thousand turns.
    """
    young, *older = gc.get_threshold()
    if raised := 0 < young < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS, *older)
    try:
        yield
    finally:
        if raised:
            gc.set_threshold(young, *older)


def iterate[T](
    produce: Callable[[Callable[[T], Awaitable[None]]], Coroutine[Any, Any, None]], ahead: int
) -> Generator[T]:
    """Yield what `produce` emits, letting it run at most `ahead` items ahead.

    If the consumer stops, by Ctrl-C too, the producer is cancelled and has cleaned up before this returns.
    """
    items: SimpleQueue[T] = SimpleQueue()
    loop, room = asyncio.new_event_loop(), asyncio.Semaphore(ahead)

    async def emit(item: T) -> None:
        await room.acquire()
        items.put(item)

    task = loop.create_task(produce(emit))

    def serve() -> None:
        try:
            while not task.done():  # a SystemExit in any task stops the loop before that task's parent has cleaned up
                with suppress(BaseException):  # the consumer raises it, from `task.result`
                    loop.run_until_complete(task)
            loop.run_until_complete(loop.shutdown_asyncgens())
        finally:
            loop.close()
            items.put(_DONE)

    def tell(callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(callback)

    @functools.cache  # once: a generator that is open at exit is closed later, when this module's names are gone
    def stop() -> None:
        tell(task.cancel)
        thread.join()
        atexit.unregister(stop)

    thread = threading.Thread(target=serve, name="turngym-rollout", daemon=True)
    release_threads()
    thread.start()
    atexit.register(stop)  # a thread that is still inside torch when Python exits aborts the process
    try:
        while (item := items.get()) is not _DONE:
            yield item
            tell(room.release)
        task.result()
    finally:
        stop()


def wait_for[T](work: Coroutine[Any, Any, T]) -> T:
    async def produce(emit: Callable[[T], Awaitable[None]]) -> None:
        await emit(await work)

    (result,) = iterate(produce, 1)
    return result
