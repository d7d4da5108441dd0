"""Parts that settings name: algorithms, advantages, losses, sample strategies and trainers."""

import importlib
from collections.abc import Callable
from typing import Any, overload

from ..envs import UsageError
from ..envs.support.loading import suggestion


class Registry[Part]:
    """Parts of one kind by lower-case name. The built-in ones are imported on first use, since most need torch."""

    def __init__(self, kind: str, builtins: str) -> None:
        self.kind, self._builtins = kind, builtins
        self._parts: dict[str, Part] = {}

    @property
    def parts(self) -> dict[str, Part]:
        importlib.import_module(self._builtins, __package__)
        return self._parts

    def add(self, name: str, part: Part) -> None:
        if name.lower() in self.parts:
            raise UsageError(f"the {self.kind} {name.lower()!r} is already registered; choose another name")
        self._parts[name.lower()] = part

    @overload
    def register[Given: Callable[..., Any]](self, name: str) -> Callable[[Given], Given]: ...
    @overload
    def register[Given: Callable[..., Any]](self, name: Given) -> Given: ...
    def register(self, name: Any) -> Any:
        """A decorator, bare or given a name. Bare, it takes the name of the function or class."""

        def decorate(part: Any) -> Any:
            self.add(name if isinstance(name, str) else part.__name__, part)
            return part

        return decorate if isinstance(name, str) else decorate(name)

    def __getitem__(self, name: str) -> Part:
        if (part := self.parts.get(name.lower())) is None:
            hint = suggestion(name.lower(), self._parts) or f"; choose from {', '.join(self._parts)}"
            raise UsageError(f"unknown {self.kind} {name!r}{hint}")
        return part


ALGORITHMS: Registry[Any] = Registry("algorithm", ".algorithms.records")
ADVANTAGES: Registry[Callable[..., Any]] = Registry("advantage", ".algorithms.advantages")
LOSSES: Registry[Callable[..., Any]] = Registry("loss", ".algorithms.losses")
SAMPLE_STRATEGIES: Registry[Callable[..., Any]] = Registry("sample strategy", ".experience.strategies")
TRAINERS: Registry[Callable[..., Any]] = Registry("trainer", ".trainer")

register_advantage = ADVANTAGES.register
register_loss = LOSSES.register
register_sample_strategy = SAMPLE_STRATEGIES.register
register_trainer = TRAINERS.register
