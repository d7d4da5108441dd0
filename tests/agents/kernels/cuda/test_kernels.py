"""Each kernel against the plain formula."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from turngym.agents.kernels.cuda import head
from turngym.agents.kernels.cuda.attention import Layout, Pool, TreeAttention
from turngym.agents.model.attention import AttentionRule, Mask, Segment
from turngym.agents.model.tree import Tree

# Heads, key heads, size of a key, size of a value, mask, soft-cap.
SHAPES = [
    (2, 2, 16, 16, Mask(), None),
    (7, 1, 24, 8, Mask(37), None),
    (4, 2, 80, 80, Mask(5), 1.5),
    (40, 1, 8, 8, Mask(), 30.0),
    (2, 1, 16, 16, Mask(chunk=13), None),
]


def dense(q, k, v, scale, mask, cap):
    """Causal attention for the last len(q) tokens of one sequence, in float64."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    scores = q @ k.mT * scale
    scores = torch.tanh(scores / cap) * cap if cap else scores
    at = torch.arange(k.shape[1], device=q.device)
    return (scores.masked_fill(mask.hides(at[-q.shape[1] :, None], at), -torch.inf).softmax(2) @ v).transpose(0, 1)


def check_tree(sequences, shape, tile, device, dtype=torch.float32, tolerance=1e-4):
    torch.manual_seed(0)
    (heads, kv_heads, size, value_size, *rest), tree = shape, Tree.pack(sequences)
    sizes = (heads, size), (kv_heads, size), (kv_heads, value_size)
    # Laid out head by head, as models pass them.
    q, k, v = (
        torch.randn(count, len(tree.tokens), size, dtype=dtype, device=device).transpose(0, 1).requires_grad_()
        for count, size in sizes
    )
    ours = TreeAttention(tree.segments, device, tile)(0, q, k, v, AttentionRule(0.3, *rest))
    expected = torch.cat([dense(q[slots[-new:]], k[slots], v[slots], 0.3, *rest) for slots, new in tree.segments])
    grad = torch.randn_like(ours)
    results = [(out, *torch.autograd.grad(out, (q, k, v), grad.to(out.dtype))) for out in (ours, expected)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize("seed", range(len(SHAPES)))
def test_tree_attention_and_its_gradients_match_each_path_alone(seed, device):
    draw, sequences, heads = random.Random(seed), [[0]], SHAPES[seed][0]
    for _ in range(6):
        stem = draw.choice(sequences)
        sequences.append(
            stem[: draw.randint(0, len(stem))] + draw.choices(range(9), k=draw.randrange(100 // heads + 4))
        )
    check_tree([sequence for sequence in sequences if sequence], SHAPES[seed], draw.choice([9, 40]), device)


def test_a_prefix_gets_its_gradient_from_more_queries_than_one_span_holds(device):
    check_tree([[0] * 70 + [branch] * 30 for branch in range(1, 18)], (1, 1, 16, 16, Mask(), None), 64, device)


def test_half_precision_stays_close(device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16  # the interpreter cannot multiply bfloat16
    sequences = [[0] * 70 + [1] * 9, [0] * 70 + [2], [3]]
    check_tree(sequences, (6, 2, 64, 64, Mask(), None), 21, device, dtype, 16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_pass_reads_its_own_slots_and_those_that_it_has_just_written(shape, device):
    torch.manual_seed(0)
    heads, kv_heads, size, value_size, *rest = shape
    slots = np.random.default_rng(0).permutation(200)
    segments = [Segment(slots[:71], 1), Segment(slots[71:83], 12), Segment(np.r_[slots[71:80], slots[90:92]], 2)]
    written = np.concatenate([segment.slots[-segment.new :] for segment in segments])
    truth = [torch.randn(200, kv_heads, width, device=device) for width in (size, value_size)]
    pool = [torch.full_like(part, torch.nan) for part in truth]  # a slot that was never written may hold anything
    for part, source in zip(pool, truth, strict=True):
        part[slots[:70]] = source[slots[:70]]
    q, layout = torch.randn(len(written), heads, size, device=device), Layout(segments, 5)
    tiles, table = (
        torch.tensor(array, dtype=torch.int32, device=device)
        for array in (layout.tiles, np.concatenate([segment.slots for segment in segments]))
    )
    attend = Pool({3: pool}, torch.tensor(written, device=device), tiles, table, 5)
    ours = attend(3, q, *(part[written] for part in truth), AttentionRule(0.3, *rest))
    queries = q.split([segment.new for segment in segments])
    expected = [
        dense(q, *(x[segment.slots] for x in truth), 0.3, *rest) for q, segment in zip(queries, segments, strict=True)
    ]
    torch.testing.assert_close(ours, torch.cat(expected).float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("vocabulary", "scale", "cap", "shift"), [(7, 1, None, -200), (9001, 0.5, 3.0, 0), (8192, 2, None, 90)]
)
def test_the_head_gives_logprobs_entropy_and_their_gradients(vocabulary, scale, cap, shift, device):
    torch.manual_seed(0)
    raw = (3 * torch.randn(3, vocabulary, device=device) + shift).requires_grad_()
    targets = torch.tensor([0, vocabulary // 2, vocabulary - 1], device=device)
    logits = raw.double() * scale
    policy = torch.distributions.Categorical(logits=(torch.tanh(logits / cap) * cap if cap else logits) / 0.7)
    expected = torch.stack([policy.log_prob(targets), policy.entropy()], 1).float()
    grad = torch.randn_like(expected)
    results = [
        (out, *torch.autograd.grad(out, raw, grad)) for out in (head.scores(raw, targets, scale, cap, 0.7), expected)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        "90 bfloat16 128 0 0",
        pytest.param("90 bfloat16 256 4096 50", marks=pytest.mark.slow),
        pytest.param("90 bfloat16 192 128 0 variants", marks=pytest.mark.slow),
        pytest.param("90 bfloat16 512 0 0", marks=pytest.mark.slow),
        pytest.param("90 float32 80 0 0", marks=pytest.mark.slow),
        pytest.param("86 bfloat16 128 0 0", marks=pytest.mark.slow),
    ],
)
def test_the_kernels_compile_for_a_gpu_and_fit_its_shared_memory(case):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *case.split()]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    assert len(shared) == 5
    assert max(shared) <= 99 * 1024
