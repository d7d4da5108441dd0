"""The one-turn environment: a task's prompt, a reply and a reward."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium

from ..contract import Observation
from ..messages import normalised
from ..support.background import settle
from ..support.errors import UsageError
from ..support.variables import with_variables
from .files.columns import Columns, prompt_keys
from .graders.rewards import answer_columns, check_answer, column, load_reward

StepResult = tuple[Observation, Any, bool, bool, dict[str, Any]]


class TaskEnv(gymnasium.Env):
    """Shows a task's prompt and pays `reward(reply, task)`.

    `prompt` is the key of a task's text or messages, or a template of its keys, as in "Solve: {question}".
    """

    def __init__(self, reward: Any = "exact", prompt: str = "prompt", system: str | None = None) -> None:
        self.reward = load_reward(reward)
        self.prompt = prompt
        self.system = system
        self.task: Any = None

    @property
    def columns(self) -> Columns:
        """The columns of a task that are read."""
        return Columns(question=prompt_keys(self.prompt)) | answer_columns(self.reward)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.task = (options or {}).get("task")
        if self.task is None:
            raise UsageError(f"{type(self).__name__} plays the rows of a task file: set tasks")
        return self._prompt(self.task), {} if self.system is None else {"system": self.system}

    def step(self, action: str) -> StepResult:
        reward = settle(self.reward(action, self.task))
        return "", reward, True, False, {"success": bool(reward is not None and reward >= 1)}

    def check(self, task: Any) -> None:
        """Refuse a task that could not be played: one without a prompt, or an answer that the reward can read."""
        self._prompt(task)
        check_answer(self.reward, task)

    def _prompt(self, task: Any) -> Observation:
        task = {"prompt": task} if isinstance(task, str | list) else task
        if "{" not in self.prompt:
            prompt = column(task, self.prompt, "env_args = {prompt = ...}")
            prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
            try:
                return prompt if isinstance(prompt, str) else normalised(prompt)
            except ValueError as error:
                raise UsageError(f"a task's {self.prompt!r} must be text or a list of messages: {error}") from None
        try:
            return self.prompt.format_map(task)
        except (LookupError, ValueError, TypeError) as error:
            raise UsageError(
                f"the prompt template does not fit the task {task!r:.200}: {error!r}. Write a literal brace twice"
            ) from None


def one_turn(reward: Any) -> Callable[..., TaskEnv]:
    """The `env` of a run that has only `tasks` and a `reward`. Its `env_args` are those of `TaskEnv`."""
    load_reward(reward := with_variables(reward))
    return functools.partial(TaskEnv, reward=reward)
