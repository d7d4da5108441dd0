"""Rounds that are played ahead of the updates, on a thread."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...agents import Request
from ...envs.support.background import in_thread
from ...interactions import Episode, read_episodes
from .sources import Rounds, too_many_failures, write

if TYPE_CHECKING:
    from ..trainer import Trainer


class RoundsAhead(Rounds):
    """A queue of rounds that a copy of the model plays while the trainer updates.

    Syncs and rounds run in the order in which they were queued, so timing never decides who plays what.
    """

    overlaps = True

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._playing: dict[int, futures.Future[list[Episode]]] = {}
        """This rank's part of each round, by its first task."""
        self._played: dict[int, list[Episode]] = {}
        self._last: futures.Future[Any] | None = None
        self._agent: _Cancellable | None = None

    def latest(self) -> Any:
        self.settle()
        return super().latest()

    def settle(self) -> None:
        for task in sorted(self._playing):
            self._collect(task)
        if self._last:
            self._last.result()

    def save(self, folder: Path) -> None:
        """With the rounds that older weights played, which a resumed run could not play again, unless they failed."""
        super().save(folder)
        for task, episodes in self._played.items():
            if task >= self._task and not too_many_failures(episodes):
                write(folder / "buffer" / f"round-{task}.jsonl", episodes)

    def load(self, folder: Path) -> None:
        self.settle()
        super().load(folder)
        files = folder.glob("buffer/round-*.jsonl")
        self._played = {int(file.stem.split("-")[1]): list(read_episodes(file)) for file in files}

    def __exit__(self, *error: object) -> None:
        if self._agent:
            self._agent.cancel()
        super().__exit__(*error)
        futures.wait(filter(None, [self._last]), 30)
        self._playing, self._last, self._agent = {}, None, None
        self._played = {task: each for task, each in self._played.items() if not too_many_failures(each)}

    def _next(self, step: int, first: int) -> list[Episode]:
        config, now = self.config, self._task
        if self._sync_is_due(step, self._version):
            self._queue(self.actor.capture())
            self._version = step - 1
        for task in range(now, now + self._rounds_due(step) * config.groups, config.groups):
            if task not in self._playing and task not in self._played:
                self._queue_round(task)
        self._collect(now)
        # A strategy that plays only now and then finds a round that has waited for too long.
        if step - 1 - self._played[now][0].policy_version > config.most_stale:
            self._queue_round(now)
            self._collect(now)
        self._played = {task: episodes for task, episodes in self._played.items() if task >= now}
        return self._played[now]

    def _collect(self, task: int) -> None:
        if task in self._playing:
            self._played[task] = self._whole(self._playing[task].result())
            del self._playing[task]

    def _queue_round(self, task: int) -> None:
        agent = self._agent = self._agent or _Cancellable(self.actor.agent)
        self._playing[task] = self._queue(lambda: self._play(agent, task, 0, 0, self.config.group_size))

    def _queue(self, job: Callable[[], Any]) -> futures.Future[Any]:
        before = self._last

        def run() -> Any:
            if before:
                before.result()
            return job()

        self._last = in_thread(run)
        return self._last


class _Cancellable:
    """An agent whose rollouts another thread can end, even while every episode waits for its environment."""

    def __init__(self, agent: Any) -> None:
        self._agent, self._cancelled = agent, False
        self._rollout: asyncio.Task[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    async def reply(self, request: Request) -> Any:
        return await self._agent.reply(request)

    async def __aenter__(self) -> None:
        self._rollout = asyncio.current_task()
        if self._cancelled:
            raise asyncio.CancelledError
        self._agent.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self._agent.__exit__(*error)

    def cancel(self) -> None:
        self._cancelled = True
        if self._rollout:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                self._rollout.get_loop().call_soon_threadsafe(self._rollout.cancel)
