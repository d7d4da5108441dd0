"""Evaluation: play on seeds and rows that training never sees, and say how sure the result is.

Every episode counts, however it ended. A task that is played again, in its group or in another, is still one task.
"""

import contextlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import agents
from ..agents import Agent
from ..agents.remote.api import is_api
from ..envs import UsageError
from ..envs.support.values import without_arrays
from ..envs.tasks.identity import task_identity
from ..interactions import Episode, InteractionConfig, Summary
from ..interactions.summary import Tally
from .config.files import merged, refuse_recorded_objects, without_training
from .config.settings import RolloutConfig, TrainConfig
from .experience.collector import Collector, TextFunction, call_with_text, local_agent, output_of
from .intervals import pass_at_k, reward_interval, success_interval
from .run.folder import fresh_folder, require_unused

if TYPE_CHECKING:
    from ..agents.sampling.drawing import Guide
    from .learner.heads import Heads


class Evaluator:
    """Plays the [eval] rows, or else those that it takes from `collector`, with the [eval] settings."""

    def __init__(self, collector: Collector, metric_fn: TextFunction | None = None, run: Any = None) -> None:
        self.config, self.metric_fn, self._shared_pool, self._sampled = collector.config, metric_fn, collector.pool, 0
        self.collector = collector.split_off(run)
        self.summary = Summary()
        """Of the latest evaluation's episodes."""

    @property
    def ready(self) -> bool:
        """Whether there is something to play, and something to measure."""
        collector = self.collector
        return collector.ready and collector.can_evaluate and (collector.rewarded or self.metric_fn is not None)

    @property
    def groups(self) -> int:
        return self.config.eval.groups or (64 if self.collector.tasks is None else len(self.collector.tasks))

    def _variants(self, heads: Heads | None = None) -> Iterator[tuple[str, InteractionConfig, Guide | None]]:
        """For each combination of list-valued settings: the suffix of its keys, how to sample, and the guide."""
        settings, base = self.config.eval, self.config.interaction
        steered = heads is not None and heads.guide(1.0) is not None
        usual = {
            "temperature": base.sampling(validation=True).temperature,
            "top_p": base.top_p,
            "top_k": base.top_k or (20 if steered else 0),
            "beta": settings.beta,
        }
        given = {key: usual[key] if getattr(settings, key) is None else getattr(settings, key) for key in usual}
        lists = {key: values for key, values in given.items() if isinstance(values, list)}
        for picks in itertools.product(*lists.values()):
            values = given | dict(zip(lists, picks, strict=True))
            suffix = "".join(f"@{key}={values[key]:g}" for key in lists)
            beta = values.pop("beta")
            yield suffix, base.model_copy(update=values | {"eval_temperature": None}), heads and heads.guide(beta)

    def run(
        self,
        agent: Agent,
        heads: Heads | None = None,
        step: int = 0,
        folder: Path | None = None,
        watch: Callable[[Iterable[Episode]], Iterable[Episode]] = iter,
    ) -> dict[str, float]:
        """Evaluate once for each variant. Episodes pass through `watch`, and go to `folder` if one is given."""
        results, self.summary, size = {}, Summary(), self.config.eval.group_size
        with contextlib.ExitStack() as stack:
            if self.collector.pool is not self._shared_pool:  # Both pools together must keep to `max_envs`.
                self._shared_pool.close()
                stack.enter_context(self.collector.pool)
            for suffix, interaction, guide in self._variants(heads):
                interaction.output_dir = folder and folder / suffix.lstrip("@")
                episodes = self.collector.play(agent, interaction, self.groups, size, step=step, validation=True)
                with _guided(agent, guide), contextlib.closing(episodes):
                    results |= {key + suffix: value for key, value in self._measure(watch(episodes), agent).items()}
        return results

    def sample(
        self, agent: Agent, heads: Heads | None, prompts: Any, length: int | None, count: int | None
    ) -> list[str]:
        """Replies to `count` of the prompts in turn, drawn afresh at each call as the first variant draws them."""
        if isinstance(prompts, str) or not len(prompts):
            raise UsageError("sample takes a list of prompts")
        count = len(prompts) if count is None else count
        rows = [{"prompt": prompts[at % len(prompts)], "place": at} for at in range(count)]
        plain = {"env": None, "env_args": {}, "reward": None, "group_reward": None}
        collector = Collector(self.config.model_copy(update=plain | {"tasks": rows, "env_isolation": "thread"}))
        _, interaction, guide = next(self._variants(heads))
        interaction.max_response_length = length or interaction.max_response_length
        self._sampled += 1
        with collector.pool, _guided(agent, guide):
            played = collector.play(agent, interaction, count, 1, first_task=self._sampled * count, validation=True)
            episodes = sorted(played, key=lambda episode: episode.task["place"])
        return [output_of(episode, interaction.stop_sequences) for episode in episodes]

    def _measure(self, episodes: Iterable[Episode], agent: Agent) -> dict[str, float]:
        summary, kept = Summary(), []
        tasks, groups = defaultdict[tuple[str, Hashable], Tally](Tally), defaultdict[int, Tally](Tally)
        for episode in episodes:
            task = episode.seed if episode.task is None else task_identity(episode.task)
            for each in summary, self.summary, tasks[episode.env, task], groups[episode.group]:
                each.add(episode)
            kept += [episode] if self.metric_fn and not episode.failed else []
        summary.require_a_turn()
        results = summary.metrics()
        if "reward/mean" in results and self.collector.rewarded:
            totals = [(summary.reward_of(env, each), each.episodes) for (env, _), each in tasks.items()]
            results |= reward_interval(totals)
            if "success/mean" in results:
                results |= success_interval([(each.successes, each.episodes) for each in tasks.values()])
                results |= pass_at_k([(each.successes, each.episodes) for each in groups.values()])
        else:
            results = {key: value for key, value in results.items() if not key.startswith(("reward", "success"))}
        if self.metric_fn and kept:
            stops = self.config.interaction.stop_sequences
            for name, values in call_with_text(self.metric_fn, kept, agent, stops).items():
                values = without_arrays(values)
                results[f"metrics/{name}"] = statistics.fmean(values if isinstance(values, Iterable) else [values])
        return results


@contextlib.contextmanager
def _guided(agent: Agent, guide: Guide | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if guide is not None and isinstance(agent, agents.ModelAgent):
            stack.callback(setattr, agent, "guide", agent.guide)
            agent.guide = guide
        yield


def evaluator_for(
    settings: Mapping[str, Any], changes: Mapping[str, Any], reward_fn: Any = None, metric_fn: Any = None
) -> Evaluator:
    """The evaluator of `settings` with `changes`.

    In the settings of a training run, `tasks`, `groups` and `group_size` are training's, and only the held-out rows are
    evaluated. Anywhere else, and in `changes`, they say what to evaluate.
    """

    def moved(values: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: values[key] for key in ("tasks", "groups", "group_size") if key in values}
        return merged({"eval": own}, {key: value for key, value in values.items() if key not in own})

    playing = without_training(settings, changes)
    values = merged(moved(playing) if playing == settings else playing, moved(changes))
    refuse_recorded_objects(values)
    config = RolloutConfig(**values)
    evaluator = Evaluator(Collector(config, reward_fn), metric_fn, settings.get("output_dir"))
    if not evaluator.collector.can_evaluate:
        raise UsageError("the run has too few tasks to hold any out; give rows to evaluate on as eval.tasks")
    if not evaluator.ready:
        evaluator.collector.require_game()
    require_unused(config.output_dir)
    return evaluator


def agent_for(config: RolloutConfig) -> Agent:
    """The config's agent, for playing only."""
    if config.backend != "vllm":
        return local_agent(config)
    from .experience.weight_sync import served_agent

    return served_agent(config)


def load_policy(config: RolloutConfig) -> tuple[Agent, Heads | None]:
    """The config's agent, and the heads that were saved beside its model, if they steer sampling."""
    agent = agent_for(config)
    if is_api(config.model) or not (isinstance(config.model, str | Path) and isinstance(agent, agents.ModelAgent)):
        return agent, None
    from .learner.heads import saved_heads

    return agent, saved_heads(Path(config.model)).to(agent.device)


def evaluate(
    config: RolloutConfig | None = None,
    *,
    reward_fn: TextFunction | None = None,
    metric_fn: TextFunction | None = None,
    **changes: Any,
) -> dict[str, float]:
    """`turngym eval` in Python: evaluate the model of `config`, of the keyword settings, or of both together.

    A config whose `output_dir` holds its run stands for the trained weights, unless `model` is given.
    """
    settings = {} if config is None else {key: getattr(config, key) for key in config.model_fields_set}
    for section in settings.keys() & {"interaction", "eval"}:
        settings[section] = {key: getattr(settings[section], key) for key in settings[section].model_fields_set}
    if isinstance(config, TrainConfig):
        settings["steps"] = config.steps
    evaluator = evaluator_for(settings, changes, reward_fn, metric_fn)
    agent, heads = load_policy(evaluator.config)  # First, so that a model that is refused leaves no folder.
    with fresh_folder(evaluator.config.output_dir), evaluator.collector.pool:
        return evaluator.run(agent, heads, folder=evaluator.config.output_dir)
