"""From settings to episodes: what `train`, `rollout` and `eval` share. A `Collector` is built before a model loads."""

import contextlib
import copy
import math
import numbers
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ... import agents
from ...agents import Agent, TokenAgent
from ...agents.remote.api import ApiAgent, is_api
from ...envs import EnvPool, TaskEnv, UsageError, load_object, load_tasks, name_of, one_turn
from ...envs.mixture import shared_columns, task_sets
from ...envs.support.signatures import signature_of
from ...envs.support.values import without_arrays
from ...envs.tasks.files.columns import Columns, prompt_keys
from ...envs.tasks.holdout import TaskSet
from ...interactions import Episode, EpisodeWriter, InteractionConfig, InteractionManager
from ...interactions.episode import in_order
from ...interactions.files import keep_tokenizer, step_file
from ..config.files import merged
from ..config.settings import RolloutConfig, TrainConfig
from ..run.splits import split_tasks

TextFunction = Callable[..., Any]
"""trlX's `reward_fn` or `metric_fn`: called with `samples`, `prompts`, `outputs` and the tasks' other columns."""


class Prompt(TaskEnv):
    """Shows a task's prompt, and neither pays nor says what is a success."""

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return "", 0.0, True, False, {}


class Collector:
    """A config's environments and tasks, kept from one rollout to the next."""

    def __init__(self, config: RolloutConfig, reward_fn: TextFunction | None = None) -> None:
        self.config, self.reward_fn = config, reward_fn
        self.group_reward = load_object(config.group_reward)
        self.rewarded = not (config.env is None and config.reward is None and reward_fn is None)
        """Whether anything pays a reward. Without one, prompts can still be answered."""
        env = config.env if config.env is not None else Prompt if config.reward is None else one_turn(config.reward)
        self.pool = EnvPool(env, config.env_args, config.env_isolation, config.max_envs)
        self.columns = shared_columns(self.pool.members)
        if env is Prompt:
            self.columns = Columns(question=prompt_keys(config.env_args.get("prompt", "prompt")))
        self.tasks: Sequence[Any] | None = None
        self.sets: list[TaskSet] = []
        """The run's tasks and those of each member of a mixture, once they are split."""
        self.split: dict[str, Any] | None = None
        """What the run records of that."""
        self.holds_out: Callable[[Any], bool] | None = None
        """Whether a row of tasks, or a question's text, is held out. Offline data must not teach those either."""
        if config.tasks is not None:
            self.use(config.tasks)

    def use(self, tasks: Any) -> None:
        """Play these rows from now on."""
        self.tasks = load_tasks(tasks, self.columns)
        self.pool.check_tasks(self.tasks)

    def split_off(self, run: Any = None, named: Any = None) -> Collector:
        """The collector of [eval]. This one gives up every row that asks a question of that one's.

        The run in the folder `run`, or else in `output_dir`, keeps the split that it has trained with. `named` is rows
        in place of `eval.tasks`.
        """
        config, settings, other = self.config, self.config.eval, copy.copy(self)
        if settings.env is not None or settings.env_args:
            changes = {"env_args": merged(config.env_args, settings.env_args)}
            if settings.env is not None:
                changes = {"env": settings.env, "env_args": settings.env_args, "reward": None}
            other = Collector(config.model_copy(update=changes | {"tasks": None}), self.reward_fn)
        if (named := settings.tasks if named is None else named) is not None:
            other.use(named)
            named = other.tasks
        if self.sets and self.split is None:  # It goes on with a split by row numbers, which `named` never changed.
            return other
        rows = self.sets[0].rows if self.sets else self.tasks or ()
        own = TaskSet("tasks", rows, named, self.columns.question, settings.holdout)
        own.named_question = other.columns.question
        self.sets = [own, *task_sets(self.pool.members)]
        foreign = [] if other.pool is self.pool else task_sets(other.pool.members)
        for each in foreign:
            each.name, each.trains = f"eval {each.name}", False
        trains = isinstance(config, TrainConfig)
        split = split_tasks(self.sets + foreign, run or config.output_dir, config.model, trains)
        self.split = split and asdict(split)
        if split and split.held_out:
            self.holds_out = split.matcher()
        other.tasks = None if self.tasks is None and named is None else own.evaluation
        self.tasks, other.sets = self.tasks and own.training, self.sets
        return other

    @property
    def can_evaluate(self) -> bool:
        """Whether rows are held out, wherever an environment plays rows."""
        members = [member for member in self.pool.members if member.can_evaluate]
        return bool(members) and (self.tasks is None or len(self.tasks) > 0)

    def describe_tasks(self) -> str:
        """How the tasks were split, for a run's first lines."""
        sets = [each for each in self.sets if each.rows]
        return ". ".join(f"{each.name}: " * (each is not self.sets[0]) + each.describe() for each in sets)

    def evaluation_notes(self) -> list[str]:
        """Where an evaluation's rows are not those that were meant, or are not held out."""
        notes = [f"{each.name}: " * (each is not self.sets[0]) + each.overlap for each in self.sets if each.overlap]
        unplayed = [each.name for each in self.sets[1:] if not each.evaluation]
        return notes + [f"{name} is left out, as it has too few rows to hold any out" for name in unplayed]

    @property
    def ready(self) -> bool:
        """Whether there is anything to play."""
        return self.config.env is not None or self.tasks is not None

    def require_game(self) -> None:
        if not self.ready:
            raise UsageError("there is nothing to play: set env, or tasks and reward")
        if not self.rewarded:
            raise UsageError("tasks without an env need a reward: exact, number, math, judge or file.py:function")

    def play(
        self,
        agent: Agent,
        interaction: InteractionConfig,
        groups: int | list[int],
        group_size: int,
        *,
        step: int = 0,
        first_task: int = 0,
        validation: bool = False,
    ) -> Generator[Episode]:
        """Episodes as they end. They are written to `interaction.output_dir`, if it is set."""
        # `reward_fn` scores a whole rollout in one call, and an episode is written only once it has its reward.
        settings = interaction.model_copy(update={"output_dir": None}) if self.reward_fn else interaction
        episodes = InteractionManager(agent, settings, validation).iter_rollout(
            self.pool,
            groups=groups,
            group_size=group_size,
            seed=self.config.seed,
            tasks=self.tasks,
            group_reward=self.group_reward,
            step=step,
            first_task=first_task,
        )
        if self.reward_fn is None:
            yield from episodes
            return
        with contextlib.closing(episodes):
            scored = in_order(list(episodes))
        answered = [each for each in scored if each.turns and not each.failed]
        _add_scores(answered, self.reward_fn, agent, interaction.stop_sequences)
        if interaction.output_dir:
            write_step(interaction.output_dir, step, scored, agent)
        yield from scored


def write_step(folder: Path, step: int, episodes: Iterable[Episode], agent: Agent) -> None:
    write_episodes(step_file(folder, step), episodes)
    keep_tokenizer(folder, agent)


def write_episodes(file: Path, episodes: Iterable[Episode]) -> None:
    with EpisodeWriter(file) as writer:
        for episode in episodes:
            writer.write(episode)


def check_sources(config: TrainConfig) -> None:
    """Refuse a run that has nothing to learn from. Only in Python can that be given later, or as a `reward_fn`."""
    if config.reads_buffer:
        return
    if config.algorithm.record.schema == "experience":
        collector = Collector(config.model_copy(update={"tasks": None}))  # The trainer reads and checks them.
        collector.tasks = None if config.tasks is None else ()
        collector.require_game()
    elif config.data is None:
        raise UsageError(f"{config.algorithm.name} learns from a file: set data")


def local_agent(config: RolloutConfig, trainable: bool = False, models: int = 1) -> Agent:
    """The config's agent, without regard to vLLM. The device's memory is divided among so many `models`."""
    if is_api(config.model) and not config.wraps_model:
        request = config.max_requests, config.reasoning_effort, config.extra_body
        return ApiAgent(config.model, config.base_url, config.api_key_env, *request)
    if isinstance(config.model, Agent) and not config.wraps_model:
        return config.model
    fraction = config.memory_fraction / models
    return agents.load_agent(config.model, trainable=trainable, memory_fraction=fraction, **config.loading)


def model_agent(config: RolloutConfig, trainable: bool = False, models: int = 1) -> agents.ModelAgent:
    """`local_agent`, where its weights are needed."""
    if not isinstance(agent := local_agent(config, trainable, models), agents.ModelAgent):
        raise UsageError(
            f"{name_of(config.model)} has no weights to train or to serve; its episodes can be `data` for sft"
        )
    return agent


def call_with_text(function: TextFunction, episodes: Sequence[Episode], agent: Agent, stops: Sequence[str]) -> Any:
    """What `function` makes of these episodes. As in trlX it may take the `tokenizer` too, if it names that."""
    chat = agent.chat if isinstance(agent, TokenAgent) else None
    separator = (chat.tokenizer.sep_token or "<sep>") if chat and chat.seq2seq else ""
    prompts = [next((m["content"] for m in each.messages if m["role"] == "user"), "") for each in episodes]
    outputs = [output_of(episode, stops) for episode in episodes]
    samples = [prompt + separator + output for prompt, output in zip(prompts, outputs, strict=True)]
    rows = [episode.task if isinstance(episode.task, Mapping) else {} for episode in episodes]
    columns: Any = {key: [row.get(key) for row in rows] for key in {key for row in rows for key in row} - {"prompt"}}
    if "tokenizer" in signature_of(function).parameters:
        columns["tokenizer"] = chat and chat.tokenizer
    return function(**columns | {"samples": samples, "prompts": prompts, "outputs": outputs})


def output_of(episode: Episode, stops: Sequence[str]) -> str:
    """An episode's replies, a line each, without their stop sequences."""
    return "\n".join(_before_stop(turn.action, stops) for turn in episode.turns)


def _before_stop(text: str, stops: Sequence[str]) -> str:
    found = [text.index(stop) for stop in stops if stop in text]
    return text[: min(found)].rstrip() if found else str(text)


def _add_scores(episodes: list[Episode], reward_fn: TextFunction, agent: Agent, stops: Sequence[str]) -> None:
    scores = call_with_text(reward_fn, episodes, agent, stops) if episodes else []
    if not isinstance(scores, Collection) or len(scores) != len(episodes):
        raise UsageError(f"reward_fn must return one score for each of its {len(episodes)} samples")
    for episode, score in zip(episodes, scores, strict=True):
        score, turn = without_arrays(score), episode.turns[-1]
        if isinstance(score, list | tuple):
            turn.info["token_rewards"] = [float(value) for value in score]
            score = sum(turn.info["token_rewards"])
        if isinstance(score, numbers.Real) and math.isfinite(score):
            episode.add_reward(float(score))
        else:
            turn.info.pop("token_rewards", None)
            episode.fail(f"reward_fn returned {score!r}")
