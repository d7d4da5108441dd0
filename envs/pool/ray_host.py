"""`env_isolation = "ray"`: each live environment in a Ray actor, on any machine of a cluster."""

import contextlib
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import cloudpickle

from ..contract import Step
from ..sources import Source
from ..support.errors import EnvError, UsageError
from ..support.loading import format_error, own_modules, require
from ..support.signatures import recipe_of
from .host import CLOSE_TIMEOUT, Hosts, SeededHost

_starting = threading.Lock()


def connected_ray() -> Any:
    """Ray, on the cluster that RAY_ADDRESS names. Without one, a private Ray starts, and ends with the process."""
    with _starting:
        if not os.environ.get("RAY_ADDRESS"):
            # Ray would otherwise report to its makers, and take work from any machine that can reach this one.
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        ray = require("ray", "ray")
        if not ray.is_initialized():
            local = {} if os.environ.get("RAY_ADDRESS") else {"address": "local", "include_dashboard": False}
            _on_lasting_thread(lambda: ray.init(logging_level="error", **local))
    return ray


def _on_lasting_thread(start: Callable[[], Any]) -> None:
    """On Linux, Ray's processes are killed when the thread that started them ends, as a rollout's does."""
    if threading.current_thread() is threading.main_thread():
        return start()
    started: Future[None] = Future()

    def keep() -> None:
        try:
            started.set_result(start())
        except BaseException as error:
            return started.set_exception(error)
        threading.Event().wait()

    threading.Thread(target=keep, name="turngym-ray", daemon=True).start()
    started.result()


class RayHosts(Hosts):
    """Makes the hosts of one source. Actors reserve no CPU, or a cluster could hold fewer than a step needs."""

    def __init__(self, source: Source) -> None:
        self._recipe = _with_own_code(source)
        self._name, self._ray = source.name, connected_ray()
        self._kind = self._ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_Actor)

    def make(self) -> RayHost:
        return RayHost(self._ray, self._name, lambda: self._kind.remote(self._name, self._recipe))


class RayHost:
    """Passes each call to a `SeededHost` in an actor."""

    def __init__(self, ray: Any, name: str, start: Any) -> None:
        self._ray, self._name, self._start = ray, name, start
        self._actor: Any = None

    def close(self) -> None:
        if self._actor is not None and self._ray.is_initialized():  # At exit it is gone, and a call would start it.
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.get(self._actor.call.remote("close"), timeout=CLOSE_TIMEOUT - 1)
            self.abort()

    def abort(self) -> None:
        if self._actor is not None and self._ray.is_initialized():
            self._ray.kill(self._actor)

    def call(self, method: str, *arguments: Any) -> Step:
        if self._actor is None:
            self._actor = self._start()
        try:
            answer = pickle.loads(self._ray.get(self._actor.call.remote(method, *arguments)))
        except self._ray.exceptions.RayError as error:
            raise EnvError(f"{self._name}: its Ray actor died: {error}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer


class _Actor:
    def __init__(self, name: str, recipe: bytes) -> None:
        self._name, self._recipe = name, recipe
        self._host: SeededHost | None = None

    def call(self, method: str, *arguments: Any) -> bytes:
        try:
            self._host = self._host or SeededHost(pickle.loads(self._recipe))
        except Exception as error:
            return pickle.dumps(UsageError(f"{self._name} cannot be loaded on a Ray worker:\n{format_error(error)}"))
        return self._host.pickled_call(method, *arguments)


def _with_own_code(source: Source) -> bytes:
    """`source` pickled with the code of the user's own modules. Other machines have only what is installed."""
    already = cloudpickle.list_registry_pickle_by_value()
    own = [module for module in own_modules().values() if module.__name__.partition(".")[0] not in already]
    with contextlib.ExitStack() as stack:
        for module in own:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return recipe_of(source.name, source)
