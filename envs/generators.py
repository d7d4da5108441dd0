"""Gives each episode its own `random` and `numpy.random` state, in environments that seed those global generators.

Threads share the generators, so such an environment's calls take turns, and its state is swapped in for each. Other
environments never wait here: a reset runs freely, and is played again in a turn only if a generator was seeded
meanwhile. A turn that lasts too long is taken away, so a call that hangs holds nobody up for long.
"""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

State = tuple[Any, Any]

_QUICK_STEP = 0.005
"""Seconds. After a few longer ones, steps do not take turns, as that would run the episodes one after another."""
_SLOW_STEPS = 3
_STEP_PATIENCE = 0.1
_MOST_REPLAYS = 4
_MOST_REFILLS = 256
"""A Mersenne Twister refills its 624 words as it is drawn from. A state further away than this was seeded."""


@dataclass
class _Turn:
    """Who has the generators. There is one, as they belong to the process."""

    owner: object = None
    until: float = 0.0
    outer: State = (None, None)
    """The caller's own state, to put back after a turn, or after resets that seeded without one."""
    taken: int = 0
    running: set[object] = field(default_factory=set)
    """Whoever is in a turn, in one that was taken away, or in a free reset."""
    shared: bool = False
    """Whether another of them ran during this turn."""
    free_resets: int = 0
    """How many are running without a turn. Turns wait for them, but only until `free_until`."""
    free_until: float = 0.0


_turn = _Turn()
_changed = threading.Condition()


class Habits:
    """What is known about how the instances of one environment use the global generators."""

    def __init__(self, seeds: bool | None = None) -> None:
        self.seeds = seeds
        """None until a seeding is noticed. That may be another's, until `confirmed` by a reset in a turn."""
        self.confirmed = False
        self.slow_steps = 0
        """How many in a row have waited. A single one may only have lost its core."""
        self.patience = 0.25


class PrivateGenerators:
    """Runs the calls of one instance."""

    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self._state: State | None = None

    @property
    def in_use(self) -> bool:
        return self._state is not None

    def reset[T](self, call: Callable[[], T], seed: int | None, constructs: bool) -> T:
        """Run a reset, perhaps more than once. One that `constructs` proves nothing: the constructor may seed."""
        habits, self._state = self._habits, None
        if seed is None:
            return call()
        if habits.seeds is None:
            result, constructs = self._watched(call), False
            if not habits.seeds:
                return result
        # Not the seed itself, or an environment that seeds with it would seem to have done nothing.
        python = random.Random(f"turngym {seed}").getstate()
        start = python, ("MT19937", np.array(python[1][:624], np.uint32)[::-1], 624)
        ends: list[Any] = []
        while self._take_turn(start, lambda: bool(habits.seeds), patience := habits.patience):
            try:
                result = call()
                shared = _turn.shared
            finally:
                state = self._give_back()
            if state is None:
                habits.patience = max(habits.patience, 2 * patience)
            # The other call may be hung, or may have drawn just now. It would hardly disturb two runs alike.
            elif shared and _mark(state) not in ends and len(ends) < _MOST_REPLAYS:
                ends.append(_mark(state))
            else:
                if not habits.confirmed and not constructs:
                    habits.seeds, habits.confirmed = _was_seeded(start, state), True
                self._state = state
                return result
        return call()

    def step[T](self, call: Callable[[Any], T], argument: Any) -> T:
        if self._state is None:
            return call(argument)
        habits = self._habits
        self._take_turn(self._state, lambda: habits.slow_steps < _SLOW_STEPS, _STEP_PATIENCE)
        started, computed = time.monotonic(), time.thread_time()
        try:
            return call(argument)
        finally:
            # Computing holds up the other threads in any case; only waiting counts.
            waited = time.monotonic() - started - (time.thread_time() - computed)
            habits.slow_steps = habits.slow_steps + 1 if waited > _QUICK_STEP else 0
            self._state = self._give_back() or self._state

    def _watched[T](self, call: Callable[[], T]) -> T:
        """Run a reset without a turn, and notice whether anyone seeds a generator meanwhile."""
        habits, started = self._habits, time.monotonic()
        with _changed:
            in_a_turn, taken = _turn.owner is not None, _turn.taken
            if not _turn.free_resets:
                _turn.outer = _turn.outer if in_a_turn else _get_state()
                _turn.free_until = started + habits.patience
            _turn.free_resets += 1
            _turn.running.add(self)
            _turn.shared = True
        try:
            return call()
        finally:
            with _changed:
                _turn.running.discard(self)
                _turn.free_resets -= 1
                if habits.seeds is None:
                    state = _get_state()
                    # The end of a turn wipes out the traces of a seeding.
                    if in_a_turn or taken != _turn.taken or _was_seeded(_turn.outer, state):
                        habits.seeds = True
                        habits.patience += 2 * (time.monotonic() - started)
                        _turn.free_until = time.monotonic() + habits.patience
                    else:
                        _turn.outer = state
                if not _turn.free_resets and _turn.owner is None:
                    _changed.notify()
                    if habits.seeds is not None:
                        _set_state(_turn.outer)

    def _take_turn(self, state: State, wanted: Callable[[], bool], patience: float) -> bool:
        habits = self._habits
        with _changed:
            while wanted():
                busy_until = max(_turn.until, _turn.free_until if _turn.free_resets else 0.0)
                if (left := busy_until - time.monotonic()) <= 0:
                    if _turn.owner is None and not _turn.free_resets:
                        _turn.outer = _get_state()
                    elif _turn.owner is not None and patience == _STEP_PATIENCE:
                        habits.slow_steps += 1
                    _turn.owner, _turn.until = self, time.monotonic() + patience
                    _turn.taken, _turn.shared = _turn.taken + 1, bool(_turn.running)
                    _turn.running.add(self)
                    _set_state(state)
                    return True
                _changed.wait(left)
            _changed.notify()
            return False

    def _give_back(self) -> State | None:
        """End the turn. Returns the state that it leaves, or None if it had none, or no longer has."""
        with _changed:
            _turn.running.discard(self)
            if _turn.owner is not self:
                return None
            state = _get_state()
            _set_state(_turn.outer)
            _turn.owner, _turn.until = None, 0.0
            _changed.notify()
            return state


def _get_state() -> State:
    return random.getstate(), np.random.get_state()


def _set_state(state: State) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


def _mark(state: State) -> Any:
    """Equal for equal states."""
    return state[0], state[1][1].tobytes(), state[1][2]


def _was_seeded(before: State, after: State) -> bool:
    """Whether drawing numbers cannot have led from one state to the other."""
    return not (_leads_to(before[0][1], after[0][1]) and _leads_to(before[1][1], after[1][1]))


def _leads_to(before: Any, after: Any) -> bool:
    if before[1] == after[1]:
        return True
    twister = random.Random(0)
    twister.setstate((3, (*map(int, before[:624]), 624), None))
    for _ in range(_MOST_REFILLS):
        twister.getrandbits(32 * 624)
        if twister.getstate()[1][1] == after[1]:
            return True
    return False
