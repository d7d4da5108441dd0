"""Sample strategies: where a step's batch comes from.

A strategy is built before the model loads, so that a bad file is refused at once. Whatever it must remember lives in
`self.state`, which checkpoints hold: values there are JSON, and are replaced, never changed in place.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ...agents import ModelAgent, TokenSequence
from ...envs import EnvError, UsageError, plain_json
from ...envs.support.redaction import hide
from ...interactions import Episode, Turn, settled
from ...interactions.endings import teaches
from ...interactions.episode import group_of
from ...interactions.files import from_record
from ..algorithms.batch import Batch
from ..config.settings import TrainConfig
from ..registry import register_sample_strategy
from ..run.progress import Progress
from .data import Dataset, parts_of
from .pushes import Push, Pushes
from .source import EpisodeSource


class StrategyHost(Protocol):
    """What a strategy may use of its `Trainer`."""

    config: TrainConfig
    agent: ModelAgent
    source: EpisodeSource
    progress: Progress

    def play(self, step: int) -> list[Episode]: ...

    def preview(self, step: int) -> list[Episode]: ...


class Sample(NamedTuple):
    batch: Batch
    metrics: dict[str, float]


@register_sample_strategy("dpo")
@register_sample_strategy("warmup")
@register_sample_strategy("default")
class SampleStrategy:
    """After any warm-up: fresh episodes for an algorithm that plays, and the next rows of `data` for any other."""

    def __init__(self, trainer: StrategyHost) -> None:
        self.trainer, self.config = trainer, trainer.config
        settings, seed = self.config.algorithm, self.config.seed
        self.plays = settings.record.schema == "experience"
        collector = trainer.source.collector
        rules = collector.holds_out, collector.split is None  # Only an older run has recorded no split.
        self.data = Dataset(self.config.data, "sft" if self.plays else settings.record.schema, seed, *rules)
        self.warmup = Dataset(settings.sft_warmup_dataset if settings.sft_warmup_steps else None, "sft", seed, *rules)
        self.pushes = Pushes()
        self.metrics: dict[str, float] = {}

    @property
    def state(self) -> dict[str, Any]:
        return self.trainer.progress.strategy

    def warmup_state(self, step: int) -> tuple[bool, bool]:
        """Whether `step` trains as sft, and whether it is the last that does."""
        return step <= self.config.algorithm.sft_warmup_steps, step == self.config.algorithm.sft_warmup_steps

    def sample(self, step: int) -> Sample:
        """The batch of `step`, counted from 1."""
        self.metrics = {}
        if self.warmup_state(step)[0]:
            return Sample(Batch.of([], self.read(self.warmup, self.rows, "sft_warmup_dataset")), self.metrics)
        return Sample(self.batch(step), self.metrics)

    def batch(self, step: int) -> Batch:
        """What a strategy overrides."""
        return Batch.of(self.experience(step)) if self.plays else Batch.of([], self.read(self.data, self.rows))

    @property
    def rows(self) -> int:
        """How many rows of data make a step. A preference pair is one."""
        return self.config.groups * (1 if self.data.schema == "dpo" else self.config.group_size)

    def experience(self, step: int) -> list[Episode]:
        """Episodes to learn from, with their settled rewards: a rollout, and any pushed since the last."""
        pushed = [episode for push in self.pushes.held for episode in push.rows if teaches(episode)]
        self.pushes.held = []
        played = self.trainer.play(step) if self.trainer.source.ready or not pushed else []
        return settled(played + pushed)

    def push(self, data: Any) -> None:
        """Add rows to the data or, for an algorithm that plays, episodes to the next step."""
        rows = list(data) if self.plays else [row for _, part in parts_of(data) for row in part]
        own = self.trainer.agent.fingerprint, self.config.interaction.temperature
        if self.plays and not all(isinstance(row, Episode) and (row.tokenizer, row.temperature) == own for row in rows):
            name = self.config.algorithm.name
            raise UsageError(f"{name} can only be given episodes of its own tokenizer, played at temperature {own[1]}")
        if not self.pushes.is_repeat(push := Push.of(rows)):
            self._hold(push, data if isinstance(data, str | os.PathLike) else rows)  # So that an error names the file.

    def restore_pushes(self, checkpoint: Path) -> None:
        for push in self.pushes.missing(checkpoint):
            self._hold(push._replace(rows=list(map(from_record, push.rows))) if self.plays else push, push.rows)

    def _hold(self, push: Push, source: Any) -> None:
        if not self.plays:
            self.data.extend(source)
        self.pushes.held = [*self.pushes.held, push]

    def read(self, data: Dataset, count: int, name: str = "data") -> list[Episode]:
        """The next `count` rows of `data`, less those that are too long. Its place is remembered under `name`."""
        if not len(data):
            raise UsageError(f"{self.config.algorithm.name} learns from a file: set data")
        limit = min(self.config.interaction.max_prompt_length, self.trainer.agent.max_context or 2**31)
        for _ in range(math.ceil(len(data) / count) + 1):
            start = self.state.get(name, 0)
            episodes, dropped = data.read(start, count, self.trainer.agent, limit)
            self.state[name] = start + count
            self.metrics["data/passes"] = (start + count) / len(data)
            self.metrics["data/too_long"] = self.metrics.get("data/too_long", 0) + dropped
            if episodes:
                return episodes
        raise UsageError(f"every row of {name} has more than {limit} tokens; see interaction.max_prompt_length")


@register_sample_strategy
class Mix(SampleStrategy):
    """A rollout, followed by expert rows from `data`, which join no group."""

    def batch(self, step: int) -> Batch:
        experts = math.ceil(self.config.algorithm.expert_data_ratio * self.rows)
        return Batch.of(self.experience(step), self.read(self.data, experts))


@register_sample_strategy
class Dapo(SampleStrategy):
    """Rollouts until `groups` groups have rewards that differ, or `max_rounds` are spent."""

    def batch(self, step: int) -> Batch:
        mixed: list[list[Episode]] = []
        episodes: list[Episode] = []
        while len(mixed) < self.config.groups and self.metrics.get("rounds", 0) < self.config.algorithm.max_rounds:
            episodes = self.experience(step)
            mixed += [group for group in _grouped(episodes, group_of) if len({each.reward for each in group}) > 1]
            self.metrics["rounds"] = self.metrics.get("rounds", 0) + 1
        return Batch.of([episode for group in mixed[: self.config.groups] for episode in group] or episodes)


@register_sample_strategy
class Remax(SampleStrategy):
    """A rollout, and one greedy episode of each task as its baseline."""

    def batch(self, step: int) -> Batch:
        greedy = {group_of(each): each.reward for each in settled(self.trainer.preview(step))}
        episodes = [episode for episode in self.experience(step) if group_of(episode) in greedy]
        if not episodes:
            raise EnvError(f"no task of step {step} has both a greedy episode and a sampled one")
        batch = Batch.of(episodes)
        batch.baselines = torch.tensor([greedy[group_of(episode)] for episode in episodes], dtype=torch.float64)
        return batch


@register_sample_strategy
class Rft(SampleStrategy):
    """The best distinct samples of a pool that grows every `n_improve_steps` steps, to be learned as demonstrations."""

    def batch(self, step: int) -> Batch:
        settings = self.config.algorithm
        phase = (step - settings.sft_warmup_steps - 1) % settings.n_improve_steps
        if phase == 0:
            fresh = [_packed(each) for each in self.experience(step) if not each.crashed]
            self.state["pool"] = self.state.get("pool", []) + fresh
        ends = settings.start_percentile, settings.end_percentile
        quantile = np.interp(phase / settings.n_improve_steps, (0, 1), ends)
        prompts = _grouped(self.state["pool"], lambda sample: sample["prompt"])
        bars = np.array([np.quantile([sample["reward"] for sample in samples], quantile) for samples in prompts])
        bars = np.clip(bars, bars.min() + 1e-3, bars.max() - 1e-3)
        distinct = {}
        for samples, bar in zip(prompts, bars, strict=True):
            distinct |= {sample["sequences"]: sample for sample in samples if sample["reward"] >= bar}
        self.metrics |= {"rft/pool": len(self.state["pool"]), "rft/kept": len(distinct)}
        return Batch.of([], [_unpacked(sample) for sample in distinct.values()])


def _grouped(items: Iterable[Any], key: Any) -> list[list[Any]]:
    groups: dict[Hashable, list[Any]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _packed(episode: Episode) -> dict[str, Any]:
    """What rft keeps of an episode. Its sequences are one string, which is equal for equal samples."""
    opening = [episode.task, next((message for message in episode.messages if message["role"] == "user"), None)]
    sequences = [[each.tokens, each.mask, each.turns, list(each.legal.items())] for each in episode.sequences]
    return {
        "prompt": json.dumps(hide(opening), default=plain_json),
        "reward": episode.reward,
        "sequences": json.dumps(sequences),
    }


def _unpacked(sample: dict[str, Any]) -> Episode:
    sequences = [
        TokenSequence(tokens, mask, [0.0] * len(tokens), turns, {at: tuple(allowed) for at, allowed in legal})
        for tokens, mask, turns, legal in json.loads(sample["sequences"])
    ]
    turns = [Turn("") for _ in range(1 + max((max(each.turns) for each in sequences), default=0))]
    return Episode(reward=sample["reward"], turns=turns, sequences=sequences)
