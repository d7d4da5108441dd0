"""A sampler's replayed layers, and a last layer that leaves rows out, against layers that run whole, one by one."""

import random

import numpy as np
import peft
import pytest
import tiny
import torch

from turngym.agents import load_agent
from turngym.agents.kernels.cpu import products
from turngym.agents.kernels.cpu.launching import Tape
from turngym.agents.model.attention import Segment
from turngym.agents.model.tree import Tree
from turngym.agents.sampling.runner import PoolRunner

WIDE = {"hidden_size": 128, "intermediate_size": 160, "head_dim": 64, "num_hidden_layers": 5, "initializer_range": 0.1}
SHAPES = {
    "llama": ("llama", {"num_hidden_layers": 4}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "windows above": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}),
    "head norms": ("qwen3", {}),
    "some unrotated": ("smollm3", {"no_rope_layers": [1, 1, 0, 1, 0]}),
}


@pytest.fixture
def replays(monkeypatch):
    """How many layers each replay ran. The products serve on any processor here, since only they can be replayed."""
    counts, replay = [], Tape.replay
    monkeypatch.setattr(products, "_work", lambda dtype: True)
    monkeypatch.setattr(Tape, "replay", lambda tape, rows: counts.append(len(rows)) or replay(tape, rows))
    return counts


def wide_agent(shape, dtype="bfloat16"):
    family, config = SHAPES[shape]
    agent, generator = tiny.agent(family, config=WIDE | config, device="cpu", dtype=dtype), torch.Generator()
    for name, weight in agent.model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += torch.randn(weight.shape, generator=generator) / 4
    return agent


@torch.inference_mode()
def assert_passes_match_one_whole(agent):
    tokens = random.Random(0).choices(range(200), k=4200)
    runner, start, got, kept = PoolRunner(agent.network(frozen=True), 5000), 0, [], []
    for new in 5, 1, 20, 100, 1, 1000, 1000, 1000, 1000, 70, 3:  # the pool grows on the way
        rows = sorted({0, new - 1}, reverse=True)
        got.append(runner.forward(tokens[start : start + new], [Segment(np.arange(start + new), new)], rows))
        kept, start = kept + [start + row for row in rows], start + new
    expected = Tree.pack([tokens]).hidden(agent.network())[kept].float()
    assert ((torch.cat(got) - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_replayed_layers_give_what_they_give_one_by_one(shape, replays):
    agent = wide_agent(shape)
    assert_passes_match_one_whole(agent)
    depth = agent.model.config.num_hidden_layers
    assert sum(replays) == 4 * depth + 6 * (depth - 1)


@pytest.mark.parametrize(
    ("options", "replayed"), [({"layers_to_transform": [1, 2]}, True), ({"use_dora": True}, False)]
)
def test_adapters_are_replayed_only_if_kernels_do_all_their_work(options, replayed, replays):
    agent = wide_agent("biased")
    adapters = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False, **options)
    agent.model = peft.get_peft_model(agent.model, adapters)
    assert_passes_match_one_whole(agent)
    assert bool(replays) == replayed


@pytest.mark.parametrize("change", ["replicated", "cut short", "one removed", "norms tied"])
def test_a_stack_that_was_rebuilt_still_matches_its_stock_forward_pass(change, replays):
    model = tiny.model("llama", **WIDE).bfloat16()
    layers = model.model.layers
    for layer in layers:
        layer.post_attention_layernorm.weight.data.uniform_(0.5, 1.5)
    if change == "replicated":
        model = peft.get_peft_model(model, peft.LoraConfig(layer_replication=[[0, 4], [2, 5]]))
    elif change == "norms tied":
        layers[0].input_layernorm.weight = layers[0].post_attention_layernorm.weight
    else:
        del layers[-1 if change == "cut short" else 1]
    agent, tokens = load_agent(model, tiny.tokenizer(), dtype="bfloat16"), list(range(100))
    assert_passes_match_one_whole(agent)
    expected = model(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states[-1][0, [70, 99]]
    assert replays and (Tree.pack([tokens]).hidden(agent.network(), [70, 99]) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("part", ["model", "model.norm", "model.layers.4", "model.layers.2.mlp", "model.rotary_emb"])
def test_a_hook_sees_every_row_of_every_pass(part, replays):
    agent, calls = wide_agent("llama" if "4" not in part else "biased"), []
    agent.model.get_submodule(part).register_forward_hook(lambda _, __, out: calls.append(out[0].shape[-2]))
    assert_passes_match_one_whole(agent)
    assert sum(calls) == 2 * 4200


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_left_out_of_the_last_layer_change_no_gradient(shape):
    agent, draw = wide_agent(shape, "float32"), random.Random(0)
    trunk = draw.choices(range(200), k=40)
    tree = Tree.pack([trunk[: draw.randint(0, 40)] + draw.choices(range(200), k=30) for _ in range(6)])
    rows, weights, results = np.array(draw.choices(range(len(tree.tokens)), k=30)), torch.randn(30, 128), []
    for hidden in tree.hidden(agent.network(), rows), tree.hidden(agent.network())[rows]:
        results.append([hidden, *torch.autograd.grad(hidden, list(agent.model.model.parameters()), weights)])
    for ours, whole in zip(*results, strict=True):
        assert (ours - whole).norm() <= 1e-4 * whole.norm() + 1e-4
