"""The least time that a step could take on this machine.

An update costs 6 x (body weights x distinct tokens + head weights x sampled tokens) operations. A rollout costs a
third of that, or one read of the weights for each sampled token of the longest episode, whichever takes longer.
"""

import json
import sys
from collections.abc import Callable
from functools import cache

from .workloads import MODELS, Work


def operations(model: str, work: Work) -> tuple[float, float]:
    """Of an update: in the weights' matrix products, and in attention."""
    shape = MODELS[model]
    body, head = _weights(model)
    attention = 12 * shape["num_hidden_layers"] * shape["hidden_size"] * work.attended
    return 6 * (body * work.distinct + head * work.sampled), attention


@cache
def _weights(model: str) -> tuple[int, int]:
    """Those in the matrices that one token is multiplied by: of the body, and of the output layer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = MODELS[model]
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape)).get_decoder().layers
    body = sum(layer.weight.numel() for layer in layers.modules() if isinstance(layer, torch.nn.Linear))
    experts = [weight for name, weight in layers.named_parameters() if "experts" in name and weight.dim() == 3]
    body += sum(weight[0].numel() * shape["num_experts_per_tok"] for weight in experts)
    return body, shape["vocab_size"] * shape["hidden_size"]


def least_seconds(model: str, work: Work, machine: dict) -> dict[str, float]:
    update = operations(model, work)[0] / machine["flops"]
    reading = work.longest * sum(_weights(model)) * machine["itemsize"] / machine["bandwidth"]
    return {"rollout": max(update / 3, reading), "update": update}


def _measure(precision: str) -> dict:
    """The best rates seen for a large matrix product and for a read of a gibibyte, in turngym's precision."""
    import torch

    from turngym.agents.model.hardware import pick_device, pick_dtype

    from .clock import now

    def best(run: Callable[[], object]) -> float:
        seconds = []
        for _ in range(10):
            start = now()
            run()
            seconds.append(now() - start)
        return min(seconds)

    device = pick_device("auto")
    dtype, size = pick_dtype(precision, device), 8192 if device.type == "cuda" else 2048
    matrix, memory = torch.randn(size, size, dtype=dtype, device=device), torch.ones(1 << 28, device=device)
    on_gpu = device.type == "cuda"
    processor = torch.cuda.get_device_name() if on_gpu else torch.cpu.get_capabilities().get("cpu_name", "CPU")
    return {
        "processor": processor if on_gpu else f"{processor}, {torch.get_num_threads()} threads",
        "device": device.type,
        "threads": torch.get_num_threads(),
        "dtype": str(dtype).removeprefix("torch."),
        "itemsize": dtype.itemsize,
        "flops": 2 * size**3 / best(lambda: matrix @ matrix.T),
        "bandwidth": memory.nbytes / best(memory.sum),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(_measure(sys.argv[1])))
