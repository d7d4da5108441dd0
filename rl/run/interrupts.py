"""Ctrl-C and SIGTERM, which never land in the middle of a change to the weights."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """Within it, either signal raises `KeyboardInterrupt`: at once, or after `hold` on `release`.

    A second signal is never held back.
    """

    def __init__(self) -> None:
        self.held = False
        """Whether the state may be half changed."""
        self._pending = False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self.held = self._pending = False
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *error: object) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def hold(self) -> None:
        self.held = True

    def release(self) -> None:
        self.held = False
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._pending or not self.held:
            raise KeyboardInterrupt
        self._pending = True
