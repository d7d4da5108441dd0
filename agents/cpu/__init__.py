"""The fast path's kernels for a CPU, which Numba compiles on first use."""

import os
import warnings
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch


def cpu_kernels() -> Any:
    """This package's modules, if they run here. `TURNGYM_KERNELS=0` keeps to portable code."""
    return None if os.environ.get("TURNGYM_KERNELS") == "0" else _imported()


@cache
def _imported() -> Any:
    try:
        from . import attention, head, products, rows, stack
    except Exception as error:  # a torch without GNU OpenMP's interface, as on Windows; no folder for Numba's cache
        warn_portable("CPU", error)
        return None
    return SimpleNamespace(attention=attention, head=head, products=products, rows=rows, stack=stack)


def warn_portable(device: str, error: Exception) -> None:
    warnings.warn(f"the {device} runs the slower, portable code: {type(error).__name__}: {error}", stacklevel=1)


def require_first_order() -> None:
    """For a backward pass that records no graph, where a second derivative would silently come out wrong."""
    if torch.is_grad_enabled():
        raise RuntimeError("the fast path has no second derivatives: load the agent with plain=True")
