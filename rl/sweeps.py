"""Hyperparameter sweeps on Ray Tune, from trlX's sweep files. Each trial is an ordinary run in a folder of its own."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import Field, ValidationError

from ..agents.settings import Settings, explained
from ..envs import UsageError, require
from ..envs.pool.ray_host import connected_ray
from ..envs.support.redaction import concealed, scrub
from ..envs.tasks.files.decoding import read_text
from .config.files import merged, nested, recorded
from .config.settings import TrainConfig
from .experience.collector import check_sources
from .registry import TRAINERS
from .run.folder import FORMAT, make_folder, new_folder
from .run.observers import Observer

_RANGES = ("uniform", "loguniform", "randn", "randint", "lograndint")
_STRATEGIES = ("choice", "grid", "grid_search", *_RANGES, *(f"q{name}" for name in _RANGES))
_SAMPLERS = {"optuna": "TPESampler", "bohb": "TPESampler", "bayesopt": "GPSampler"}
"""Optuna has the models behind trlX's two searches: BOHB's Parzen estimator, and a Gaussian process."""
_UNMODELLED = ("grid", "grid_search", "randn", "qrandn", "qloguniform", "qlograndint")
_TRLX_KEYS = {
    "train.seed": "seed",
    "train.total_steps": "steps",
    "train.batch_size": "algorithm.minibatch_size",
    "train.seq_length": "interaction.max_prompt_length",
    "train.eval_interval": "eval_interval",
    "train.checkpoint_interval": "save_interval",
    "model.model_path": "model",
    "model.num_layers_unfrozen": "algorithm.num_layers_unfrozen",
    "method.num_rollouts": "groups",
    "method.ppo_epochs": "algorithm.epochs",
    "method.init_kl_coef": "algorithm.kl_coef",
    "method.target": "algorithm.kl_target",
    "method.horizon": "algorithm.kl_horizon",
    "method.cliprange": "algorithm.clip_range_low algorithm.clip_range_high",
    "method.gen_kwargs.max_new_tokens": "interaction.max_response_length",
    "method.gen_kwargs.temperature": "interaction.temperature",
    "method.gen_kwargs.beta": "eval.beta",
    "scheduler.kwargs.eta_min": "optimizer.min_lr",
    # These say how trlX computes and saves, and have no counterpart.
    **dict.fromkeys(("train.save_best", "train.save_optimizer", "train.tracker", "method.chunk_size"), ""),
}


class TuneConfig(Settings):
    """The `tune_config` of a sweep file."""

    metric: str = "reward/mean"
    mode: Literal["max", "min"] = "max"
    num_samples: int = Field(default=1, ge=1)
    search_alg: Literal["random", "optuna", "bohb", "bayesopt"] = "random"
    scheduler: Literal["fifo", "asha", "async_hyperband", "hyperband", "hyperbandforbohb"] = "fifo"
    """All but the first halve asynchronously, since a trial that paused would have to save and load its model."""
    max_concurrent_trials: int | None = Field(default=None, ge=1)


@dataclass
class Trial:
    folder: str
    values: dict[str, Any]
    """What it set, under the sweep file's keys."""
    score: float | None
    """The last value of the metric, unless it failed."""
    step: int
    stopped: bool
    """Whether the scheduler ended it early."""
    error: str | None


def sweep(
    settings: Mapping[str, Any], file: str | os.PathLike[str], cpus: float = 1, gpus: float | None = None
) -> list[Trial]:
    """Run the trials of a sweep file over a run's `settings`, and return them from the best down.

    Each gets `cpus`, and `gpus`: one if there are any. The folder gets `sweep.json` and the winner's `best.toml`.
    """
    plan, space = _read(Path(file))
    check_sources(config := _any_trial(settings, space))
    folder = config.output_dir and config.output_dir.expanduser()
    if folder and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not empty; set another output_dir")

    os.environ.setdefault("RAY_CHDIR_TO_TRIAL_DIR", "0")
    have = connected_ray().cluster_resources()  # First, since Ray reads on import what keeps it on loopback.
    tune = require("ray.tune", "ray")
    resources = {"CPU": cpus, "GPU": min(1, have.get("GPU", 0)) if gpus is None else gpus}
    for name in (name for name, wanted in resources.items() if wanted > have.get(name, 0)):
        raise UsageError(f"a trial needs {resources[name]:g} {name}s, and Ray has {have.get(name, 0):g}")
    domains, tuning = {key: _domain(tune, key, **entry) for key, entry in space.items()}, _tuning(tune, plan, config)
    make_folder(folder := (folder or new_folder("sweep")).resolve())
    given = {"settings": dict(settings), "plan": plan, "folder": folder, "home": os.getcwd()}
    results = tune.Tuner(
        tune.with_resources(tune.with_parameters(_trial, **given), resources),
        param_space=domains,
        tune_config=tuning,
        run_config=tune.RunConfig(name="ray", storage_path=str(folder), verbose=0),
    ).fit()

    trials = [_finished(result, folder) for result in results]
    sign = -1 if plan.mode == "max" else 1
    trials.sort(key=lambda trial: math.inf if trial.score is None else sign * trial.score)
    # Scores of different rungs are not comparable, so the further a trial got, the better.
    trials.sort(key=lambda trial: math.inf if trial.score is None else -trial.step if trial.stopped else -math.inf)
    record = {"format": FORMAT, "metric": plan.metric, "trials": list(map(asdict, trials))}
    (folder / "sweep.json").write_text(json.dumps(record, indent=1))
    if trials[0].score is not None:
        best = recorded(_configured(settings, trials[0].values).model_copy(update={"output_dir": None}))
        (folder / "best.toml").write_text(tomli_w.dumps(best), encoding="utf-8")
    return trials


def _read(file: Path) -> tuple[TuneConfig, dict[str, Any]]:
    yaml = require("yaml", "ray")
    if not file.is_file():
        raise UsageError(f"there is no sweep file {file}")
    try:
        space = yaml.safe_load(read_text(file))
        if not isinstance(space, dict) or not space.keys() - {"tune_config"}:
            raise UsageError(f"{file} must map keys such as optimizer.lr to a `strategy` and `values`")
        plan = TuneConfig.model_validate(space.pop("tune_config", None) or {})
    except yaml.YAMLError as error:
        raise UsageError(f"{file} is not valid YAML: {error}") from None
    except ValidationError as error:
        raise UsageError(f"{file}, tune_config: {explained(error)}") from None
    for key, entry in space.items():
        match entry:
            case {"strategy": strategy, "values": list(given)} if len(entry) == 2:
                values = [_number(value) for value in given]
            case _:
                raise UsageError(f"{file}: {key} must have a `strategy` and a list of `values`, and nothing else")
        if strategy not in _STRATEGIES:
            raise UsageError(f"{file}: the strategy of {key} must be one of {', '.join(_STRATEGIES)}, not {strategy!r}")
        if plan.search_alg != "random" and strategy in _UNMODELLED:
            raise UsageError(f"{file}: the strategy {strategy} of {key} needs search_alg random")
        count = 0 if strategy in _STRATEGIES[:3] else 2 + strategy.startswith("q")
        if not values or (count and [type(value) in (int, float) for value in values] != [True] * count):
            wanted = f"{count} numbers" if count else "one value or more"
            raise UsageError(f"{file}: {strategy} of {key} takes {wanted}")
        if concealed({str(key): values}) != {str(key): values}:  # Ray writes them to its own files.
            raise UsageError(f"{file}: the values of {key} hold a secret; name its variable as ${{env:NAME}}")
        entry["values"] = values
    return plan, {str(key): entry for key, entry in space.items()}


def _number(value: Any) -> Any:
    """YAML reads 1e-5 as text."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def _configured(settings: Mapping[str, Any], values: Mapping[str, Any], **more: Any) -> TrainConfig:
    for key, value in values.items():
        usual = key.replace("method.", "algorithm.", 1).replace("optimizer.kwargs.", "optimizer.", 1)
        for name in _TRLX_KEYS.get(key, usual).split():
            settings = merged(settings, nested(name, value))
    return TrainConfig(**{**settings, **more})


def _any_trial(settings: Mapping[str, Any], space: dict[str, Any]) -> TrainConfig:
    """Settings that both the first values and the second spoil are a mistake, which shows before Ray starts."""
    try:
        return _configured(settings, {key: entry["values"][0] for key, entry in space.items()})
    except UsageError:
        return _configured(settings, {key: entry["values"][:2][-1] for key, entry in space.items()})


def _domain(tune: Any, key: str, strategy: str, values: list[Any]) -> Any:
    try:
        if strategy in _STRATEGIES[:3]:
            return (tune.choice if strategy == "choice" else tune.grid_search)(values)
        return getattr(tune, strategy)(*values)
    except ValueError as error:
        raise UsageError(f"{strategy} of {key}: {error}") from None


def _tuning(tune: Any, plan: TuneConfig, config: TrainConfig) -> Any:
    options = plan.model_dump(include={"mode", "num_samples", "max_concurrent_trials"})
    if plan.search_alg == "random":
        most = options.pop("max_concurrent_trials") or 0  # Ray would ignore it beside this searcher.
        options["search_alg"] = tune.search.BasicVariantGenerator(max_concurrent=most, random_state=config.seed)
    else:
        kind = getattr(require("optuna", "ray").samplers, _SAMPLERS[plan.search_alg])
        sampler = kind(seed=config.seed, n_startup_trials=min(10, plan.num_samples // 2))
        options["search_alg"] = tune.create_searcher("optuna", sampler=sampler)
    if plan.scheduler != "fifo":
        # No rung is at the last step, where a trial that was stopped would only lose its model.
        first = _first_rung(config)
        rungs = {"grace_period": first, "reduction_factor": 3, "max_t": max(first, config.steps - 1)}
        options["scheduler"] = tune.schedulers.ASHAScheduler("step", stop_last_trials=False, **rungs)
    return tune.TuneConfig(metric="score", trial_dirname_creator=lambda trial: trial.trial_id, **options)


def _first_rung(config: TrainConfig) -> int:
    """The step at which trials are first compared. In step 1 they all play the same weights, and tie."""
    return max(2, math.ceil(config.steps / 9))


class _Reporter(Observer):
    """Tells Ray the metric: that of the evaluations if they have it, and otherwise that of the steps."""

    def __init__(self, metric: str, report: Any, warmup: int) -> None:
        self.metric, self.report, self.warmup = metric, report, warmup
        self.seen: set[str] = set()
        self._evaluated = False

    def evaluated(self, stats: dict[str, float]) -> None:
        self._evaluated = self.metric in stats
        self._hear(stats)

    def stepped(self, stats: dict[str, float], episodes: Any) -> None:
        if not self._evaluated:
            self._hear(stats)
        if stats["step"] > self.warmup and self.metric not in self.seen:
            raise UsageError(f"the run has no metric {self.metric!r}, only {', '.join(sorted(self.seen))}")

    def _hear(self, stats: dict[str, float]) -> None:
        self.seen |= stats.keys()
        if math.isfinite(stats.get(self.metric, math.nan)) and stats["step"]:
            self.report({"score": stats[self.metric], "step": stats["step"]})


def _trial(values: dict[str, Any], settings: dict[str, Any], plan: TuneConfig, folder: Path, home: str) -> None:
    from transformers.utils import logging

    tune = require("ray.tune", "ray")
    logging.disable_progress_bar()
    os.chdir(home)
    config = _configured(settings, values, output_dir=folder / f"trial-{tune.get_context().get_trial_id()}")
    if plan.scheduler != "fifo":  # or the first evaluation could come after the last rung
        config.eval_interval = min(config.eval_interval, _first_rung(config))
    trainer = TRAINERS[config.trainer](config)
    trainer.observers[0] = _Reporter(plan.metric, tune.report, config.algorithm.sft_warmup_steps)
    trainer.learn()


def _finished(result: Any, folder: Path) -> Trial:
    metrics = result.metrics or {}
    error = result.error and scrub(str(getattr(result.error, "cause", result.error))).strip()
    score = None if error or not math.isfinite(metrics.get("score", math.nan)) else metrics["score"]
    run = folder / f"trial-{metrics.get('trial_id') or Path(result.path).name}"
    values = json.loads(json.dumps(result.config or {}, default=lambda number: number.item()))
    stopped = score is not None and not (run / "model").exists()
    return Trial(str(run), values, score, metrics.get("step", 0), stopped, error)
