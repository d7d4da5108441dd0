"""Has glibc keep freed tensors for reuse, within a bound. By default it unmaps them, and new ones fault in anew."""

import ctypes
import platform
from functools import cache

import psutil

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


class Heap:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._limit = 0.0
        if self._libc:
            # Larger blocks stay out of the heap: an aligned one does not fit the hole that it left.
            self._libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
            self._libc.mallopt(_TRIM_THRESHOLD, -1)
            self._libc.mallopt(_ARENA_MAX, 1)  # so that the trainer's thread can take what the sampler's has freed

    def bound(self) -> None:
        """Give back the holes that tensors of ever new sizes leave, once they are a seventh of the most ever in use.

        Call it after a forward pass. The activations are alive then, so what is free is waste.
        """
        if self._libc and psutil.Process().memory_info().rss > self._limit:
            self._libc.malloc_trim(0)
            self._limit = max(self._limit, psutil.Process().memory_info().rss * 8 / 7)


@cache
def heap() -> Heap:
    """The process's one."""
    return Heap()
