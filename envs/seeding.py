"""The global generators of `random`, numpy and torch: noticing who seeds one, and giving an episode its own draws.

A seeding is noticed before it takes effect in a thread or task that asked for that, and afterwards in any thread that
such a one may have started. Drawing costs nothing.
"""

import contextlib
import functools
import importlib.machinery
import inspect
import itertools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType
from typing import Any, ClassVar

import numpy as np

_IMPORT = importlib.machinery.SourceFileLoader.exec_module.__code__
_RANDOM = random.Random.seed.__code__, random.Random.setstate.__code__
_TORCH = "manual_seed", "manual_seed_all", "seed", "set_rng_state"

_installing = threading.Lock()
_strays: dict[int, tuple[int, str]] = {}
"""For each thread that has seeded while nobody watched it: the number of its last seeding, and the library."""
_numbers = itertools.count()
_last_noticed: dict[str, int] = {}


def _note_stray(library: str) -> None:
    if not threading.current_thread().name.startswith(("MainThread", "turngym")):
        _strays[threading.get_ident()] = next(_numbers), library


_watcher: ContextVar[Callable[[str], None] | None] = ContextVar("watcher", default=_note_stray)


def watch(noticed: Callable[[str], None] | None) -> None:
    """From now on, call `noticed(library)` when this thread, or a task that it starts, is about to seed."""
    with _installing:
        _install()
    _watcher.set(noticed)


def look_out() -> Callable[[], str | None]:
    """Gives a function that names a library which was seeded since, in a way that `watch` could not notice.

    What the calling thread seeds is its program's business.
    """
    caller, start, before = threading.get_ident(), next(_numbers), _torch_seed()

    def seeded() -> str | None:
        nonlocal before
        for thread, (number, library) in _strays.copy().items():
            if number > start and thread != caller:
                return library
        before = _torch_seed() if before is None else before  # torch may have been imported since.
        return "torch" if _torch_seed() not in (before, _last_noticed.get("torch")) else None

    return seeded


def seed_all(seed: int) -> None:
    """Start every global generator from an episode's seed, also those that its environment only draws from."""
    random.seed(f"turngym {seed}")
    derived = random.Random(f"others {seed}").getrandbits(32)
    np.random.seed(derived)
    if torch := _torch_generator():
        torch.manual_seed(derived)


class PrivateGenerators:
    """One user's state of the global generators, for code that cannot have a process. Users take turns."""

    _changed = threading.Condition()
    _holder: ClassVar[object] = None

    def __init__(self) -> None:
        self._state: tuple[Any, Any, Any] | None = None
        self._outer: tuple[Any, Any, Any]

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Go on from where the last turn ended, and leave the generators as they were found."""
        watching = _watcher.set(None)
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._holder is None)
                self._outer, PrivateGenerators._holder = _get_state(), self
                _set_state(self._state or self._outer)
            yield
        finally:
            self.end_turn()
            _watcher.reset(watching)

    def end_turn(self) -> bool:
        """Let the others go on, from any thread. False if it was not this one's turn."""
        with self._changed:
            if had_it := self._holder is self:
                self._state, PrivateGenerators._holder = _get_state(), None
                _set_state(self._outer)
            self._changed.notify()
        return had_it


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _torch_seed() -> Any:
    """It changes when the generator's own `manual_seed` is called, which is compiled and so cannot be monitored."""
    return (generator := _torch_generator()) and generator.initial_seed()


def _get_state() -> tuple[Any, Any, Any]:
    torch = _torch_generator()
    return random.getstate(), np.random.get_state(legacy=False), torch and torch.get_state()


def _set_state(state: tuple[Any, Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    if state[2] is not None:
        _torch_generator().set_state(state[2])


def _notice(library: str) -> None:
    if (noticed := _watcher.get()) is None:
        return
    frame = sys._getframe()
    while frame := frame.f_back:
        # Importing a module may seed, and compiling a model restores the state, but neither decides an episode.
        # Dynamo's `_fn` compiles nothing: it is a wrapper around `torch.manual_seed` itself.
        compiles = frame.f_globals.get("__package__") == "torch._dynamo" and frame.f_code.co_name != "_fn"
        if frame.f_code is _IMPORT or compiles:
            return
    noticed(library)


class MT19937(np.random.MT19937):
    """numpy's generator, whose seeding is compiled and so cannot be monitored. Saved states hold this class's name."""

    def _legacy_seeding(self, seed: Any) -> None:
        self._about_to_seed()
        super()._legacy_seeding(seed)  # pyright: ignore[reportAttributeAccessIssue]

    def __setattr__(self, name: str, value: Any) -> None:
        self._about_to_seed()  # `set_state` assigns `state`.
        super().__setattr__(name, value)

    def __reduce__(self) -> Any:
        return np.random.MT19937, (), self.state

    def _about_to_seed(self) -> None:
        if self is np.random.get_bit_generator():
            _notice("numpy")


@functools.cache
def _install() -> None:
    monitoring, events = sys.monitoring, sys.monitoring.events
    tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if monitoring.get_tool(tool) is None)

    def started(code: CodeType, offset: int) -> None:
        if code not in _RANDOM:
            _notice("torch")
        elif _watcher.get() and sys._getframe(1).f_locals["self"] is random.seed.__self__:  # pyright: ignore
            _notice("random")

    def returned(code: CodeType, *_: Any) -> None:
        """From seeding torch, or from an import: an environment may be the first to import torch."""
        if code is not _IMPORT:
            _last_noticed["torch"] = _torch_seed()
            return
        for module, name in itertools.product(("torch.random", "torch.cuda.random"), _TORCH):
            function = inspect.unwrap(getattr(sys.modules.get(module), name, id))
            if inspect.isfunction(function):
                monitoring.set_local_events(tool, function.__code__, events.PY_START | events.PY_RETURN)

    monitoring.use_tool_id(tool, "turngym")
    monitoring.register_callback(tool, events.PY_START, started)
    monitoring.register_callback(tool, events.PY_RETURN, returned)
    for code in _RANDOM:
        monitoring.set_local_events(tool, code, events.PY_START)
    monitoring.set_local_events(tool, _IMPORT, events.PY_RETURN)
    returned(_IMPORT)
    if type(np.random.get_bit_generator()) is np.random.MT19937:
        state = np.random.get_state()
        np.random.set_bit_generator(MT19937())
        np.random.set_state(state)
