"""What the machine offers: a device, a precision that is fast on it, and memory."""

import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from ...envs import UsageError


def pick_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise UsageError(f"device {str(name)!r} is not available: {str(error).splitlines()[0]}") from error


def pick_dtype(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    """The precision to compute in. `auto` is bfloat16 where the hardware has instructions for it."""
    if name == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
        return torch.bfloat16 if native else torch.float32
    dtype = {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise UsageError(f"dtype must be auto, float32 or bfloat16, not {name!r}")
    return dtype


def free_memory(device: torch.device) -> int:
    """Bytes that this process could still take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


class CoreShare:
    """Called before a pass, keeps torch to the cores that other processes have lately left free.

    Every operator waits for its slowest thread, so a thread that queues for a core costs far more than it adds.
    """

    def __init__(self) -> None:
        self._threads = self._lately = self._most = torch.get_num_threads()
        self._sample = self._read()

    def _read(self) -> tuple[float, float]:
        """The time, and the core-seconds that this process has used or that nobody has."""
        cores = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
        kinds = "idle", "iowait", "steal"  # a hypervisor takes its share however few threads there are
        idle = sum(getattr(core, kind, 0) for index, core in enumerate(cores) if index in allowed for kind in kinds)
        return time.monotonic(), time.process_time() + idle

    def __call__(self) -> None:
        if time.monotonic() - self._sample[0] > 0.5:
            before, self._sample = self._sample, self._read()
            free = (self._sample[1] - before[1]) / (self._sample[0] - before[0])
            now = max(1, min(self._most, int(free + 0.35)))
            self._threads, self._lately = max(now, self._lately), now  # one busy moment is no reason to give way
        if self._threads != torch.get_num_threads():  # each thread has a setting of its own
            torch.set_num_threads(self._threads)


@cache
def core_share() -> CoreShare:
    """The process's one. It never exceeds the number of threads that torch had when the first model was loaded."""
    return CoreShare()
