"""What the machine offers: a device, a precision that is fast on it, and memory."""

import ctypes
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from ..envs import UsageError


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


@cache
def reuse_freed_memory() -> None:
    """Have glibc keep freed tensors for reuse. By default it unmaps them, and each new one faults page by page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)
