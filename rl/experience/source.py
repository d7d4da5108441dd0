"""Where a trainer's episodes come from: the interface, and the source that plays them when they are needed.

A source gives one rollout at a time: a group for each of the `groups` tasks from a given task number on. The policy
that played it is at most `sync_offset + sync_interval - 1` updates older than the one that trains on it.
To add a source, subclass `EpisodeSource`, write `_next`, and have `choice.py` pick it.
"""

import itertools
import statistics
from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...agents import Agent, TokenAgent
from ...envs import EnvError, UsageError
from ...interactions import Episode, Summary
from ...interactions.endings import BUDGETS
from ...interactions.episode import in_order
from ..config.settings import TrainConfig
from ..learner.learner import Learner
from ..learner.ranks import Ranks
from ..run.folder import RunFolder
from .collector import Collector, write_step
from .replay import Replay
from .weight_sync import CopySync, VllmSync, WeightSync


@dataclass(eq=False)
class EpisodeSource(AbstractContextManager):
    """Built before the model loads, so that a bad buffer is refused at once, and entered while the trainer learns.

    Every rank calls each method at the same point, except `save`, which is the first rank's.
    """

    config: TrainConfig
    collector: Collector
    folder: RunFolder
    ranks: Ranks
    plays = True
    """Whether this process plays the episodes."""
    overlaps = False
    """Whether it does so during updates."""

    def __post_init__(self) -> None:
        self.samples_exactly = self.plays and self.config.backend == "builtin"
        """Whether an episode's log-probs are those that the learner would compute with the same weights."""
        self.models = 1 + (self.overlaps and self.samples_exactly)
        """How many models will share the device's memory."""
        self.fresh: list[Episode] = []
        """The episodes that the current step has taken, without those that it replays."""
        self.summary = Summary()
        """Of those of all steps."""
        self._replay = Replay(self.config.buffer)
        self._version: int | None = None
        """Of the weights that were synced last."""

    def attach(self, learner: Learner) -> None:
        """Play with this learner's weights. Until now, the source has written nothing."""
        self.agent, self._placement = learner.agent, learner.placement
        copier, is_busy = self._placement.copier, self.overlaps or self._placement.sharded
        if self.config.backend == "vllm":
            self.sync = VllmSync(self.agent, copier, self.config, lambda: self.folder.path, self.ranks.leads)
        else:
            self.sync = (CopySync if is_busy else WeightSync)(self.agent, copier, self.agent)

    @property
    def ready(self) -> bool:
        """Whether there are episodes to take."""
        return not self.plays or self.collector.ready

    def begin_step(self) -> None:
        self.fresh = []

    def take(self, step: int, task: int) -> list[Episode]:
        """The rollout from task number `task` on, whole on every rank and recorded, and once a step those to replay."""
        if self.plays:
            self.collector.require_game()
        replayed = [] if self.fresh else self._replay.best()
        episodes = self._recorded(self._next(step, task), step)
        self.fresh += self._checked(episodes, step, task)
        for episode in episodes:
            self.summary.add(episode)
        return episodes + replayed

    @abstractmethod
    def _next(self, step: int, task: int) -> list[Episode]:
        """The episodes of the rollout that begins with task number `task`, group by group and on every rank."""

    def preview(self, step: int, task: int) -> list[Episode]:
        """One greedy episode of each task of that rollout, which is not recorded."""
        self.collector.require_game()
        part = self._play(self.latest(), task, step, self._first_group, 1, temperature=0.0)
        return self._checked(self._gathered(part), step, task)

    def end_step(self, trained: list[Episode]) -> dict[str, float]:
        """The step has learned from `trained`. Returns the source's metrics."""
        self._replay.commit(self.fresh)
        if not (self.fresh and trained and (self.config.most_stale or self.config.buffer.replay)):
            return {}
        ages = [self.agent.version - episode.policy_version for episode in trained]
        return {"staleness/mean": statistics.fmean(ages), "staleness/max": max(ages)}

    def latest(self) -> TokenAgent:
        """An agent with the learner's current weights, free to play."""
        self.settle()
        if self._version != self.agent.version:
            self.sync.capture()()
            self._version = self.agent.version
        return self.sync.agent

    def settle(self) -> None:
        """Finish what is being played, so that the environments are free and a checkpoint can hold it."""

    def describe(self) -> str:
        """How the run goes beyond one process that plays and trains in turn, if it does."""
        config, stale = self.config, self.config.most_stale
        parts = {
            f"{self.ranks.count} ranks" + ", sharded" * self._placement.sharded: self.ranks.count > 1,
            f"sampling on {', '.join(config.vllm.urls) or 'vLLM'}": config.backend == "vllm",
            f"episodes from {config.buffer.source or 'explorers'}": not self.plays,
            f"at most {stale} update{'s' * (stale > 1)} stale": stale,
        }
        return ", ".join(part for part, holds in parts.items() if holds)

    def save(self, checkpoint: Path, task: int) -> None:
        """Write what a run needs to go on from task number `task`."""
        self._replay.save(checkpoint)

    def load(self, checkpoint: Path) -> None:
        self.settle()
        self._version = None
        self._replay.load(checkpoint)

    def __exit__(self, *error: object) -> None:
        self._version = None
        self.sync.close()

    @property
    def _first_group(self) -> int:
        """A step's groups are numbered through all its rollouts."""
        return self.fresh[-1].group + 1 if self.fresh else 0

    def _tasks_due(self, step: int, task: int) -> range:
        """The tasks, from that of `step` on, that are played by the weights of the latest sync or older ones."""
        config = self.config
        rollouts = min(config.most_stale + 1 - (step - 1) % config.sync_interval, config.steps - step + 1)
        return range(task, task + max(1, rollouts) * config.groups)

    def _sync_is_due(self, step: int, version: int | None) -> bool:
        return version is None or version < (step - 1) // self.config.sync_interval * self.config.sync_interval

    def _is_too_stale(self, step: int, episodes: list[Episode]) -> bool:
        """A strategy that plays only now and then finds a rollout that has waited for too long."""
        return any(step - 1 - episode.policy_version > self.config.most_stale for episode in episodes)

    def _play(self, agent: Agent, task: int, step: int, first: int, size: int, **changes: Any) -> list[Episode]:
        """This rank's part of a rollout, with groups numbered from `first`. Only the first rank talks to vLLM."""
        groups = list(range(first, first + self.config.groups))
        if self.config.backend == "vllm":
            groups = groups if self.ranks.leads else []
        else:
            groups = groups[self.ranks.index :: self.ranks.count]
        interaction, play = self.config.interaction.model_copy(update=changes), self.collector.play
        return list(play(agent, interaction, groups, size, step=step, first_task=task - first)) if groups else []

    def _gathered(self, part: list[Episode]) -> list[Episode]:
        return in_order([episode for each in self.ranks.gather(part) for episode in each])

    def _recorded(self, episodes: list[Episode], step: int) -> list[Episode]:
        """The episodes, named as if `step` had played them, and written to the run's folder."""
        groups = enumerate(itertools.groupby(episodes, lambda episode: episode.group), self._first_group)
        episodes = [
            replace(episode, id=f"{step}-{number}-{member}", step=step, group=number)
            for number, (_, members) in groups
            for member, episode in enumerate(members)
        ]
        if self.ranks.leads:
            write_step(self.folder.path, step, episodes, self.agent)
        return episodes

    def _checked(self, episodes: list[Episode], step: int, task: int) -> list[Episode]:
        if not self.plays and any(episode.tokenizer != self.agent.fingerprint for episode in episodes):
            raise UsageError("the buffer's episodes are in the tokens of another tokenizer than the model's")
        if not task:  # Later on, a rollout of long prompts is bad luck, and the run goes on.
            Summary(episodes).require_a_turn()
        if failed := too_many_failures(episodes):
            raise EnvError(
                f"{len(failed)} of {len(episodes)} episodes failed in step {step}. The first:\n{failed[0].error}"
            )
        return episodes


class PlayedNow(EpisodeSource):
    """Plays each rollout when it is asked for, with the latest weights. A lone rank writes episodes as they end."""

    def _next(self, step: int, task: int) -> list[Episode]:
        folder, size = self.folder.path if self.ranks.count == 1 else None, self.config.group_size
        return self._gathered(self._play(self.latest(), task, step, self._first_group, size, output_dir=folder))

    def _recorded(self, episodes: list[Episode], step: int) -> list[Episode]:
        return episodes if self.ranks.count == 1 else super()._recorded(episodes, step)


def too_many_failures(episodes: list[Episode]) -> list[Episode]:
    """The failed episodes, if they are over half. A prompt that did not fit counts neither way."""
    begun = [episode for episode in episodes if episode.turns or episode.end not in BUDGETS]
    failed = [episode for episode in begun if episode.failed]
    return failed if 2 * len(failed) > len(begun) else []
