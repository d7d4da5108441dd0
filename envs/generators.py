"""Gives each episode its own `random` and `numpy.random` state, in environments that seed those global generators.

Threads share the generators, so such an environment's calls take turns, and its state is swapped in for each. Other
environments never wait here: a reset runs freely, and is played again in a turn only if a generator was seeded
meanwhile. A turn that lasts too long is taken away, so a call that hangs holds nobody up for long.
"""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
State = tuple[Any, Any]

_QUICK_STEP = 0.005
"""Seconds. Longer steps do not take turns, as that would run the episodes one after another."""
_STEP_PATIENCE = 0.1
_MOST_REFILLS = 256
"""A Mersenne Twister refills its 624 words as it is drawn from. A state further away than this was seeded."""


@dataclass
class _Turn:
    """Who has the generators. There is one, as they belong to the process."""

    owner: object = None
    until: float = 0.0
    outer: State = (None, None)
    """The state to put back."""
    intrusions: int = 0
    """Counts the resets that ended outside a turn of their own, and so may have drawn during another's."""


_turn = _Turn()
_changed = threading.Condition()


class Habits:
    """What is known about how the instances of one environment use the global generators."""

    def __init__(self, seeds: bool | None = None) -> None:
        self.seeds = seeds
        """None until a seeding is noticed. That may be another's, until `confirmed` by a reset in a turn."""
        self.confirmed = False
        self.quick_steps = True
        self.patience = 0.25
        self.free_resets = 0
        self.free_until = 0.0
        self.baseline: State = (None, None)


class PrivateGenerators:
    """Runs the calls of one instance."""

    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self._state: State | None = None

    @property
    def in_use(self) -> bool:
        return self._state is not None

    def reset(self, call: Callable[[], T], seed: int | None, constructs: bool) -> T:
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
        while self._take_turn(start, lambda: bool(habits.seeds), habits.patience):
            intrusions, patience = _turn.intrusions, habits.patience
            try:
                result = call()
            finally:
                self._state = self._give_back(intrudes=True)
            if self._state is None:
                habits.patience = max(habits.patience, 2 * patience)
            elif intrusions == _turn.intrusions:
                if not habits.confirmed and not constructs:
                    habits.seeds, habits.confirmed = _was_seeded(start, self._state), True
                return result
        return call()

    def step(self, call: Callable[[Any], T], argument: Any) -> T:
        if self._state is None:
            return call(argument)
        habits = self._habits
        has_turn = self._take_turn(self._state, lambda: habits.quick_steps, _STEP_PATIENCE)
        started, computed = time.monotonic(), time.thread_time()
        try:
            return call(argument)
        finally:
            # Computing holds up the other threads in any case; only waiting counts.
            habits.quick_steps = time.monotonic() - started - (time.thread_time() - computed) < _QUICK_STEP
            if has_turn:
                self._state = self._give_back(intrudes=False) or self._state

    def _watched(self, call: Callable[[], T]) -> T:
        """Run a reset without a turn, and notice whether anyone seeds a generator meanwhile."""
        habits, started = self._habits, time.monotonic()
        with _changed:
            if not habits.free_resets:
                habits.baseline = _get_state()
            habits.free_resets += 1
        try:
            return call()
        finally:
            with _changed:
                habits.free_resets -= 1
                if habits.seeds is None:
                    state = _get_state()
                    if _was_seeded(habits.baseline, state):
                        habits.seeds = True
                        habits.patience += 2 * (time.monotonic() - started)
                        habits.free_until = time.monotonic() + habits.patience
                    else:
                        habits.baseline = state
                if habits.seeds:
                    _turn.intrusions += 1
                    if not habits.free_resets and _turn.owner is None:
                        _set_state(habits.baseline)
                        _changed.notify()

    def _take_turn(self, state: State, wanted: Callable[[], bool], patience: float) -> bool:
        habits = self._habits
        with _changed:
            while wanted():
                busy_until = max(_turn.until, habits.free_until if habits.free_resets else 0.0)
                if (left := busy_until - time.monotonic()) <= 0:
                    if _turn.owner is None:
                        _turn.outer = _get_state()
                    elif patience == _STEP_PATIENCE:
                        habits.quick_steps = False
                    _turn.owner, _turn.until = self, time.monotonic() + patience
                    _set_state(state)
                    return True
                _changed.wait(left)
            _changed.notify()
            return False

    def _give_back(self, intrudes: bool) -> State | None:
        """End the turn. Returns the state that it leaves, or None if it was taken away."""
        with _changed:
            if _turn.owner is not self:
                _turn.intrusions += intrudes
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
