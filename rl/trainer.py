"""The training loop. There is one: every algorithm is a sample strategy, an advantage and a loss inside it."""

import contextlib
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError

from ..envs import EnvError, UsageError, name_of
from ..interactions import Episode, InteractionConfig
from .algorithms import shaping
from .algorithms.batch import Batch
from .algorithms.config import AlgorithmConfig
from .config.saved import FORMAT, read_json, step_of
from .config.settings import TrainConfig
from .evaluation import Evaluator
from .experience.choice import source_for
from .experience.collector import Collector, TextFunction, model_agent
from .experience.strategies import SampleStrategy
from .learner.learner import Learner
from .learner.optimizer import learning_rate
from .learner.ranks import Ranks
from .learner.weights import check_memory
from .registry import SAMPLE_STRATEGIES, register_trainer
from .run.folder import EVALUATIONS, KEEP, METRICS, STATE, atomic_folder
from .run.interrupts import Interrupts
from .run.metrics import log_advantages, play_stats, policy_stats
from .run.observers import Observer, Printer
from .run.progress import Progress
from .run.trackers import Tracker

Stats = dict[str, float]


@register_trainer
class Trainer:
    """Trains `config.model`. If `config.output_dir` holds checkpoints of the same run, it starts from the newest.

    `reward_fn` and `metric_fn` are called with the lists `samples`, `prompts` and `outputs`, and the tasks' other
    columns. `logit_mask[previous, next]` forbids a token where it is True. `train_mode` is kept for subclasses.
    """

    def __init__(
        self,
        config: TrainConfig,
        reward_fn: TextFunction | None = None,
        metric_fn: TextFunction | None = None,
        logit_mask: Any = None,
        stop_sequences: Sequence[str] | None = None,
        train_mode: bool = False,
    ) -> None:
        if stop_sequences is not None:
            stops = [stop_sequences] if isinstance(stop_sequences, str) else list(stop_sequences)
            interaction = InteractionConfig.model_validate(dict(config.interaction) | {"stop_sequences": stops})
            config = config.model_copy(update={"interaction": interaction})
        self.config, self.train_mode = config, train_mode
        self.observers: list[Observer] = [Printer(), *map(Tracker, dict.fromkeys(config.trackers))]
        self.progress = Progress(config.algorithm.kl_coef)
        self._interrupts = Interrupts()
        self._saves_on_schedule = False

        # Whatever can be refused is refused before the model loads.
        config.check()  # A setting may have been assigned since it was made.
        self.ranks = Ranks.joined(config.device)
        self.folder = self.ranks.folder(config, reward_fn=reward_fn)
        if self.ranks.leads and not self.folder.finished:
            self.folder.require_room()
        self.collector = Collector(config, reward_fn)
        self.evaluator = Evaluator(self.collector, metric_fn)
        self.folder.split = self.collector.split
        self.source = source_for(config)(config, self.collector, self.folder, self.ranks)
        self.summary = self.source.summary
        self.strategy: SampleStrategy = SAMPLE_STRATEGIES[config.algorithm.sample_strategy](self)
        check_memory(config, self.ranks.count)

        self.agent = model_agent(config, not config.trains_adapters, self.source.models)
        if logit_mask is not None:
            self.agent.logit_mask = torch.as_tensor(logit_mask, dtype=torch.bool)
        self.learner = Learner(self.agent, config, self.ranks)
        self.agent.version = 0
        self.source.attach(self.learner)
        if self.folder.checkpoints():
            self.learner.require_first_reference()
            self.load()

    def learn(
        self,
        log_fn: Callable[[Stats], Any] | None = None,
        save_fn: Callable[[dict[str, Any]], Any] | None = None,
        eval_fn: Callable[[Trainer], Any] | None = None,
    ) -> list[Stats]:
        """Train until `config.steps`, leave the weights in `model/`, and return every step's metrics.

        `log_fn` gets each step's metrics, `save_fn` the parts of each checkpoint, and `eval_fn` the trainer after each
        evaluation. Ctrl-C and SIGTERM save the last whole step, and raise `KeyboardInterrupt`.
        """
        if self.ranks.leads and self.progress.step < self.config.steps:
            self.folder.require_room(self.learner.weights.checkpoint_size)
        with self.folder.opened(self.progress.step), self._interrupts, self.collector.pool, self.source:
            try:
                self._tell(lambda observer: observer.started(self))
                self._evaluate_if_due(eval_fn)
                while self.progress.step < self.config.steps:
                    stats = self.step()
                    results = self._evaluate_if_due(eval_fn)
                    if self._save_is_due(bool(results)):
                        self._checkpoint(save_fn)
                    if log_fn:
                        log_fn(stats | {f"eval/{key}": value for key, value in results.items()})
                self._checkpoint(save_fn)
                self.ranks.first(self.folder.publish)
            except (KeyboardInterrupt, Exception) as error:
                if self._can_save_after(error):
                    self._save_checkpoint(save_fn)
                raise
            finally:
                self._tell(lambda observer: observer.stopped())
        return self.folder.lines(METRICS)

    def step(self) -> Stats:
        """One step of `learn`. If it is cut short before the weights change, it has not happened."""
        progress, start = self.progress, time.perf_counter()
        step = progress.step + 1
        with self._undone_on_error():
            self.source.begin_step()
            batch, stats = self.strategy.sample(step)
            sampled = time.perf_counter()
            settings = self._settings(step, batch)
            batch = self.learner.review(batch, settings)
            if settings.advantage != "none":
                limit = self.config.interaction.max_response_length
                progress.moments = shaping.estimate_advantages(batch, settings, progress.moments, limit)
            lr = learning_rate(self.config.optimizer, step, self.config.steps)
            order = random.Random(f"minibatches {self.config.seed} {step}")
            stats |= self.learner.update(batch, settings, lr, order, progress.updates, self._interrupts.hold)
        measured = play_stats(self.source.fresh) | policy_stats(batch, settings.use_reference)
        stats = {"step": step, **measured, "lr": lr, **stats, **self.source.end_step(batch.played)}
        if "kl" in stats:
            stats["kl_coef"] = settings.kl_coef
            progress.kl_coef = shaping.adapted_kl_coef(settings.kl_coef, stats["kl"], len(batch), settings)
        progress.step = self.agent.version = step
        progress.updates += int(stats["updates"])
        stats |= {"time/rollout": sampled - start, "time/update": time.perf_counter() - sampled}
        if settings.advantage != "none" and self.ranks.leads:
            log_advantages(self.folder.path, step, batch)
        self.folder.append(METRICS, stats)
        try:
            self._tell(lambda observer: observer.stepped(stats, self.source.fresh))
        finally:
            self._interrupts.release()
        return stats

    def play(self, step: int) -> list[Episode]:
        """A rollout on the next `groups` tasks, and once a step the groups to replay. Strategies call this."""
        episodes = self.source.take(step, self.progress.tasks_played)
        self.progress.tasks_played += self.config.groups
        return episodes

    def preview(self, step: int) -> list[Episode]:
        """One greedy episode of each task that `play` will play next. They are neither recorded nor learned from."""
        return self.source.preview(step, self.progress.tasks_played)

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        before = replace(self.progress, strategy=dict(self.progress.strategy))
        pushes, pushed = self.strategy.pushes, self.strategy.pushes.held
        try:
            yield
        except BaseException:
            self.progress = before
            if self.strategy.plays:
                pushes.held = pushed
            raise
        pushes.restored = []

    def _settings(self, step: int, batch: Batch) -> AlgorithmConfig:
        """The [algorithm] section as it holds for this step."""
        if self.strategy.warmup_state(step)[0]:
            return AlgorithmConfig(name="sft", importance_sampling="none")
        settings = self.config.algorithm.model_copy(update={"kl_coef": self.progress.kl_coef})
        if settings.importance_sampling == "auto":
            stale = any(episode.policy_version != self.agent.version for episode in batch.played)
            foreign = self.strategy.plays and not self.source.samples_exactly
            settings.importance_sampling = "token" if stale or foreign else "none"
        return settings

    def push_to_store(self, data: Any) -> None:
        """Add rows to an offline algorithm's data, or episodes to the next step of one that plays.

        Checkpoints hold them, and that of the current step does at once, if there is one.
        """
        self.strategy.push(data)
        for checkpoint in self.folder.checkpoints()[-1:] if self.ranks.leads else ():
            if step_of(checkpoint) == self.progress.step:
                self.strategy.pushes.save(checkpoint)

    def add_eval_pipeline(self, prompts: Any) -> None:
        """Evaluate on these prompts, or rows of tasks."""
        self.evaluator.collector = self.collector.split_off(named=prompts)
        self.folder.split = self.collector.split

    def evaluate(self, folder: Path | None = None) -> Stats:
        """Evaluate the current weights, as `[eval]` says."""
        if not self.evaluator.ready:
            raise UsageError("there is nothing to evaluate: it takes an env, or eval.tasks and a reward or metric_fn")
        agent = self.source.latest()
        return self.ranks.first(lambda: self.evaluator.run(agent, self.learner.heads, self.progress.step, folder))

    def sample(self, prompts: Sequence[Any], length: int | None = None, n_samples: int | None = None) -> list[str]:
        """Replies of up to `length` tokens, drawn as in evaluation. `n_samples` goes round the prompts in order."""
        agent = self.source.latest() if self.learner.placement.sharded else self.agent
        return self.evaluator.sample(agent, self.learner.heads, prompts, length, n_samples)

    def save(self, directory: str | Path | None = None) -> Path:
        """Write the full training state, to the run's checkpoints unless a folder is given. It opens as a model too.

        Unlike the checkpoints that `learn` saves, it is never pruned.
        """
        if directory is None:
            self.folder.claim()
            path = self.folder.checkpoint_path(self.progress.step)
        else:
            path = self.folder.free_place(Path(directory))
        if not self.ranks.leads:
            if self.learner.placement.sharded:
                self.learner.save(path)
            return path
        try:
            with atomic_folder(path) as folder:
                self.learner.save(folder)
                self.source.save(folder, self.progress.tasks_played)
                self.strategy.pushes.save(folder)
                if not self._saves_on_schedule:
                    (folder / KEEP).touch()
                (folder / STATE).write_text(json.dumps({"format": FORMAT, **asdict(self.progress)}))
        except Exception as error:  # On a full disk, safetensors has an error of its own, and tokenizers a bare one.
            raise OSError(f"could not save {path}, and earlier checkpoints are untouched: {error}") from error
        return path

    save_pretrained = save

    def load(self, directory: str | Path | None = None) -> None:
        """Restore what `save` wrote: by default, the run's newest checkpoint."""
        if directory is None and not self.folder.checkpoints():
            raise UsageError("this run has no checkpoint to load")
        path = self.folder.checkpoints()[-1] if directory is None else Path(directory).expanduser()
        try:
            progress = TypeAdapter(Progress).validate_python(read_json(path / STATE))
            self.learner.load(path)
            self.source.load(path)
            self.strategy.restore_pushes(path)
        except (OSError, SafetensorError, KeyError, RuntimeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:400]
            way_on = "; move it away to resume from the one before" * (path in self.folder.checkpoints()[1:])
            raise UsageError(f"{path} is damaged, or is not a checkpoint of this model: {cause}{way_on}") from error
        self.progress, self.agent.version = progress, progress.step

    def describe(self) -> dict[str, str]:
        """The first lines of a run."""
        config = self.config
        work = f"{config.groups} groups of {config.group_size}" if self.strategy.plays else f"{self.strategy.rows} rows"
        trained = sum(weight.numel() for weight in self.learner.weights.trainable.values())
        resuming = f", resuming after step {self.progress.step}" if self.progress.step else ""
        lines = {
            "model": f"{name_of(config.model)}, with {trained / 1e6:,.1f}M weights that train",
            "path": self.agent.path,
            "scale": self.source.describe(),
            "env": config.env is not None and self.collector.pool.name,
            "tasks": self.collector.describe_tasks(),
            "data": self.strategy.data.describe(),
            "warm-up": self.strategy.warmup.describe(),
            "algorithm": f"{config.algorithm.name}, {config.steps} steps of {work}, lr {config.optimizer.lr:g}",
            "output": f"{self.folder.path}{resuming}",
        }
        return {label: text for label, text in lines.items() if text}

    def _evaluate_if_due(self, eval_fn: Callable[[Trainer], Any] | None) -> Stats:
        step, interval = self.progress.step, self.config.eval_interval
        if not interval or (step % interval and step < self.config.steps):
            return {}
        results = {}
        evaluated = self.ranks.first(lambda: [line["step"] for line in self.folder.lines(EVALUATIONS)])
        if self.evaluator.ready and step not in evaluated:
            results = self.evaluate(self.folder.path / "eval")
            self.folder.append(EVALUATIONS, {"step": step, **results})
            self._tell(lambda observer: observer.evaluated({"step": step, **results}))
        if eval_fn:
            eval_fn(self)
        return results

    def _save_is_due(self, evaluated: bool) -> bool:
        """At each interval, and whenever an evaluation is the best so far."""
        step, interval = self.progress.step, self.config.save_interval
        if interval and step % interval == 0:
            return True
        return evaluated and self.ranks.first(lambda: self.folder.is_best(step))

    def _can_save_after(self, error: BaseException) -> bool:
        """Other ranks may be gone, or anywhere in their step, so only a first rank that has it all can."""
        crashed = not isinstance(error, KeyboardInterrupt | EnvError | UsageError | ConnectionError)
        if crashed and self.config.most_stale:  # With overlap, only a scheduled checkpoint resumes exactly.
            return False
        is_whole = self.ranks.leads and not (self._interrupts.held or self.learner.placement.sharded)
        return is_whole and not self.folder.is_saved(self.progress.step)

    def _checkpoint(self, save_fn: Callable[[dict[str, Any]], Any] | None) -> None:
        if not self.ranks.first(lambda: self.folder.is_saved(self.progress.step)):
            self.source.settle()
            self._save_checkpoint(save_fn)

    def _save_checkpoint(self, save_fn: Callable[[dict[str, Any]], Any] | None) -> None:
        self._interrupts.hold()
        self._saves_on_schedule = True  # Not an argument, as a subclass may have its own `save`.
        try:
            path = self.save()
        finally:
            self._saves_on_schedule = False
        self.folder.prune()
        self._tell(lambda observer: observer.saved(path))
        if save_fn and self.ranks.leads:
            parts = {"model": self.agent.model, "heads": self.learner.heads, "optimizer": self.learner.optimizer.adamw}
            save_fn(parts | {"directory": path})
        self._interrupts.release()

    def _tell(self, event: Callable[[Observer], None]) -> None:
        for observer in self.observers if self.ranks.leads else ():
            event(observer)
