"""Turn what an environment returned into a `Step` that it can no longer change, or say what it got wrong."""

import math
import reprlib
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from .contract import Observation, Step, text_of
from .messages import normalised
from .support.errors import CrashError, UsageError
from .support.values import snapshot

LONGEST_TEXT = 65_536
"""Characters in a choice, a marker or a stop sequence. They are tokenised before it is known whether they fit."""
LONGEST_OBSERVATION = 2**24
"""Characters, in all its messages: about four million tokens."""
_TEXTS = f"strings of at most {LONGEST_TEXT:,} characters"


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= LONGEST_TEXT


def _is_list(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(holds, value))


def _is_scalar(value: Any) -> bool:
    return type(value) is bool or not (isinstance(value, str | Mapping) or math.prod(getattr(value, "shape", ())) != 1)


def _is_function(value: Any) -> bool:
    """A tool's schema."""
    return isinstance(value, dict) and isinstance(value.get("function", value), dict)


_STEERING: dict[str, tuple[Callable[[Any], bool], str]] = {
    "system": (lambda value: isinstance(value, str), "a string"),
    "tools": (lambda value: _is_list(value, _is_function), "a list of function schemas"),
    "stop_sequences": (lambda value: _is_list(value, _is_text), f"a list of {_TEXTS}"),
    "choices": (lambda value: _is_list(value, _is_text) and bool(value), f"a list of one or more {_TEXTS}"),
    "choices_after": (_is_text, f"a string of at most {LONGEST_TEXT:,} characters"),
    "max_tokens": (lambda value: isinstance(value, Integral) and int(value) >= 1, "a whole number of at least 1"),
    "success": (_is_scalar, "a boolean"),
}


class Checker:
    """Checks the results of one environment. A broken contract is a `UsageError`; a bad reward a `CrashError`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._choices: Any = None

    def reset(self, result: Any) -> Step:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise UsageError(f"{self.name}: reset must return (observation, info), not {reprlib.repr(result)}")
        return Step(self._observation(result[0], "reset"), self._info(result[1], "reset", ended=False))

    def step(self, result: Any) -> Step:
        if not isinstance(result, tuple | list) or len(result) != 5:
            got = f"{len(result)} values" if isinstance(result, tuple | list) else reprlib.repr(result)
            raise UsageError(
                f"{self.name}: step returned {got}; it must return five values: "
                "(observation, reward, terminated, truncated, info)"
            )
        observation, reward, terminated, truncated, info = result
        for flag in (terminated, truncated):
            if not _is_scalar(flag):
                raise UsageError(f"{self.name}: terminated and truncated must be booleans, not {reprlib.repr(flag)}")
        terminated, truncated = bool(terminated), bool(truncated)
        ended = terminated or truncated
        observation = "" if observation is None and ended else self._observation(observation, "step")
        return Step(observation, self._info(info, "step", ended), self._reward(reward, "step"), terminated, truncated)

    def finish(self, result: Any) -> Step:
        """A reward, or a reward and more `info` for the last turn. A reward of None leaves the ending unpriced."""
        reward, info = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        info = self._info(info, "finish", ended=True)
        return Step("", info) if reward is None else Step("", info, self._reward(reward, "finish"), terminated=True)

    def _reward(self, reward: Any, method: str) -> float:
        if reward is not None and type(reward) is not float:
            if not (hasattr(reward, "__float__") and _is_scalar(reward)):
                raise UsageError(f"{self.name}: the reward of {method} must be a number, not {reprlib.repr(reward)}")
            reward = float(reward.item() if hasattr(reward, "item") else reward)
        if reward is None or not math.isfinite(reward):
            raise CrashError(f"{self.name}: {method} paid a reward of {reward}, which is not a finite number")
        return reward

    def _observation(self, observation: Any, method: str) -> Observation:
        try:
            checked = str(observation) if isinstance(observation, str) else normalised(observation)
        except ValueError as error:
            raise UsageError(
                f"{self.name}: {method} returned an observation that is not text: {error}. Return a string or a list "
                "of chat messages, each with a role and text content, or wrap the environment in turngym.envs.AsText"
            ) from None
        if (size := len(text_of(checked))) > LONGEST_OBSERVATION:  # A reply can cause this, so it costs one episode.
            raise CrashError(
                f"{self.name}: {method} returned an observation of {size:,} characters, and the limit on an "
                f"observation is {LONGEST_OBSERVATION:,}"
            )
        return checked

    def _info(self, info: Any, method: str, ended: bool) -> dict[str, Any]:
        if type(info) is not dict and not isinstance(info, Mapping):
            raise UsageError(f"{self.name}: the info of {method} must be a dict, not {reprlib.repr(info)}")
        copied = {}
        for key, value in info.items():
            if key not in _STEERING or value is None or (ended and key != "success"):
                copied[key] = snapshot(value)
            elif key == "choices":
                # Most games offer the same list turn after turn, and comparing it is far cheaper than checking it.
                if (value := value.tolist() if hasattr(value, "tolist") else value) != self._choices:
                    self._choices = self._steering(key, value)
                copied[key] = self._choices
            else:
                copied[key] = self._steering(key, value)
        return copied

    def _steering(self, key: str, value: Any) -> Any:
        is_right, wanted = _STEERING[key]
        if not is_right(value):
            raise UsageError(f"{self.name}: info[{key!r}] must be {wanted}, not {reprlib.repr(value)}")
        return value[:] if key == "choices" else snapshot(value)
