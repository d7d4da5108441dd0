"""Has glibc keep freed tensors for reuse, within a bound. By default it unmaps them, and new ones fault in anew."""

import ctypes
import platform
import time
from functools import cache

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_SLACK = 2**30
"""For what a backward pass holds beyond the forward pass."""


class _Usage(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("size", *"abcdef", "in_use", *"gh"))


class Heap:
    def __init__(self) -> None:
        libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._libc, self._limit = libc if hasattr(libc, "mallinfo2") else None, 0.0
        self._due = 0.0
        if self._libc:
            self._libc.mallinfo2.restype = _Usage
            self._libc.mallopt(_MMAP_MAX, 0)
            self._libc.mallopt(_TRIM_THRESHOLD, -1)
            self._libc.mallopt(_ARENA_MAX, 1)  # so that the trainer's thread can take what the sampler's has freed

    def bound(self, training: bool) -> None:
        """Give back the heap's holes once the process holds much more than was ever in use at one time.

        An aligned block does not fit the hole that it left, so the heap would otherwise grow at every step. Call this
        after a forward pass, when the activations are alive.
        """
        if not training and time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.1
        if self._libc and (training or _resident() > self._limit):
            usage = self._libc.mallinfo2()
            outside = max(0, _resident() - usage.size)  # libraries, and weights mapped from their file
            self._limit = max(self._limit, outside + 1.15 * usage.in_use + _SLACK)
            if _resident() > self._limit:
                self._libc.malloc_trim(0)
                self._limit = max(self._limit, _resident() + _SLACK / 2)


def _resident() -> int:
    return psutil.Process().memory_info().rss


@cache
def heap() -> Heap:
    """The process's one."""
    return Heap()
