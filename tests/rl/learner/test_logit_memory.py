"""The scorer never holds more logits than a few chunks, in the backward pass and with an entropy term too."""

import random
import weakref

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from turngym.agents import TokenSequence
from turngym.rl.learner.scoring import Scorer

VOCABULARY, WIDTH, CHUNK = 5003, 32, 8


class LiveLogits(TorchDispatchMode):
    """The most rows of the vocabulary's width that are alive at once, the output layer's own weights aside."""

    def __init__(self):
        super().__init__()
        self.rows, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and VOCABULARY in tensor.shape and WIDTH not in tensor.shape:
                self.rows[tensor.untyped_storage()] = tensor.numel() // VOCABULARY
        self.peak = max(self.peak, sum(self.rows.values()))
        return result


@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_logit_memory_is_bounded_by_the_chunk_size(plain, entropy):
    agent, chance = tiny.agent(config={"vocab_size": VOCABULARY}, plain=plain), random.Random(0)
    sequences = [
        TokenSequence(chance.choices(range(VOCABULARY), k=51), [0] + [1] * 50, [0.0] * 51, [-1] + [0] * 50)
        for _ in range(6)
    ]

    def peak(chunk):
        with LiveLogits() as live:
            scores = Scorer(agent, logit_budget=chunk * VOCABULARY)(sequences, 0.7, entropy=entropy)
            (scores.logprobs.sum() + (scores.entropy.sum() if entropy else 0)).backward()
        return live.peak

    assert CHUNK <= peak(CHUNK) <= 10 * CHUNK
    assert peak(300) >= 300
