"""`AsText`: any gymnasium environment, as one that observes text and takes text."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from ..support.errors import UsageError
from ..support.loading import load_object
from .classic import Description, description_of

_MOST_NUMBERS = 1000
_IMAGE_HEADERS = b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF"


class AsText(gymnasium.Wrapper):
    """Shows observations through `describe(observation) -> str` and reads replies with `parse(reply) -> action`.

    Without `parse`, the action space must be `Discrete`; its `actions`, by name, become the `choices`. Gymnasium's toy
    text games and MiniGrid have descriptions, names and rules built in. A reply for which `parse` raises `ValueError`
    is not played: it pays `invalid_reward`, or without one counts as the dearest move. With `history=False` the agent
    sees only `system` and the present state.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        describe: Callable[[Any], str] | None = None,
        parse: Callable[[str], Any] | None = None,
        *,
        actions: Sequence[str] | None = None,
        system: str | None = None,
        history: bool = True,
        invalid_reward: float | None = None,
    ) -> None:
        super().__init__(env)
        known = description_of(env) or Description("", [], _show)
        self.describe = load_object(describe) or known.describe
        self.parse = load_object(parse) or self._parse_name
        self.actions = list(actions or ([] if parse else known.actions or self._numbers()))
        if not parse and len(set(self.actions)) != len(self._numbers()):
            raise UsageError(f"AsText needs {len(self._numbers())} different names for actions, not {self.actions}")
        listed = f"Reply with one action: {', '.join(self.actions)}." if self.actions else ""
        self.system = f"{known.rules} {listed}".strip() if system is None else system
        self.history = history
        self.invalid_reward = invalid_reward
        self._won = known.won
        self._shown = ""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._shown = self.describe(observation)
        return self._shown, self._steering(info) | ({"system": self.system} if self.system else {})

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        try:
            parsed = self.parse(action)
        except ValueError as error:
            reward, info = (0.0, {"unplayed": True}) if self.invalid_reward is None else (self.invalid_reward, {})
            return self._result(f"That is not an action: {error}\n{self._shown}", reward, False, False, info)
        observation, reward, terminated, truncated, info = self.env.step(parsed)
        if self._won:
            info = {"success": bool(terminated and self._won(float(reward))), **info}
        self._shown = self.describe(observation)
        return self._result(self._shown, reward, terminated, truncated, info)

    def _result(self, text: str, reward: Any, terminated: bool, truncated: bool, info: dict[str, Any]) -> Any:
        replaces = {} if self.history or terminated or truncated else {"replace_history": True}
        return text, reward, terminated, truncated, self._steering(info) | replaces

    def _steering(self, info: dict[str, Any]) -> dict[str, Any]:
        return {"choices": self.actions, **info} if self.actions else dict(info)

    def _numbers(self) -> list[str]:
        space = getattr(self.env, "action_space", None)
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise UsageError(f"the action space is {space}, not Discrete: use AsText(env, parse=...) to read replies")
        return [str(space.start + index) for index in range(int(space.n))]

    def _parse_name(self, reply: str) -> int:
        if reply.strip() not in self.actions:
            raise ValueError(f"choose from {', '.join(self.actions)}.")
        space: Any = self.env.action_space
        return int(space.start) + self.actions.index(reply.strip())


def _show(observation: Any) -> str:
    if isinstance(observation, dict):
        return "\n".join(f"{key}: {_show(value)}" for key, value in observation.items())
    if isinstance(observation, tuple):
        return ", ".join(map(_show, observation))
    if _holds_image(observation):
        raise UsageError("an observation holds an image, and turngym reads only text: use AsText(describe=...)")
    if not isinstance(observation, np.ndarray | np.generic):
        return str(observation)
    if observation.size > _MOST_NUMBERS:
        raise UsageError(f"an observation of shape {observation.shape} is too large to show: use AsText(describe=...)")
    return np.array2string(np.asarray(observation), separator=", ", formatter={"float_kind": "{:.4g}".format})


def _holds_image(value: Any) -> bool:
    """A PIL image, an encoded one, or a frame. A small array of three channels is a grid of symbols, as in MiniGrid."""
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_image, value.values() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return value.ndim == 3 and value.dtype == np.uint8 and value.size > _MOST_NUMBERS
    return hasattr(value, "getbands") or (isinstance(value, bytes) and value.startswith(_IMAGE_HEADERS))
