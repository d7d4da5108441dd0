"""The experts' Triton kernels: against their formula, in recorded and compiled passes, and compiled for a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from stock import assert_matches_stock, play
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.utils import counters

from turngym.agents.kernels.cuda import compiling, grouped
from turngym.agents.kernels.cuda.kernels import CudaKernels
from turngym.agents.model.adapters import with_lora
from turngym.agents.model.experts import Routing


def agent_with_kernels(family, device, **config):
    tokenizer = tiny.tokenizer(words="abcdefgh")
    agent = tiny.agent(family, tokenizer, config | {"initializer_range": 0.2}, device=device, pool_tokens=1000)
    agent.kernels = CudaKernels(agent.network())
    return agent


@pytest.mark.parametrize("tokens", [1, 23, 190])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows_each", [1, 2])
def test_grouped_products_match_each_experts_linear_layer(tokens, transposed, rows_each, device):
    torch.manual_seed(0)
    choices = (torch.rand(tokens, 3).topk(2).indices * 2).to(device)  # The odd experts get no rows.
    x, weights = torch.randn(tokens, rows_each, 40, device=device), torch.randn(6, 136, 40, device=device)
    inputs = x.requires_grad_(), (weights.mT.contiguous().mT if transposed else weights).requires_grad_()
    ours = grouped.product(inputs[1], x, Routing.of(choices, 6))
    formula = (inputs[1][choices] * x[:, :, None]).sum(3)
    got, expected = ((out, *torch.autograd.grad(out.sum(1).sin().sum(), inputs)) for out in (ours, formula))
    torch.testing.assert_close(got, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_mixture_never_reads_a_number_back(family, device, recordable_operators):
    assert torch.ops.turngym.grouped.default in recordable_operators(agent_with_kernels(family, device))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the stock model is run on the CPU")
@pytest.mark.filterwarnings("error:.*uncompiled")
@pytest.mark.parametrize(
    ("family", "backend", "lora"), [("gpt_oss", "inductor", False), ("mixtral", "aot_eager", True)]
)
def test_compiled_layers_hold_the_experts_and_share_their_graphs(family, backend, lora, device):
    torch.compiler.reset()
    counters.clear()
    layers = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}
    agent = agent_with_kernels(family, device, **layers)
    if lora:
        agent.model = with_lora(agent.model, 3, 6, ["experts"], "lora")
        for name, weight in agent.model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 0.05)
    agent.kernels.compiler, agent.version = compiling.LayerCompiler(backend), 1
    assert_matches_stock(agent, play(agent, groups=1, group_size=2, turns=1))
    assert not counters["graph_break"]
    assert len(_debug_get_cache_entry_list(compiling._forward)) <= 4


COMPILE = """
import sys
from compile_kernels import TYPES, shared_memory
from turngym.agents.kernels.cuda import grouped

TYPES["*i64"] += " order starts"
capability, dtype, rows = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
sizes = grouped.blocks(rows, 4 if dtype == "float32" else 2)
stack = {"E": 60, "N": 5760, "K": 2880, "SHARED": 4, "EXPERTS": 64}
jobs = [(grouped.multiply, stack | {"BY_ROWS": by_rows}) for by_rows in (True, False)]
jobs.append((grouped.sum_outer, {"M": 2880, "N": 768, "LEFT_SHARED": 4, "RIGHT_SHARED": 1}))
print(max(shared_memory(kernel, constants | sizes, capability, dtype) for kernel, constants in jobs))
"""


@pytest.mark.slow
@pytest.mark.parametrize("case", ["90 bfloat16 4", "90 bfloat16 1000", "90 float32 1000", "86 bfloat16 100"])
def test_they_compile_for_a_gpu_and_fit_its_shared_memory(case):
    command, compiled = [sys.executable, "-c", COMPILE, *case.split()], os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parent, env=compiled, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) <= 99 * 1024
