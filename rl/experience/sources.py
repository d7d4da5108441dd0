"""Where a trainer's episodes come from. A round is a group for each of the next `groups` tasks.

Here rounds are played in step with the updates. `overlap` plays them ahead, and `buffers` reads those of others. The
policy that plays a round is at most `sync_offset + sync_interval - 1` updates older than the one that trains on it.
"""

import itertools
import statistics
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ...envs import EnvError, UsageError
from ...interactions import Episode, EpisodeWriter, Summary
from ...interactions.endings import BUDGETS
from ...interactions.episode import in_order
from ...interactions.files import step_file
from ...interactions.vocabulary import keep_tokenizer
from ..run.folder import make_folder
from .replay import Replay
from .weight_sync import Actor, Copy, Served

if TYPE_CHECKING:
    from ..trainer import Trainer


def rounds_for(trainer: Trainer) -> Rounds:
    """Built before the model loads, so that a bad buffer is refused at once."""
    config = trainer.config
    if config.mode in ("explore", "bench"):
        raise UsageError(f"mode {config.mode} trains nothing; in Python it is turngym.rl.{config.mode}(config)")
    if config.reads_buffer:
        from .buffers import DatabaseRounds, FileRounds

        return (FileRounds if config.buffer.is_file else DatabaseRounds)(trainer)
    from .overlap import RoundsAhead

    return RoundsAhead(trainer) if config.most_stale else Rounds(trainer)


class Rounds:
    """Rounds that are played when they are needed, by the latest weights."""

    overlaps = False
    """Whether its actor plays during updates."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.config, self.ranks = trainer, trainer.config, trainer.ranks
        self.replay = Replay(self.config.buffer)
        self._actor: Actor | None = None
        self._version: int | None = None
        """Of the weights that the actor was given last."""
        self._writes_as_played = type(self) is Rounds and self.ranks.count == 1

    @property
    def ready(self) -> bool:
        """Whether there are rounds to take."""
        return self.trainer.collector.ready

    def require_game(self) -> None:
        self.trainer.collector.require_game()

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
            f"{self.ranks.count} ranks" + ", sharded" * self.trainer.learner.placement.sharded: self.ranks.count > 1,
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
            trainer, copier = self.trainer, self.trainer.learner.placement.copier
            if self.config.backend == "vllm":
                self._actor = Served(trainer.agent, copier, self.config, self._place, self.ranks.leads)
            else:
                is_busy = self.overlaps or trainer.learner.placement.sharded
                self._actor = Copy(trainer.agent, copier) if is_busy else Actor(trainer.agent)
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
        interaction, play = self.config.interaction.model_copy(update=changes), self.trainer.collector.play
        return list(play(agent, interaction, groups, size, step=step, first_task=task - first)) if groups else []

    def _whole(self, part: list[Episode]) -> list[Episode]:
        return in_order([episode for each in self.ranks.gather(part) for episode in each])

    def _checked(self, episodes: list[Episode], step: int) -> list[Episode]:
        if not self._task:  # Later on, a round of long prompts is bad luck, and the run goes on.
            Summary(episodes).require_a_turn()
        if failed := too_many_failures(episodes):
            raise EnvError(
                f"{len(failed)} of {len(episodes)} episodes failed in step {step}. The first:\n{failed[0].error}"
            )
        return episodes


def write(file: Path, episodes: Iterable[Episode]) -> None:
    with EpisodeWriter(file) as writer:
        for episode in episodes:
            writer.write(episode)


def too_many_failures(episodes: list[Episode]) -> list[Episode]:
    """The failed episodes, if they are over half. A prompt that did not fit counts neither way."""
    begun = [episode for episode in episodes if episode.turns or episode.end not in BUDGETS]
    failed = [episode for episode in begun if episode.failed]
    return failed if 2 * len(failed) > len(begun) else []


def _relabelled(episodes: list[Episode], step: int, first: int) -> list[Episode]:
    """Episodes that come group by group, named as if `step` had played them."""
    groups = enumerate(itertools.groupby(episodes, lambda episode: episode.group), first)
    return [
        replace(episode, id=f"{step}-{number}-{member}", step=step, group=number)
        for number, (_, members) in groups
        for member, episode in enumerate(members)
    ]
