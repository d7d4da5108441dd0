"""Sinks, chunks, indexers and values of another size, in each set of kernels, against the formula."""

import random
from types import SimpleNamespace

import pytest
import torch

from turngym.agents.kernels.cpu.attention import LaneAttention
from turngym.agents.kernels.tiled_attention import TiledAttention
from turngym.agents.model.attention import AttentionRule, Index, Mask
from turngym.agents.model.network import LogitRule, Traits
from turngym.agents.model.tree import Tree

RULES = {
    "sinks": {"sinks": 2.0, "mask": Mask(9)},
    "overwhelming sinks": {"sinks": 200.0},
    "chunks": {"mask": Mask(chunk=21)},
    "narrow values": {"sizes": (48, 16)},
    "wide values": {"sizes": (16, 80), "sinks": 1.0},
    "indexer": {"indexer": (3, 4)},
    "indexer of many groups": {"indexer": (1, 20)},
}


def attention(kernels, segments):
    if kernels == "triton":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return pytest.importorskip("turngym.agents.kernels.cuda.attention").TreeAttention(segments, device, 21), device
    network = SimpleNamespace(traits=Traits(LogitRule()))
    return LaneAttention(segments) if kernels == "numba" else TiledAttention(segments, network), torch.device("cpu")


def seen_by(path, mask, index):
    """The rows that the last of a path attends to."""
    at = len(path) - 1
    first = max(at + 1 - (mask.window or len(path)), at - at % (mask.chunk or len(path)))
    if index is None:
        return path[max(first, 0) :]
    groups = [path[start : start + index.size] for start in range(0, len(path), index.size)]
    tail = groups.pop() if len(path) % index.size else []
    scores = (index.q[path[-1]] @ index.k.T).relu().sum(0).tolist()
    return sum(sorted(groups, key=lambda group: -scores[group[-1]])[: index.kept], tail)


@pytest.mark.parametrize("kernels", ["portable", "numba", "triton"])
@pytest.mark.parametrize("name", RULES)
def test_results_and_gradients_match_the_formula(name, kernels):
    torch.testing.assert_close(*results(name, kernels, torch.float32), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", ["portable", "numba"])
@pytest.mark.parametrize("name", ["wide values", "indexer"])
def test_bfloat16_stays_close(name, kernels):
    for ours, expected in zip(*results(name, kernels, torch.bfloat16), strict=True):
        assert (ours - expected).norm() < 0.03 * expected.norm()


def results(name, kernels, dtype):
    """Of the kernels and of the formula: the output, and each input's gradient."""
    torch.manual_seed(0)
    case, draw, sequences = RULES[name], random.Random(0), [[0] * 75]
    for branch in range(1, 5):
        sequences.append(draw.choice(sequences)[: draw.randint(0, 90)] + [branch] * draw.choice([1, 2, 30]))
    tree = Tree.pack(sequences)
    (attend, device), count, (size, value_size) = (
        attention(kernels, tree.segments),
        len(tree.tokens),
        case.get("sizes", (16, 16)),
    )
    inputs = [torch.randn(count, *shape, device=device) for shape in ((6, size), (2, size), (2, value_size))]
    inputs += [torch.randn(6, device=device) * case["sinks"]] if "sinks" in case else []
    inputs, mask, index = [each.to(dtype).requires_grad_() for each in inputs], case.get("mask", Mask()), None
    if "indexer" in case:  # Small whole numbers give exact scores, of which many are equal.
        index = Index(
            *(torch.randint(-2, 3, (count, *shape, 4), device=device).float() for shape in ([2], [])), *case["indexer"]
        )
    unseen = torch.ones(count, count, dtype=torch.bool, device=device)
    for path in {tuple(whole[: end + 1].tolist()) for whole in tree.paths for end in range(len(whole))}:
        unseen[path[-1], seen_by(list(path), mask, index)] = False

    q, k, v, *sinks = (each.double() for each in inputs)
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(3, 1)).masked_fill(unseen, -torch.inf) * 0.3
    weights = torch.cat([scores, *(each[:, None, None].expand(-1, count, 1) for each in sinks)], 2).softmax(2)
    expected = torch.einsum("hqk,khd->qhd", weights[..., :count], v.repeat_interleave(3, 1)).to(dtype)
    ours = attend(0, *inputs[:3], AttentionRule(0.3, mask, None, inputs[3] if sinks else None, index))
    grad = torch.randn_like(expected)
    return [(out, *torch.autograd.grad(out, inputs, grad)) for out in (ours, expected)]
