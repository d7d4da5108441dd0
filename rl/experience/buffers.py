"""The sources of episodes that others played: from a folder of episodes, or from explorers through a database."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from ...envs import EnvError, UsageError
from ...interactions import Episode, read_episodes
from ...interactions.episode import group_of
from ..config.saved import step_of
from ..config.settings import TrainConfig
from ..learner.learner import Learner
from .source import EpisodeSource


class FromFiles(EpisodeSource):
    """Each group of a file or a folder of episodes once, in the order in which they ended."""

    plays = False

    def __post_init__(self) -> None:
        super().__post_init__()
        config, self._source = self.config, self.config.buffer.source or ""
        self._sizes: Counter[Hashable] = Counter()
        for episode in read_episodes(self._source):
            self._sizes[group_of(episode)] += 1
            if episode.tokenizer is None:
                raise UsageError(
                    f"{self._source} holds episodes without tokens and log-probs, such as an API's. "
                    f"{config.algorithm.name} cannot learn from those, but they can be `data` for sft"
                )
            if episode.temperature != config.interaction.temperature:
                raise UsageError(
                    f"{self._source} was played at interaction.temperature {episode.temperature}; set that"
                )
        self._refuse_past_end((config.steps - config.algorithm.sft_warmup_steps) * config.groups)
        self._stream, self._place_in_stream = self._groups(), 0

    def end_step(self, trained: list[Episode]) -> dict[str, float]:
        super().end_step(trained)
        return {}  # Another run's versions say nothing of staleness.

    def _refuse_past_end(self, end: int) -> None:
        if end > len(self._sizes):
            raise UsageError(
                f"{self._source} holds {len(self._sizes)} groups, and the run needs {end}; lower steps or groups"
            )

    def _groups(self) -> Iterator[list[Episode]]:
        unfinished: dict[Hashable, list[Episode]] = defaultdict(list)
        for episode in read_episodes(self._source):
            unfinished[key := group_of(episode)].append(episode)
            if len(unfinished[key]) == self._sizes[key]:
                yield unfinished.pop(key)

    def _next(self, step: int, task: int) -> list[Episode]:
        end = task + self.config.groups
        self._refuse_past_end(end)
        if self._place_in_stream != task:
            self._stream = itertools.islice(self._groups(), task, None)
        self._place_in_stream = -1
        groups = list(itertools.islice(self._stream, self.config.groups))
        self._place_in_stream = end
        return [replace(episode, group=number) for number, group in enumerate(groups) for episode in group]


class FromDatabase(EpisodeSource):
    """Asks explorers for as many rollouts as the bound on staleness allows, and gives them the weights for those."""

    plays = False

    def __post_init__(self) -> None:
        from .database import Database  # It needs the extra `sql`.

        super().__post_init__()
        self._database = Database(self.folder)

    def attach(self, learner: Learner) -> None:
        super().attach(learner)
        self._database.join()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self.ranks.leads and error[0] is None:
            self._database.announce(step=self.agent.version)
        self._database.close()

    def _next(self, step: int, task: int) -> list[Episode]:
        # A resumed trainer retraces its steps on the same groups, so the weights that it had published still hold.
        if self._sync_is_due(step, self.ranks.first(lambda: self._database.state().version)):
            self._publish(step - 1)
        return self.ranks.first(lambda: self._fetch(step, task))

    def _checked(self, episodes: list[Episode], step: int, task: int) -> list[Episode]:
        try:
            return super()._checked(episodes, step, task)
        except EnvError:  # or a resumed run would meet the same failures
            if self.ranks.leads:
                failed = {episode.group - episodes[0].group for episode in episodes if episode.failed}
                self._database.ask_again([task + number for number in failed])
            raise

    def _publish(self, version: int) -> None:
        model = self._placement.copier.copy(self.agent.dtype, "cpu", wanted=self.ranks.leads)
        if model is not None:
            file = weights_file(self.config, version)
            file.parent.mkdir(exist_ok=True)
            save_file({name: each for name, each in model.named_parameters() if each.requires_grad}, file)
            self._database.announce(version=version)
            # While an explorer holds a claim, the trainer gets no further than this.
            for older in sorted(file.parent.glob("step-*"), key=step_of)[: -self.config.sync_offset - 2]:
                older.unlink()

    def _fetch(self, step: int, task: int) -> list[Episode]:
        self._database.announce(step=step - 1)
        self._database.ask_for(self._tasks_due(step, task))
        episodes = self._database.read(numbers := range(task, task + self.config.groups))
        if self._is_too_stale(step, episodes):
            self._database.ask_again(list(numbers))
            return self._database.read(numbers)
        return episodes


def weights_file(config: TrainConfig, version: int) -> Path:
    assert config.output_dir
    return config.output_dir.expanduser() / "weights" / f"step-{version:06d}.safetensors"
