"""Turn what an environment returned into a `Step` that it can no longer change, or say what it got wrong."""

import math
import reprlib
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from .contract import Observation, Step
from .errors import EnvError, UsageError
from .values import snapshot

_STEERING_TYPES = {
    "system": (str, "a string"),
    "tools": (list | tuple, "a list of function schemas"),
    "stop_sequences": (list | tuple, "a list of strings"),
    "choices_after": (str, "a string"),
    "max_tokens": (Integral, "a whole number"),
}


class Checker:
    """Checks the results of one environment. A broken contract is a `UsageError`; a bad reward an `EnvError`."""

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
            if type(flag) is not bool and (isinstance(flag, str | Mapping) or getattr(flag, "size", 1) != 1):
                raise UsageError(f"{self.name}: terminated and truncated must be booleans, not {reprlib.repr(flag)}")
        terminated, truncated = bool(terminated), bool(truncated)
        ended = terminated or truncated
        observation = "" if observation is None and ended else self._observation(observation, "step")
        return Step(observation, self._info(info, "step", ended), self._reward(reward, "step"), terminated, truncated)

    def finish(self, result: Any) -> Step:
        """A reward, or a reward and more `info` for the last turn."""
        reward, info = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        return Step("", self._info(info, "finish", ended=True), self._reward(reward, "finish"))

    def _reward(self, reward: Any, method: str) -> float:
        if reward is not None and type(reward) is not float:
            if (
                not hasattr(reward, "__float__")
                or isinstance(reward, str)
                or math.prod(getattr(reward, "shape", ())) != 1
            ):
                raise UsageError(f"{self.name}: the reward of {method} must be a number, not {reprlib.repr(reward)}")
            reward = float(reward.item() if hasattr(reward, "item") else reward)
        if reward is None or not math.isfinite(reward):
            raise EnvError(f"{self.name}: {method} paid a reward of {reward}, which is not a finite number")
        return reward

    def _observation(self, observation: Any, method: str) -> Observation:
        if isinstance(observation, str):
            return str(observation)
        if isinstance(observation, list | tuple) and all(map(_is_message, observation)):
            return snapshot(list(observation))
        raise UsageError(
            f"{self.name}: {method} returned an observation that is not text: {type(observation).__name__} "
            f"{reprlib.repr(observation)}. Return a string or a list of chat messages, each with a role and text "
            "content, or wrap the environment in turngym.envs.AsText"
        )

    def _info(self, info: Any, method: str, ended: bool) -> dict[str, Any]:
        if type(info) is not dict and not isinstance(info, Mapping):
            raise UsageError(f"{self.name}: the info of {method} must be a dict, not {reprlib.repr(info)}")
        copied = {}
        for key, value in info.items():
            if value is not None and not ended:
                if key == "choices":
                    copied[key] = self._checked_choices(value)
                    continue
                if key in _STEERING_TYPES:
                    kind, wanted = _STEERING_TYPES[key]
                    if not isinstance(value, kind):
                        raise UsageError(f"{self.name}: info[{key!r}] must be {wanted}, not {reprlib.repr(value)}")
                    if key == "max_tokens" and value < 1:
                        raise UsageError(f"{self.name}: info['max_tokens'] must be at least 1, not {value}")
            copied[key] = snapshot(value)
        return copied

    def _checked_choices(self, choices: Any) -> Any:
        choices = choices.tolist() if hasattr(choices, "tolist") else choices
        # Most games offer the same list turn after turn, and comparing it is far cheaper than checking it.
        if choices != self._choices:
            if not isinstance(choices, list | tuple) or not choices or not all(isinstance(c, str) for c in choices):
                raise UsageError(
                    f"{self.name}: info['choices'] must be a list of one or more strings, not {reprlib.repr(choices)}"
                )
            self._choices = choices[:]
        return self._choices


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))
