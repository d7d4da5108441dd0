"""Every implementation of the recurrence, against its formula, a token at a time."""

import numpy as np
import pytest
import torch

from turngym.agents.kernels.chunked_scan import chunked_scan
from turngym.agents.kernels.cpu import recurrent as on_cpu
from turngym.agents.kernels.cuda import recurrent as on_gpu
from turngym.agents.model.recurrent import Pieces, ScanInputs
from turngym.agents.model.tree import Tree

TREE = Tree.pack([[0] * 70 + [1] * 9, [0] * 70 + [2], [0] * 3 + [3] * 2, [4] * 5])
each_kind = pytest.mark.parametrize(("delta", "decays"), [(True, 1), (True, 16), (False, 1)])


def random_inputs(count, decays, device):
    draw = torch.Generator().manual_seed(0)
    q, k = torch.nn.functional.normalize(torch.randn(2, count, 1, 16, generator=draw), dim=3)
    v, g, beta = (torch.rand(count, 2, size, generator=draw) for size in (48, decays, 1))
    return ScanInputs(*(each.to(device).requires_grad_() for each in (q, k, v - 0.5, g / -10, beta[..., 0])))


def formula(inputs, delta, rows, state=None):
    outputs = []
    state = inputs.v.new_zeros(2, 16, 48) if state is None else state
    for q, k, v, g, beta in zip(*(each[rows] for each in inputs), strict=True):
        state = state * g.exp()[..., None]
        state = state + k[..., None] * (beta[:, None] * (v - delta * (k[..., None] * state).sum(1)))[:, None]
        outputs.append((q[..., None] * state).sum(1))
    return torch.stack(outputs), state


def assert_matches_on_a_tree(scan, delta, decays, device, tolerance=1e-4):
    inputs, results = random_inputs(len(TREE.tokens), decays, device), []
    ours = scan(inputs, delta, Pieces.cut(TREE.segments))[np.concatenate(TREE.paths)]
    for out in ours, torch.cat([formula(inputs, delta, path)[0] for path in TREE.paths]):
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    for got, expected in zip(*results, strict=True):
        assert (got - expected).norm() <= tolerance * expected.norm()


@each_kind
@pytest.mark.parametrize("scan", [chunked_scan, on_cpu.scan])
def test_outputs_and_gradients_over_a_tree(scan, delta, decays):
    assert_matches_on_a_tree(lambda *given: scan(*given, None), delta, decays, "cpu")


@each_kind
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, since these kernels fail on the interpreter")
def test_flash_linear_attention_over_a_tree(delta, decays, device):
    pytest.importorskip("fla")
    assert_matches_on_a_tree(lambda *given: on_gpu.scan_tree(*given, torch.bfloat16), delta, decays, device, 3e-2)


@each_kind
@pytest.mark.parametrize("scan", [chunked_scan, on_cpu.scan, on_gpu.scan_pool])
@torch.no_grad()
def test_pieces_go_on_from_a_pool_even_where_one_overwrites_what_another_reads(scan, delta, decays, device):
    device = "cpu" if scan is on_cpu.scan else device
    rows, lengths, parents, sources, targets = np.array(
        [[0, 1, 3, 6], [1, 2, 3, 1], [-1, -1, -1, 2], [1, 1, -1, 0], [2, 1, 0, 3]]
    )
    inputs, states = (
        random_inputs(7, decays, device),
        torch.linspace(-1, 1, 4 * 2 * 16 * 48).view(4, 2, 16, 48).to(device),
    )
    expected = [formula(inputs, delta, [0], states[1]), formula(inputs, delta, [1, 2], states[1])]
    expected.append(formula(inputs, delta, [3, 4, 5]))
    expected.append(formula(inputs, delta, [6], expected[2][1]))
    out = scan(inputs, delta, Pieces(rows, lengths, parents, rows, rows, sources, targets), states)
    torch.testing.assert_close(out, torch.cat([each for each, _ in expected]))
    torch.testing.assert_close(states[targets], torch.stack([state for _, state in expected]))
