"""The one place where a model's kernels are chosen. `TURNGYM_KERNELS=0` keeps to the portable ones."""

import os
import warnings
from typing import Any

import torch

from ..model.network import Kernels, Network, Traits
from ..model.probe import Probe
from .portable import PortableKernels


def choose_kernels(model: Any, dtype: torch.dtype, plain: bool = False) -> tuple[Traits, Kernels]:
    """What the model needs, and the fastest kernels that give its stock results on this device."""
    device = model.device
    kernels = PortableKernels(device)
    probe = Probe(model, kernels)
    traits = probe.traits(plain)
    if os.environ.get("TURNGYM_KERNELS") == "0":
        return traits, kernels
    try:
        if device.type == "cpu":
            from .cpu.kernels import CpuKernels

            faster = CpuKernels()
            kernels.products = faster.products
            if traits.fast and faster.serve(traits):
                probe.run_tree(traits, faster)
                return traits, faster
        elif device.type == "cuda" and traits.fast:
            from .cuda.kernels import CudaKernels

            return traits, CudaKernels(Network(model, dtype, traits, kernels))
    except Exception as error:  # Windows has neither GNU OpenMP nor Triton; a GPU may be too old; a check may fail.
        where = "CPU" if device.type == "cpu" else "GPU"
        warnings.warn(f"the {where} runs the slower, portable code: {type(error).__name__}: {error}", stacklevel=1)
    return traits, kernels
