"""Each CPU kernel against the formula that it stands for, on seeded shapes, forward and backward."""

import math
import os
import platform
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from turngym.agents import Sampling
from turngym.agents.kernels.cpu import grouped, head, products, rows
from turngym.agents.kernels.cpu.attention import LaneAttention
from turngym.agents.model.attention import AttentionRule, Mask, Segment
from turngym.agents.model.experts import Routing
from turngym.agents.model.network import LogitRule, Traits
from turngym.agents.model.tree import Tree
from turngym.agents.sampling.drawing import sample


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def dtype(request, threads):
    return request.param


def assert_same(ours, formula, *inputs):
    """`formula` gets the inputs in float64."""
    tolerance = 1e-2 if any(each.dtype == torch.bfloat16 for each in inputs) else 1e-5
    inputs = [each.requires_grad_() for each in inputs]
    got, expected = ours(*inputs), formula(*(each.double() for each in inputs))
    with torch.no_grad():
        assert torch.equal(ours(*inputs), got)
    grad = torch.randn(got.shape).to(got.dtype)
    got, expected = ((out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))) for out in (got, expected))
    for one, other in zip(got, expected, strict=True):
        assert (one.double() - other.double()).norm() <= tolerance * other.double().norm() + 1e-6 * other.numel() ** 0.5


@pytest.mark.parametrize("share", [1, 0.5, 0.05])
@pytest.mark.parametrize("seed", range(12))
def test_attention_reads_exactly_each_tokens_ancestors(dtype, seed, share):
    draw = random.Random(seed)
    sequences = [[]]
    for _ in range(draw.randint(1, 20)):
        parent = draw.choice(sequences)
        added = draw.choices(range(3), k=draw.choice([1, 1, 2, 9, 70]))
        sequences.append(parent[: draw.randint(0, len(parent))] + added)
    tree = Tree.pack(sequences[1:])
    # As in a sampler's pass, runs come in any order, and most keys are there from before.
    segments = draw.sample([Segment(slots, draw.choice([1, new])) for slots, new in tree.segments], len(tree.segments))
    kv_heads, group, size = draw.randint(1, 3), draw.choice([1, 3, 7, 20]), draw.choice([16, 64, 80])
    window = draw.choice([None, None, 1, 5, 40])
    paths = [
        segment.slots[: at + 1]
        for segment in segments
        for at in range(len(segment.slots) - segment.new, len(segment.slots))
    ]
    attention = LaneAttention(segments)
    if share < 1:
        wanted = sorted(draw.sample(range(len(paths)), 1 + int(share * len(paths))))
        attention, paths = attention.only(torch.tensor(wanted)), [paths[row] for row in wanted]
    seen = torch.zeros(len(paths), len(tree.tokens), dtype=torch.bool)
    for row, path in enumerate(paths):
        seen[row, path[-(window or len(path)) :]] = True

    def formula(*tensors):
        tensors = (each.transpose(0, 1) for each in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*tensors, seen, scale=0.2, enable_gqa=True).transpose(
            0, 1
        )

    q, (k, v) = torch.randn(len(paths), kv_heads * group, size), torch.randn(2, len(tree.tokens), kv_heads, size)
    rule = AttentionRule(0.2, Mask(window))
    assert_same(lambda *qkv: attention(0, *qkv, rule), formula, *(x.to(dtype) for x in (q, k, v)))


@pytest.mark.parametrize("count", [1, 7, 8, 33, 1001])
@pytest.mark.parametrize("masters", [torch.float32, torch.bfloat16])
def test_joined_products_match_a_linear_layer(count, masters, dtype):
    def formula(x, first, second, bias, onto):
        return x @ torch.cat([first, second]).T + bias + onto

    def ours(x, first, second, bias, onto):
        return products.linear(x, [first, second], bias, onto)

    weights = torch.randn(96, 416).to(masters), torch.randn(32, 416).to(masters)
    x, bias, onto = ((torch.randn(shape) * 9).to(dtype) for shape in [(1, count, 416), (128,), (1, count, 128)])
    assert_same(ours, formula, x, *weights, bias, onto)


@pytest.mark.parametrize(("tokens", "depth"), [(1, 64), (6, 2080), (301, 96)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows_each", [1, 3])
def test_grouped_products_match_each_experts_linear_layer(tokens, depth, transposed, rows_each, dtype):
    choices = torch.rand(tokens, 4).topk(3).indices * 2  # The odd experts get no rows.
    routing, oriented = Routing.of(choices, 8), lambda weights: weights.mT if transposed else weights

    def formula(x, weights, bias):
        return torch.einsum("tck,tcnk->tcn", x.expand(-1, 3, -1), oriented(weights)[choices]) + bias[choices]

    def ours(x, weights, bias, frozen=False):
        return grouped.Stack(oriented(weights), bias, dtype, frozen)(x, routing)

    weights = oriented(torch.randn(8, 96, depth)).contiguous()
    inputs = torch.randn(tokens, rows_each, depth).to(dtype), weights, torch.randn(8, 96)
    assert torch.equal(ours(*inputs, frozen=True), ours(*inputs))
    assert_same(ours, formula, *inputs)
    assert_same(lambda *given: ours(*given).sum(1), lambda *given: formula(*given).sum(1), *inputs)


@pytest.mark.parametrize("form", [rows.SILU, rows.GateForm(1.6, 0.07), rows.GateForm(1.7, 0.0, 1.0, 1.001, True)])
def test_gates_of_every_form_match_their_formula(form, dtype):
    def formula(g, u):
        g, u = g.clamp(max=form.limit), u.clamp(-form.limit, form.limit)
        return g * (form.slope * g + form.cubic * g**3).sigmoid() * (u + form.shift)

    def joined(x, shares):
        return formula(*((x[:, ::2], x[:, 1::2]) if form.paired else x.chunk(2, 1))) * shares[:, None]

    x = (torch.randn(50, 96) * 3).to(dtype)
    assert_same(lambda x, shares: rows.gate(x, shares, form), joined, x, torch.rand(50))
    if not form.paired:
        ups = torch.randn(50, 48)
        assert_same(lambda x, u: rows.Gate.run(x[:, 48:], u, None, form), lambda x, u: formula(x[:, 48:], u), x, ups)


def test_a_product_rounds_as_torch_does_and_keeps_what_is_not_finite():
    weight = torch.randn(32, 32) * torch.logspace(-20, 20, 32)
    weight[3, 3] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # the NaN that rounding up would wrap to 0
    out = products.multiply(products.pack_rows([weight], torch.bfloat16), None, torch.eye(32).bfloat16()).T
    assert out[3].isnan().all() and torch.equal(out[4:], weight[4:].bfloat16())


def test_a_product_refuses_rows_that_it_would_read_past():
    packed = products.pack_rows([torch.randn(32, 64)], torch.bfloat16)
    for rows_given in torch.randn(4, 32).bfloat16(), torch.randn(4, 64):
        with pytest.raises(TypeError, match="bfloat16 rows of 64"):
            products.multiply(packed, None, rows_given)


@pytest.mark.parametrize("count", [1, 50])
def test_norm_gate_and_rotation_match_their_formulas(dtype, count):
    x, weight = (torch.randn(count, 3, 96) * 30).to(dtype), torch.randn(96).to(dtype)
    assert_same(lambda x, w: rows.Norm.run(x, w, 0.5), lambda x, w: torch.rms_norm(x, [96], w, 0.5), x, weight)
    assert_same(
        lambda x: rows.Norm.run(x[:, 1:], weight, 0.5),
        lambda x: torch.rms_norm(x[:, 1:], [96], weight.double(), 0.5),
        x,
    )
    weights = torch.randn(3, 96)
    assert_same(lambda x, w: rows.Norm.run(x, w, 0.5), lambda x, w: torch.rms_norm(x, [96], None, 0.5) * w, x, weights)
    assert_same(rows.gate, lambda x: torch.nn.functional.silu(x[:, :144]) * x[:, 144:], x.detach().flatten(1))
    angles = torch.randn(count, 48).repeat(1, 2)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def rotated(x):
        return x * cos[:, None] + torch.cat([-x[..., 48:], x[..., :48]], 2) * sin[:, None]

    assert_same(lambda x: rows.rotate(x[:, 1:], cos, sin), lambda x: rotated(x[:, 1:]), x)
    cos, sin = torch.randn(2, count, 1, 32).to(dtype)

    def partly_rotated(x):
        return torch.cat([x[..., :32] * cos + torch.cat([-x[..., 16:32], x[..., :16]], 2) * sin, x[..., 32:]], 2)

    assert_same(lambda x: rows.rotate(x, cos[:, 0], sin[:, 0], 16), partly_rotated, x)


@pytest.mark.parametrize("spread", [1, 40])
def test_the_head_gives_logprobs_and_entropies(dtype, spread):
    network = SimpleNamespace(project=lambda logits: logits, traits=Traits(LogitRule(0.5)))
    targets = torch.tensor([0, 15, 16, 700, 1599])

    def formula(logits):
        policy = torch.distributions.Categorical(logits=logits * 0.5 / 0.7)
        return torch.stack([policy.log_prob(targets), policy.entropy()], 1)

    logits = (torch.randn(5, 1600) * spread).to(dtype)
    assert_same(lambda logits: head.scores(network, logits, targets, 0.7), formula, logits)


@pytest.mark.parametrize("temperature", [1.0, 0.3, 1e-9])
def test_the_head_samples_as_the_portable_code_does(dtype, temperature):
    network = SimpleNamespace(project=lambda logits: logits, traits=Traits(LogitRule()))
    logits, uniform = (torch.randn(200, 1600) * 3).to(dtype), torch.rand(200, dtype=torch.float64)
    logits[:, :300], logits[:, -300:], uniform[:2] = -math.inf, -1e4, torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    picks, logprobs = head.sample(network, logits, uniform, temperature)
    expected = (logits.double() / temperature).log_softmax(1).gather(1, picks[:, None])[:, 0]
    torch.testing.assert_close(logprobs.double(), expected, atol=1e-5, rtol=0)
    assert torch.equal(picks[2:], sample(logits.float(), uniform, Sampling(temperature))[0][2:])
    for broken in math.nan, math.inf:
        logits[:, 700] = broken
        assert not head.sample(network, logits, uniform, temperature)[1].isfinite().any()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it targets an older x86 processor")
def test_they_all_hold_when_compiled_for_avx2(tmp_path):
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", __file__]
    subprocess.run(command, env=os.environ | target, check=True)
