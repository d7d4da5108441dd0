"""Norms, gates and rotations run as kernels in any family that has them, and only where they match the stock code."""

import gc
import weakref

import families
import numpy as np
import pytest
import tiny
import torch
from stock import assert_matches_stock, play
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_5 import modeling_qwen3_5

from turngym.agents import load_agent
from turngym.agents.kernels.cpu import parts
from turngym.agents.model.experts import experts_of
from turngym.agents.model.tree import Tree

WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 128, "initializer_range": 0.07}
WIDE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 32}
WIDE |= {"linear_value_head_dim": 32, "mamba_d_head": 64}
NAMES = ["Qwen3.5", "Nemotron-H", "Qwen3 MoE", "Qwen3.5 MoE", "Qwen3-Next", "gpt-oss", "Gemma 3", "LFM2", "Granite 4"]


def wide_agent(name, monkeypatch, dtype="float32"):
    kind, text, vision = families.FAMILIES[name]
    sizes = {key: value for key, value in WIDE.items() if key in text}
    monkeypatch.setitem(families.FAMILIES, name, (kind, text | sizes, vision))
    model, generator = families.model(name, tiny.tokenizer()), torch.Generator().manual_seed(0)
    for path, weight in model.named_parameters():
        if "norm" in path:
            weight.data += torch.randn(weight.shape, generator=generator) / 4
    agent = load_agent(model, tiny.tokenizer(), dtype=dtype, device="cpu")
    assert "Numba" in agent.path
    return agent


def operators_of(agent):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            out = operator(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.dim() > 1:
                seen.add(operator.overloadpacket.__name__)
            return out

    with torch.no_grad(), Watch():
        Tree.pack([[1, 2, 3]]).hidden(agent.network(frozen=True))
    return seen


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (at > 1)) for at, name in enumerate(NAMES)]
)
def test_a_family_s_parts_run_as_kernels_and_match_its_stock_class(name, monkeypatch):
    agent = wide_agent(name, monkeypatch)
    assert_matches_stock(agent, play(agent, groups=1))
    assert not operators_of(agent) & {"mean", "silu", "gelu", "neg"}
    assert all(experts.gate for experts in experts_of(agent.network().model))


@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3 MoE", "gpt-oss", "Granite 4", "LFM2"])
def test_rows_left_out_of_the_last_feed_forward_part_change_no_gradient(name, monkeypatch):
    agent, tree = wide_agent(name, monkeypatch), Tree.pack([list(range(70)), [*range(30), *range(100, 130)]])
    network, rows, results = agent.network(), np.array([99, 3, 69, 3]), []
    assert network.narrows and not agent.model.lm_head._forward_pre_hooks
    for hidden in tree.hidden(network, rows), tree.hidden(network)[rows]:
        weights = list(agent.model.get_decoder().parameters())
        results.append([hidden, *torch.autograd.grad(hidden.sin().sum(), weights)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    agent.model.get_decoder().layers[-1].register_forward_hook(lambda *_: None)
    assert not agent.network().narrows


@pytest.mark.parametrize("name", ["Qwen3.5", "Nemotron-H"])
def test_bfloat16_stays_close(name, monkeypatch):
    agent, tokens = wide_agent(name, monkeypatch, "bfloat16"), list(range(40))
    expected = agent.model.get_decoder()(input_ids=torch.tensor([tokens])).last_hidden_state[0]
    for frozen in False, True:
        with torch.set_grad_enabled(not frozen):
            hidden = Tree.pack([tokens]).hidden(agent.network(frozen=frozen))
        assert (hidden - expected).norm() < 0.05 * expected.norm()


CHANGES = {
    "clamped far out": lambda norm, x: norm(x.clamp(-500, 500)),
    "another epsilon": lambda norm, x: norm(x * 0.99),
    "a part detached": lambda norm, x: norm(x) / 2 + norm(x.detach()) / 2,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_norm_that_differs_only_where_a_probe_never_looks_keeps_its_own_code(change, monkeypatch):
    kind = modeling_qwen3_5.Qwen3_5RMSNorm
    stock, norm, other = kind.forward, kind(32), kind(32)
    parts.fuse(norm, False, parts.Forms())
    monkeypatch.setattr(kind, "forward", lambda self, x: CHANGES[change](stock.__get__(self), x))
    parts.fuse(other, False, parts.Forms())
    assert "forward" in vars(norm) and "forward" not in vars(other)


def test_rotations_of_neighbouring_numbers_keep_their_own_code():
    agent = tiny.agent("cohere", config={"hidden_size": 128, "initializer_range": 0.1}, device="cpu")
    assert "Numba" in agent.path
    assert_matches_stock(agent, play(agent, groups=1))


def test_a_samplers_weights_are_freed_without_the_collector(monkeypatch):
    agent = wide_agent("Qwen3.5 MoE", monkeypatch)
    gc.disable()
    try:
        network = agent.network(frozen=True)
        kept = [weakref.ref(module) for module in network.model.get_decoder().modules()]
        del network
        assert not [type(each()) for each in kept if each()]
    finally:
        gc.enable()
