"""The fast path on NVIDIA GPUs: Triton kernels, CUDA graphs and compiled layers, under the one scheduler."""

import os
from typing import TYPE_CHECKING

from ..cpu import warn_portable
from ..network import Network

if TYPE_CHECKING:
    from .path import Kernels


def kernels_for(network: Network) -> Kernels | None:
    """The kernels, if they run here and pass their check. `TURNGYM_KERNELS=0` keeps to the portable code."""
    if network.device.type != "cuda" or os.environ.get("TURNGYM_KERNELS") == "0":
        return None
    try:
        from .path import Kernels

        return Kernels(network)
    except Exception as error:  # no Triton, as on Windows; no C compiler for its launchers; a GPU that is too old
        warn_portable("GPU", error)
        return None
