"""The source that plays rollouts ahead of the updates, on a thread."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

from ...agents import Reply, Request, TokenAgent
from ...envs.support.background import in_thread
from ...interactions import Episode, read_episodes
from .collector import write_episodes
from .source import EpisodeSource, too_many_failures


class PlayedAhead(EpisodeSource):
    """A queue of rollouts that a copy of the model plays while the trainer updates.

    Syncs and rollouts run in the order in which they were queued, so timing never decides who plays what.
    """

    overlaps = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._playing: dict[int, futures.Future[list[Episode]]] = {}
        """This rank's part of each rollout, by its first task."""
        self._played: dict[int, list[Episode]] = {}
        self._last: futures.Future[Any] | None = None
        self._player: _Cancellable | None = None

    def settle(self) -> None:
        for task in sorted(self._playing):
            self._collect(task)
        if self._last:
            self._last.result()

    def save(self, checkpoint: Path, task: int) -> None:
        """With the rollouts that older weights played, which a resumed run could not play again, unless they failed."""
        super().save(checkpoint, task)
        for first, episodes in self._played.items():
            if first >= task and not too_many_failures(episodes):
                write_episodes(checkpoint / "buffer" / f"round-{first}.jsonl", episodes)

    def load(self, checkpoint: Path) -> None:
        super().load(checkpoint)
        files = checkpoint.glob("buffer/round-*.jsonl")
        self._played = {int(file.stem.split("-")[1]): list(read_episodes(file)) for file in files}

    def __exit__(self, *error: object) -> None:
        if self._player:
            self._player.cancel()
        super().__exit__(*error)
        futures.wait(filter(None, [self._last]), 30)
        self._playing, self._last, self._player = {}, None, None
        self._played = {task: each for task, each in self._played.items() if not too_many_failures(each)}

    def _next(self, step: int, task: int) -> list[Episode]:
        if self._sync_is_due(step, self._version):
            self._queue(self.sync.capture())
            self._version = step - 1
        for first in self._tasks_due(step, task)[:: self.config.groups]:
            if first not in self._playing and first not in self._played:
                self._queue_rollout(first)
        self._collect(task)
        if self._is_too_stale(step, self._played[task]):
            self._queue_rollout(task)
            self._collect(task)
        self._played = {first: episodes for first, episodes in self._played.items() if first >= task}
        return self._played[task]

    def _collect(self, task: int) -> None:
        if task in self._playing:
            self._played[task] = self._gathered(self._playing[task].result())
            del self._playing[task]

    def _queue_rollout(self, task: int) -> None:
        agent = self._player = self._player or _Cancellable(self.sync.agent)
        self._playing[task] = self._queue(lambda: self._play(agent, task, 0, 0, self.config.group_size))

    def _queue(self, job: Callable[[], Any]) -> futures.Future[Any]:
        before = self._last

        def run() -> Any:
            if before:
                before.result()
            return job()

        self._last = in_thread(run)
        return self._last


class _Cancellable(TokenAgent):
    """Stands for an agent. Another thread can end its rollouts, even while every episode waits for its environment."""

    def __init__(self, agent: TokenAgent) -> None:
        self._agent, self._cancelled = agent, False
        self._rollout: asyncio.Task[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)

    async def reply(self, request: Request) -> Reply:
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
