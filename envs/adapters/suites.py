"""Thin adapters for GEM, TextArena and reasoning-gym. Each is an ordinary environment, named `SUITE:ID`."""

import ast
import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Context
from fractions import Fraction
from typing import Any

import gymnasium

from ..seeding import PrivateGenerators
from ..support.background import settle
from ..support.errors import EnvError, UsageError
from ..support.loading import load_object, require, suggestion
from ..tasks.graders.answers import HEDGE, Answer, after_reasoning, final_answer, is_denied, marked_answer
from ..tasks.graders.bounded import bounded
from ..tasks.graders.numerals import lone_number, stated_number
from ..tasks.graders.rewards import math
from ..tasks.task_env import StepResult


def _registered(suite: str, name: str, registry: Any) -> Any:
    if name not in registry:
        raise UsageError(f"{suite} has no environment {name!r}{suggestion(name, registry)}")
    return registry[name]


class Gem(gymnasium.Env):
    """A GEM environment. `arguments` go to `gem.make`."""

    def __init__(self, name: str, /, **arguments: Any) -> None:
        self._gem = require("gem", "gem")
        require("gem.envs", "gem")
        spec = _registered("GEM", name, self._gem.envs.registration.ENV_REGISTRY)
        if "code_env" in str(spec.entry_point) and arguments.get("sandbox_type") != "bwrap":
            raise UsageError(f"gem:{name} runs the model's code: set env_args = {{sandbox_type = 'bwrap'}}")
        # GEM's own grader forks this process for each instance, passes the answer to `eval`, and pays 0 after a
        # second, however busy the machine is.
        self._is_math = "envs.math_" in str(spec.entry_point)
        self._is_quiz = "envs.qa_env" in str(spec.entry_point)
        self.name, self.arguments = name, arguments | ({"use_mp": False} if self._is_math else {})
        self.game: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        seed = int(self.np_random.integers(2**31))
        # Games and generated sets carry state from one episode to the next. The others load a data set.
        if self.name.startswith("rg:"):
            self.game = self._gem.make(self.name, **{"seed": seed, **self.arguments})
        elif self.game is None or self.name.startswith("game:"):
            self.game = self._gem.make(self.name, **self.arguments)
        # A data set needs the global generator only to pick a row, so it can borrow that and stay in threads.
        with contextlib.nullcontext() if self.name.startswith("game:") else PrivateGenerators().turn():
            text, info = self.game.reset(seed)
        if self._is_math:
            try:
                math("", {"answer": self.game.answer})
            except UsageError as error:  # The user cannot mend this row, so it costs only its episodes.
                raise EnvError(f"gem:{self.name}: {error}") from None
        return _with_suffix(text, info), info

    def step(self, action: str) -> StepResult:
        if self._is_math or self._is_quiz or self.name.startswith("rg:"):
            reward = self._grade(action)
            return "", reward, True, False, {"success": reward >= 1}
        text, reward, terminated, truncated, info = self.game.step(str(action))
        return text if terminated or truncated else _with_suffix(text, info), reward, terminated, truncated, info

    def _grade(self, reply: str) -> float:
        """The reward for a question's answer, which must be marked as GEM's prompt asks."""
        mark = "<answer>" if self._is_quiz and "tagged" in self.game.extractor.__name__ else "\\boxed"
        if mark not in (finished := after_reasoning(reply)) or not (answer := marked_answer(finished)):
            return 0.0
        if self._is_math:
            return math(reply, {"answer": self.game.answer})
        if self._is_quiz:
            return float(self.game.check_correct(answer, self.game.answer))
        return _score(self.game.ds, answer, self.game.data)


def _with_suffix(text: str, info: dict[str, Any]) -> str:
    return "\n".join(filter(None, [info.get("prefix"), text.rstrip(), info.get("suffix")]))


class TextArena(gymnasium.Env):
    """A TextArena game. `arguments` go to `textarena.make`.

    `opponent`, a function from a TextArena observation to an action, plays every seat but the agent's. That is
    `player`, or else chosen by the seed.
    """

    def __init__(
        self,
        name: str,
        /,
        opponent: Any = None,
        players: int | None = None,
        player: int | None = None,
        **arguments: Any,
    ) -> None:
        self._textarena = require("textarena", "textarena")
        _registered("TextArena", name, self._textarena.envs.registration.ENV_REGISTRY)
        self.name, self.arguments, self.player = name, arguments, player
        self.opponent: Callable[[str], Any] = load_object(opponent)
        self.players = players or (1 if opponent is None else 2)
        if (self.players > 1) != callable(self.opponent) or not 0 <= (player or 0) < self.players:
            raise UsageError("several players need an opponent function, and player must be a seat, counted from 0")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.seat = int(self.np_random.integers(self.players)) if self.player is None else self.player
        self.game = self.bare = self._textarena.make(self.name, **self.arguments)  # Its wrappers never forget a game.
        while isinstance(self.bare, self._textarena.Wrapper):
            self.bare = self.bare.env
        try:
            self.game.reset(num_players=self.players, seed=int(self.np_random.integers(2**31)))
        except AssertionError as error:
            raise UsageError(f"textarena:{self.name}: {error}. Set opponent or players in env_args") from None
        if self._others_play():
            raise EnvError(f"textarena:{self.name}: the opponent ended the game before the agent's first move")
        return self._news(self.bare.get_observation()[1]), {"player": self.seat}

    def step(self, action: str) -> StepResult:
        done, info = self.game.step(str(action))
        if not (done or self._others_play()):
            return self._news(self.bare.get_observation()[1]), 0.0, False, False, info
        rewards, outcomes = self.game.close()
        reward, outcome = rewards[self.seat], outcomes[self.seat]
        text = f"{self._news(self.bare.state.observations[self.seat])}\n{outcome.get('reason', '')}".strip()
        return text, reward, True, False, {**info, **outcome, "success": reward >= 1}

    def _others_play(self) -> bool:
        """Play until it is the agent's turn. Returns whether the game ended first."""
        while self.bare.state.current_player_id != self.seat:
            if self.game.step(settle(self.opponent(self.game.get_observation()[1])))[0]:
                return True
        return False

    def _news(self, messages: list[tuple[int, str, Any]]) -> str:
        """The messages since the agent's last turn, but for the echo of its own reply."""
        return "\n".join(
            text if sender < 0 else f"[{self.bare.state.role_mapping.get(sender, f'Player {sender}')}] {text}"
            for sender, text, _ in messages
            if sender != self.seat
        )


class ReasoningGym(gymnasium.Env):
    """One generated question from a reasoning-gym data set. `arguments` are those of its config."""

    def __init__(self, name: str, /, system: str | None = None, **arguments: Any) -> None:
        suite = require("reasoning_gym", "reasoning-gym")
        _registered("reasoning-gym", name, suite.factory.DATASETS)
        if name == "composite":  # It would hide which scorer gets the answer.
            raise UsageError("to play several reasoning-gym sets, list them in env as a mixture")
        self._create = functools.partial(suite.create_dataset, name, **{**arguments, "size": 1})
        self.system = system or "Solve the problem. Put only your final answer between <answer> and </answer>."
        try:
            self._create(seed=0)
        except (TypeError, AssertionError) as error:
            raise UsageError(f"env_args of reasoning-gym:{name}: {error}") from None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self.dataset = self._create(seed=int(self.np_random.integers(2**31)))
        self.entry = self.dataset[0]
        return self.entry["question"], {"system": self.system}

    def step(self, action: str) -> StepResult:
        reward = _score(self.dataset, final_answer(action), self.entry)
        return "", reward, True, False, {"success": reward >= 1, "answer": self.entry["answer"]}


_FUNCTIONS = "sin|cos|tan|cot|sec|csc|asin|acos|atan|sinh|cosh|tanh|exp|log|ln|sqrt|Abs|pi"
_FORMULA = re.compile(rf"(?:\d++(?:\.\d++)?+|(?:{_FUNCTIONS}|[A-Za-z])(?!\w)|[-+*/^()\s])*+", re.ASCII)


def _score(dataset: Any, answer: str, entry: dict[str, Any]) -> float:
    """reasoning-gym's score, without the credit that it gives for holding the right answer or a piece of it."""
    right = str(entry["answer"])
    ours, theirs = answer.casefold(), right.casefold()
    if not answer:
        return 0.0
    if right in ("True", "False"):  # One scorer takes any text for True.
        return float(ours == theirs)
    is_number = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", right)
    if is_number and not re.match(r"0\d", answer) and (values := _right_values(dataset, entry)):
        number = lone_number(answer, units=False)
        return float(number is not None and not number.percent and number.value in values)
    holds_more, at = ours != theirs and theirs in ours, ours.find(theirs)
    if holds_more and (HEDGE.search(ours.replace(theirs, " ")) or is_denied(ours, at, at + len(theirs))):
        return 0.0
    if holds_more and is_number and not stated_number(Answer(answer, "marked")):
        return 0.0
    score = _run_scorer(dataset, answer, entry)
    return 0.0 if score < 1 and (holds_more or (ours != theirs and ours in theirs)) else score


def _right_values(dataset: Any, entry: dict[str, Any]) -> list[Fraction]:
    """The values that answer a question whose answer is a number, or none if its set's own scorer is to decide."""
    scorer = dataset.score_answer.__qualname__.partition(".")[0]
    if scorer == "DecimalArithmeticDataset":
        # It asks for twelve digits and checks three. Its answer is rounded at each step, so the true one counts too.
        sum_ = entry["question"].splitlines()[-1].removesuffix("= ?")
        true = require("sympy", "reasoning-gym").sympify(sum_, rational=True)
        rounded = Context(dataset.config.precision, ROUND_HALF_UP).divide(true.p, true.q)
        return [Fraction(entry["answer"]), Fraction(rounded)]
    return [Fraction(str(entry["answer"]))] if scorer == "ProceduralDataset" else []  # That one compares text.


def _run_scorer(dataset: Any, answer: str, entry: dict[str, Any]) -> float:
    """Some scorers run the answer as Python, so those get only answers that are inert."""
    runs = _how_scored(type(dataset))
    if runs == "formula":
        return bounded(dataset.score_answer, answer, entry) if _FORMULA.fullmatch(answer) else 0.0
    if runs == "python" and not re.fullmatch(r"[\w\s-]*", answer, re.ASCII):
        try:
            ast.literal_eval(answer)
        except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
            return 0.0
    try:
        return dataset.score_answer(answer, entry)
    except ValueError:  # It could not read the answer.
        return 0.0


@functools.cache
def _how_scored(kind: Any) -> str:
    """Read from the scorer's source rather than a list of names, which a new release would outgrow."""
    scorer, module = inspect.getsource(kind.score_answer), inspect.getsource(inspect.getmodule(kind) or kind)
    if re.search(r"(parse_expr|sympify)\(", scorer) and "sympy" in module:
        return "formula"
    return "python" if re.search(r"\beval\((?!entry)", scorer) else "text"
