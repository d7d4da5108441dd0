"""Measure one system on one workload, alone in this process, and print the result as the last line.

python -m benchmarks.measure SYSTEM WORKLOAD DTYPE REPEATS ['{"setting": value}']
"""

import importlib
import json
import resource
import sys
import time
from statistics import mean
from typing import Any

from .workloads import WORKLOADS, scripts

SYSTEMS = {
    "turngym": "ours.grpo",
    "turngym-sft": "ours.sft",
    "turngym-dpo": "ours.dpo",
    "lockstep": "samplers.lockstep",
    "batching": "samplers.batching",
    "vllm": "samplers.vllm",
    "trl": "trainers.grpo",
    "trl-sft": "trainers.sft",
    "trl-dpo": "trainers.dpo",
}


def measure(system: str, name: str, dtype: str, repeats: int, settings: dict) -> dict:
    """Mean seconds of the timed steps for each half; `startup` is all else: imports, loading, compiling, warming up."""
    start, workload = time.perf_counter(), WORKLOADS[name]
    module, function = SYSTEMS[system].split(".")
    run = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    gpu = sys.modules["torch"].cuda  # torch is the system's to import, after it has set up OpenMP
    warm_ups = [0, 1000] if gpu.is_available() else [0]  # on a GPU, turngym compiles in its second step
    halves = run(workload, [scripts(workload, seed) for seed in (*warm_ups, *range(1, repeats + 1))], dtype, **settings)
    result = {half: mean(seconds[-repeats:]) for half, seconds in halves.items()}
    startup = time.perf_counter() - start - repeats * sum(result.values())
    return result | {"startup": startup, "peak_gib": _peak_bytes(gpu) / 2**30, "steps": halves, "settings": settings}


def _peak_bytes(gpu: Any) -> int:
    if gpu.is_available():
        return gpu.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    system, name, dtype, repeats, *settings = sys.argv[1:]
    print("\n" + json.dumps(measure(system, name, dtype, int(repeats), json.loads(*settings or ["{}"]))))
