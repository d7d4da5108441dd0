"""An environment as its player sees it: plain blocking calls with checked results, wherever it runs."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

from ..checks import Checker
from ..contract import End, Step
from ..seeding import seed_all
from ..sources import Source
from ..support.background import Job, settle
from ..support.errors import CrashError, EnvError, UsageError
from ..support.loading import format_error
from ..support.signatures import pickled, signature_of
from ..support.values import snapshot

CLOSE_TIMEOUT = 10.0
"""Seconds that anyone waits for an environment's `close`."""


class Host(Protocol):
    """Holds one environment, in this process or another. It is built at the first `reset`.

    One thread makes the calls. `abort` comes from another, and so may `close` if the first is stuck.
    """

    def call(self, method: str, *arguments: Any) -> Step:
        """`reset(seed, options)`, `step(action)` or `finish(end)`."""
        ...

    def close(self) -> None: ...

    def abort(self) -> None:
        """Make the call in progress end, as far as that is possible. Raises `UsageError` if it harms the others."""


class Hosts(Protocol):
    """One kind of isolation for one source."""

    def make(self) -> Host:
        """A new host, at once: anything slow belongs in its first `reset`."""
        ...

    def close(self) -> None:
        """Release what the hosts shared, once they are closed. `make` may be called again later."""


class LocalHost:
    """Holds an environment in this process."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.job: Job | None = None
        """The async call in progress, which `abort` cancels."""
        self.is_async = False
        self._env: Any = source.make() if source.borrowed else None
        self._check = Checker(source.name)
        self._steps = 0

    def call(self, method: str, *arguments: Any) -> Step:
        return getattr(self, method)(*arguments)

    def pickled_call(self, method: str, *arguments: Any) -> bytes:
        """The result of a call from another process, or the exception to raise there."""
        try:
            step = self.call(method, *arguments)
        except (Exception, SystemExit) as error:
            return pickled(failure(self.source.name, method, error))
        try:
            return pickled(step)
        except Exception:
            step.info = _sendable(step.info)
            return pickled(step)

    def build(self) -> None:
        if self._env is None:
            self._env = self._call(self.source.make)
            check_methods(self._env, self.source.name)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        self.build()
        self._steps, self.is_async = 0, inspect.iscoroutinefunction(self._env.step)
        # Each instance gets its own copy of the task, which it is free to change.
        return self._check.reset(self._call(self._env.reset, seed=seed, options=snapshot(options)))

    def step(self, action: str) -> Step:
        result = self._env.step(action)
        return self._counted(result if type(result) is tuple else settle(result, self._started))

    async def async_step(self, action: str) -> Step:
        return self._counted(await self._env.step(action))

    def _counted(self, result: Any) -> Step:
        step = self._check.step(result)
        self._steps += 1
        if self._steps == self.source.max_steps:
            step.truncated = True
        return step

    def finish(self, end: End) -> Step:
        env = self._env
        while not hasattr(env, "finish") and hasattr(env, "env"):  # gymnasium's wrappers do not pass it on.
            env = env.env
        return self._check.finish(self._call(env.finish, end)) if hasattr(env, "finish") else Step("", {})

    def close(self) -> None:
        env, self._env = self._env, None
        if not self.source.borrowed and hasattr(env, "close"):
            self._call(env.close)

    def abort(self) -> None:
        if self.job and not self.job.cancel(2):
            raise UsageError(
                f"{self.source.name} blocks inside an async method, which holds up every other episode. Await what "
                "is slow, make the method a plain def, or set env_isolation = 'process'"
            )

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.job = None
        return settle(method(*args, **kwargs), self._started)

    def _started(self, job: Job) -> None:
        self.job = job


class SeededHost(LocalHost):
    """Holds an environment that has the global generators to itself, so each episode's seed can start them."""

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Step:
        self.build()
        if seed is not None:
            seed_all(seed)
        return super().reset(seed, options)


def _sendable(value: Any) -> Any:
    """`value`, with whatever cannot leave this process, such as an open file, replaced by its `repr`."""
    if isinstance(value, dict):
        return {key: _sendable(item) for key, item in value.items()}
    try:
        pickled(value)
    except Exception:
        return repr(value)
    return value


def failure(name: str, method: str, error: BaseException) -> Exception:
    """What an exception in an environment means to its player."""
    if isinstance(error, EnvError | UsageError):
        return error
    return CrashError(f"{name}: {method} failed\n{format_error(error)}")


def check_methods(env: Any, name: str) -> None:
    """Refuse an instance that has no `reset` and `step` with gymnasium's signatures."""
    calls = {"reset": ((), {"seed": 0, "options": None}, "*, seed=None, options=None"), "step": (("",), {}, "action")}
    for method, (args, kwargs, wanted) in calls.items():
        if not callable(getattr(env, method, None)):
            raise UsageError(f"{name} is not an environment: {type(env).__name__} has no {method} method")
        try:
            signature_of(getattr(env, method)).bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"{name}: {method} must be defined as {method}(self, {wanted}): {error}") from None
