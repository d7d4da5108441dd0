"""`turngym train`, `rollout` and `eval`. Each checks all that it can before it imports torch."""

import atexit
import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from .. import rl
from ..agents import Agent
from ..agents.remote.api import is_api
from ..envs import EnvError, name_of
from ..interactions import Summary
from ..rl.config.files import merged, read_settings, refuse_recorded_objects, without_training
from ..rl.config.saved import is_run, numbered, step_of
from ..rl.config.settings import RolloutConfig, TrainConfig
from ..rl.evaluation import Evaluator, agent_for, evaluator_for, load_policy
from ..rl.experience.collector import Collector, check_sources
from ..rl.registry import TRAINERS
from ..rl.run.folder import EVALUATIONS, RunFolder, append_line, fresh_folder, new_folder, require_unused
from ..rl.run.observers import Printer, by_variant, headline
from .display import counted, say, show_endings, show_game, show_typical_game
from .flags import Values
from .panel import Terminal


def train(settings: Values, flags: Values) -> None:
    """Train a model. Given a run's folder, or the same command with an output_dir, it resumes."""
    refuse_recorded_objects(values := merged(settings, flags))
    config = TrainConfig(**values)
    if config.mode == "bench":
        _import_libraries(config)
        rl.bench(config, Printer().evaluated)
        return
    if (folder := RunFolder(config)).finished:
        return say(f"This run has finished; its model is in {folder.path / 'model'}. Raise --steps to go on.")
    if not folder.checkpoints():  # Those may hold rows that were pushed.
        check_sources(config)
    _import_libraries(config)
    if config.mode == "explore":
        return show_endings(rl.explore(config, log_fn=_show_claim))
    trainer = TRAINERS[config.trainer](config)
    trainer.observers[0] = Terminal()
    try:
        trainer.learn()
    except KeyboardInterrupt, Exception:
        if trainer.ranks.leads and (saved := trainer.folder.checkpoints()):
            again = "The same command" if config.output_dir else f"`turngym train {trainer.folder.path}`"
            say(f"Stopped. {again} resumes from {saved[-1]}.")
        raise
    if trainer.ranks.leads:
        _show_outcome(trainer)


def _show_outcome(trainer: rl.Trainer) -> None:
    path = trainer.folder.path
    files = numbered(path, "episodes", ".jsonl") or numbered(path, "eval/episodes", ".jsonl")
    for file in dict.fromkeys(files[:1] + files[-1:]):
        show_typical_game(file, f"A game from step {step_of(file)}")
    say()
    show_endings(trainer.summary)
    say(f"The model is in {path / 'model'}. `turngym view {path}` shows the run.")
    if (best := trainer.folder.best_checkpoint()) and step_of(best) != trainer.progress.step:
        say(f"{best} scored better, and opens as a model too.")


def _show_claim(stats: dict[str, float]) -> None:
    say("  ".join([f"{stats['groups']} groups by the weights of step {stats['version']}", *headline(stats)]))


def rollout(settings: Values, flags: Values) -> None:
    """Play episodes and write them to a folder. Given a run, it plays the trained weights."""
    values = merged(without_training(settings or _game_of(flags), flags), flags)
    refuse_recorded_objects(values)
    config = RolloutConfig(**values)
    require_unused(config.output_dir)
    collector, summary, example = Collector(config), Summary(), None
    if not collector.ready:
        collector.require_game()
    _import_libraries(config)
    agent = agent_for(config)
    with _started(config, agent, "rollout") as folder, collector.pool:
        interaction = config.interaction.model_copy(update={"output_dir": folder})
        episodes = collector.play(agent, interaction, config.groups, config.group_size)
        for episode in counted(episodes, config.groups * config.group_size):
            summary.add(episode)
            example = example or (None if episode.failed else episode)
    if example:
        show_game(example, "The first game to end")
    say()
    _finish({"": summary.metrics()}, summary)


def evaluate(settings: Values, flags: Values) -> None:
    """Measure a model on unseen seeds and tasks. Given a run, it plays the trained weights on the held-out rows."""
    evaluator = evaluator_for(settings or _game_of(flags), flags)
    config = evaluator.config
    _import_libraries(config)
    agent, heads = load_policy(config)
    with _started(config, agent, "eval") as folder, evaluator.collector.pool:
        _say_what_is_measured(evaluator, settings, flags)
        watch = functools.partial(counted, total=evaluator.groups * config.eval.group_size)
        results = evaluator.run(agent, heads, folder=folder, watch=watch)
        append_line(folder / EVALUATIONS, {"step": 0, **results})
    _finish(by_variant(results), evaluator.summary)


def _say_what_is_measured(evaluator: Evaluator, settings: Values, flags: Values) -> None:
    config = evaluator.config
    trains = settings.keys() & {"steps", "algorithm", "optimizer"}
    if trains and config.model == settings.get("model") != flags.get("model"):
        say(f"{'':<11}That is the model before training. `turngym eval RUN` measures what a run has learned.")
    rows = "" if evaluator.collector.tasks is None else f" of {len(evaluator.collector.tasks):,}"
    held_out = " held out of training" if rows and config.eval.tasks is None else ""
    say(f"{'tasks':<11}{evaluator.groups:,}{rows}{held_out}, in groups of {config.eval.group_size}")
    for note in evaluator.collector.evaluation_notes():
        say(f"{'':<11}{note}")


def _game_of(flags: Values) -> Values:
    """A run that is given only as the model plays its own game."""
    names_game = flags.keys() & {"env", "tasks"} or flags.get("eval", {}).keys() & {"env", "tasks"}
    return read_settings(flags["model"]) if is_run(flags.get("model")) and not names_game else {}


def _import_libraries(config: RolloutConfig) -> None:
    """Import torch and transformers out of the garbage collector's sight.

    Their objects never die, and walking them again and again would take a fifth of a short command's time.
    """
    if not is_api(config.model) and "transformers.modeling_layers" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("transformers.modeling_layers")
            importlib.import_module("..agents.loading", __package__)
        finally:
            gc.freeze()
            gc.enable()
        atexit.register(gc.unfreeze)  # Or Triton's bindings report their objects as leaked.


@contextlib.contextmanager
def _started(config: RolloutConfig, agent: Agent, label: str) -> Iterator[Path]:
    """Hold the folder for the episodes, and say who plays."""
    folder = config.output_dir.expanduser() if config.output_dir else new_folder(label)
    lines = {"model": name_of(config.model), "path": getattr(agent, "path", None), "output": folder}
    with fresh_folder(folder):
        for name, text in lines.items():
            if text:
                say(f"{name:<11}{text}")
        yield folder


def _finish(variants: dict[str, dict[str, float]], summary: Summary) -> None:
    summary.require_a_turn()
    shown = "turns/mean", "tokens/sampled"
    for variant, results in variants.items():
        sizes = [f"{key.split('/')[0]} {results[key]:.1f}" for key in shown if key in results]
        say("  ".join([*filter(None, [variant]), *headline(results), *sizes]), "bold")
    show_endings(summary)
    if 2 * summary.failed > summary.count:
        raise EnvError(f"{summary.failed} of {summary.count} episodes failed")
