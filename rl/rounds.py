"""Where a trainer's episodes come from. A round is a group for each of the next `groups` tasks.

Rounds are played in step with the updates, or ahead of them on a thread, or they are read from a buffer. The policy
that plays a round is at most `sync_offset + sync_interval - 1` updates older than the one that trains on it.
"""

import asyncio
import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..agents import Request
from ..envs import EnvError, UsageError
from ..envs.background import in_thread
from ..interactions import Episode, EpisodeWriter, read_episodes
from ..interactions.files import step_file
from ..interactions.vocabulary import keep_tokenizer
from .actors import Actor, Copy, Served
from .play import in_order
from .replay import Replay
from .run_folder import make_folder

if TYPE_CHECKING:
    from .trainer import Trainer


def rounds_for(trainer: "Trainer") -> "Rounds":
    """Built before the model loads, so that a bad buffer is refused at once."""
    config = trainer.config
    if config.mode in ("explore", "bench"):
        raise UsageError(f"mode {config.mode} trains nothing; in Python it is turngym.rl.{config.mode}(config)")
    if config.reads_buffer:
        from .buffers import DatabaseRounds, FileRounds

        return (FileRounds if config.buffer.is_file else DatabaseRounds)(trainer)
    return RoundsAhead(trainer) if config.most_stale else Rounds(trainer)


class Rounds:
    """Rounds that are played when they are needed, by the latest weights."""

    overlaps = False
    """Whether its actor plays during updates."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.config, self.ranks = trainer, trainer.config, trainer.ranks
        self.replay = Replay(self.config.buffer)
        self._actor: Actor | None = None
        self._version: int | None = None
        """Of the weights that the actor was given last."""
        self._writes_as_played = type(self) is Rounds and self.ranks.count == 1

    @property
    def ready(self) -> bool:
        """Whether there are rounds to take."""
        return self.trainer.player.ready

    def require_game(self) -> None:
        self.trainer.player.require_game()

    def take(self, step: int, first: int) -> list[Episode]:
        """The next round, whole on every rank and recorded. Its groups are numbered from `first`, within `step`."""
        self.require_game()
        episodes = self._next(step, first)
        if not self._writes_as_played:
            episodes = _relabelled(episodes, step, first)
            if self.ranks.leads:
                write(step_file(self.trainer.folder.path, step), episodes)
                keep_tokenizer(self.trainer.folder.path, self.trainer.agent)
        return self._checked(episodes, step)

    def preview(self, step: int, first: int) -> list[Episode]:
        """One greedy episode of each task of the next round."""
        self.require_game()
        agent = self.latest()
        return self._checked(self._whole(self._play(agent, self._task, step, first, 1, temperature=0.0)), step)

    def latest(self) -> Any:
        """An agent with the trainer's current weights, free to play."""
        if self._version != self.trainer.agent.version:
            self.actor.capture()()
            self._version = self.trainer.agent.version
        return self.actor.agent

    def settle(self) -> None:
        """Finish what is being played, so that the environments are free and a checkpoint can hold it."""

    def stepped(self, fresh: list[Episode], trained: list[Episode]) -> dict[str, float]:
        """The metrics of a step that has ended, which played `fresh` and learned from `trained`."""
        self.replay.commit(fresh)
        if not (fresh and trained and (self.config.most_stale or self.config.buffer.replay)):
            return {}
        ages = [self.trainer.agent.version - episode.policy_version for episode in trained]
        return {"staleness/mean": statistics.fmean(ages), "staleness/max": max(ages)}

    def describe(self) -> str:
        """How the run goes beyond one process that plays and trains in turn, if it does."""
        config, stale = self.config, self.config.most_stale
        parts = {
            f"{self.ranks.count} ranks" + ", sharded" * self.trainer.learner.sharded: self.ranks.count > 1,
            f"sampling on {', '.join(config.vllm.urls) or 'vLLM'}": config.backend == "vllm",
            f"episodes from {config.buffer.source or 'explorers'}": config.reads_buffer,
            f"at most {stale} update{'s' * (stale > 1)} stale": stale,
        }
        return ", ".join(part for part, holds in parts.items() if holds)

    def save(self, folder: Path) -> None:
        self.replay.save(folder)

    def load(self, folder: Path) -> None:
        self._version = None
        self.replay.load(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._version = None
        if self._actor:
            self._actor.close()

    @property
    def actor(self) -> Actor:
        if self._actor is None:
            trainer, masters = self.trainer, self.trainer.learner.masters
            if self.config.backend == "vllm":
                self._actor = Served(trainer.agent, masters, self.config, self._place, self.ranks.leads)
            else:
                is_busy = self.overlaps or trainer.learner.sharded
                self._actor = Copy(trainer.agent, masters) if is_busy else Actor(trainer.agent)
        return self._actor

    @property
    def _task(self) -> int:
        """The number of the next round's first task."""
        return self.trainer.progress.tasks_played

    def _rounds_due(self, step: int) -> int:
        """How many rounds, from that of `step` on, are played by the weights of the latest sync or older ones."""
        config = self.config
        due = config.most_stale + 1 - (step - 1) % config.sync_interval
        return max(1, min(due, config.steps - step + 1))

    def _sync_is_due(self, step: int, version: int | None) -> bool:
        return version is None or version < (step - 1) // self.config.sync_interval * self.config.sync_interval

    def _place(self) -> Path:
        make_folder(self.trainer.folder.path)
        return self.trainer.folder.path

    def _next(self, step: int, first: int) -> list[Episode]:
        folder = self.trainer.folder.path if self._writes_as_played else None
        agent, size = self.latest(), self.config.group_size
        return self._whole(self._play(agent, self._task, step, first, size, output_dir=folder))

    def _play(self, agent: Any, task: int, step: int, first: int, size: int, **changes: Any) -> list[Episode]:
        """This rank's part of the round that begins with task number `task`. Only the first rank talks to vLLM."""
        groups = list(range(first, first + self.config.groups))
        if self.config.backend == "vllm":
            groups = groups if self.ranks.leads else []
        else:
            groups = groups[self.ranks.index :: self.ranks.count]
        interaction, play = self.config.interaction.model_copy(update=changes), self.trainer.player.play
        return list(play(agent, interaction, groups, size, step=step, first_task=task - first)) if groups else []

    def _whole(self, part: list[Episode]) -> list[Episode]:
        return in_order([episode for each in self.ranks.gather(part) for episode in each])

    def _checked(self, episodes: list[Episode], step: int) -> list[Episode]:
        if failed := _too_many_failures(episodes):
            raise EnvError(
                f"{len(failed)} of {len(episodes)} episodes failed in step {step}. The first:\n{failed[0].error}"
            )
        return episodes


class RoundsAhead(Rounds):
    """A queue of rounds that a copy of the model plays while the trainer updates.

    Syncs and rounds run in the order in which they were queued, so timing never decides who plays what.
    """

    overlaps = True

    def __init__(self, trainer: "Trainer") -> None:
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
            if task >= self._task and not _too_many_failures(episodes):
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
        self._played = {task: each for task, each in self._played.items() if not _too_many_failures(each)}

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


def write(file: Path, episodes: Iterable[Episode]) -> None:
    with EpisodeWriter(file) as writer:
        for episode in episodes:
            writer.write(episode)


def _too_many_failures(episodes: list[Episode]) -> list[Episode]:
    failed = [episode for episode in episodes if episode.failed]
    return failed if 2 * len(failed) > len(episodes) else []


def _relabelled(episodes: list[Episode], step: int, first: int) -> list[Episode]:
    """Episodes that come group by group, named as if `step` had played them."""
    groups = enumerate(itertools.groupby(episodes, lambda episode: episode.group), first)
    return [
        replace(episode, id=f"{step}-{number}-{member}", step=step, group=number)
        for number, (_, members) in groups
        for member, episode in enumerate(members)
    ]
