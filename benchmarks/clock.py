"""Time as the device sees it."""

import time
from collections.abc import Callable

import torch

from .workloads import Script

Steps = list[list[Script]]
"""What a system is asked to play: a warm-up step or two, then the timed ones."""
Seconds = dict[str, list[float]]
"""What it answers: for `rollout` or `update` or both, the seconds of each step."""


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_each(play: Callable[[list[Script]], None], steps: Steps) -> list[float]:
    seconds = []
    for batch in steps:
        start = now()
        play(batch)
        seconds.append(now() - start)
    return seconds
