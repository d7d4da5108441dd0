"""Settings for OpenMP and oneDNN, which torch computes with on a CPU. Nothing here imports torch."""

import ctypes
import os
import sys
from contextlib import suppress

# OpenMP reads this as torch loads. Its threads otherwise spin for so long that a second process slows both tenfold.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
# oneDNN and torch each keep the code made for 1,024 shapes of product, at about a megabyte for each.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
os.environ.setdefault("LRU_CACHE_CAPACITY", "192")


def release_threads() -> None:
    """End this thread's OpenMP workers until it needs them again, because another thread is about to compute.

    With more workers than cores, even idle ones, OpenMP has them sleep after every operator, which halves the speed.
    """
    if torch := sys.modules.get("torch._C"):
        with suppress(AttributeError, OSError):
            ctypes.CDLL(torch.__file__).omp_pause_resource_all(1)
