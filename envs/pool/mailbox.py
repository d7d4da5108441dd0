"""Carries calls from an event loop to the threads of its environments, and their results back.

Waking a thread costs more than a quick step does, and hundreds that are woken at once spend their time asking for the
interpreter. So only a few are waking at any moment, and each wakes the next *before* it makes its call, which may then
block as long as it likes. The loop is woken once they have all begun, for every result so far.
"""

import asyncio
import contextlib
import math
import queue
from collections import deque
from typing import Any

_MOST_WAKING = 16
"""More than one, as a thread that computes lets others have the interpreter only every few milliseconds."""


class Inbox(queue.SimpleQueue[Any]):
    """The calls for one thread."""

    deserted = False


class Mailbox:
    """Serves one event loop, with one timer for all deadlines.

    It has no lock. Each thread makes its own change first, and then looks for what the others have left to do.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._unsent: deque[tuple[Inbox, Any]] = deque()
        self._waking: set[Inbox] = set()
        self._results: deque[tuple[asyncio.Future[Any], Any]] = deque()
        self._loop_woken = False
        self._deadlines: dict[asyncio.Future[Any], float] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    def expect(self, timeout: float | None) -> asyncio.Future[Any]:
        """A future for one result, which is a `TimeoutError` instance if none is posted in time."""
        future = self.loop.create_future()
        if timeout is not None:
            deadline = self._deadlines[future] = self.loop.time() + timeout
            if deadline < self._alarm_at:
                self._set_alarm(deadline)
        return future

    def send(self, inbox: Inbox, call: Any) -> None:
        """Hand a call to a thread that is idle, and that will say when it has `woken`."""
        self._unsent.append((inbox, call))
        self._advance()

    def woken(self, inbox: Inbox) -> None:
        self._waking.discard(inbox)
        self._advance()

    def post(self, future: asyncio.Future[Any], result: Any) -> None:
        """Deliver a result, from any thread."""
        self._results.append((future, result))
        self._advance()

    def _advance(self) -> None:
        while self._unsent and len(self._waking) < _MOST_WAKING:
            try:
                inbox, call = self._unsent.popleft()
            except IndexError:  # Another thread took it.
                break
            self._waking.add(inbox)
            inbox.put(call)
            if inbox.deserted:
                self._waking.discard(inbox)
        if self._results and not self._waking and not self._loop_woken:
            self._loop_woken = True
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._loop_woken = False
        while self._results:
            future, result = self._results.popleft()
            self._deadlines.pop(future, None)
            if not future.done():
                future.set_result(result)

    def _set_alarm(self, when: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at, self._alarm = when, self.loop.call_at(when, self._expire) if when < math.inf else None

    def _expire(self) -> None:
        now = self.loop.time()
        # Behind the results that came in time while the loop was busy, which therefore still count.
        self._results += [(future, TimeoutError()) for future, deadline in self._deadlines.items() if deadline <= now]
        self._deliver()
        self._set_alarm(min(self._deadlines.values(), default=math.inf))
