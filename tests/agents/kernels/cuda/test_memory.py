"""Latent memory through the kernels and recorded passes, against the portable code."""

import pytest
import tiny
import torch
from games import Chatter
from torch.fx.experimental.proxy_tensor import make_fx

from turngym.agents import load_agent
from turngym.agents.kernels.cuda.kernels import CudaKernels
from turngym.agents.kernels.portable import PortableKernels
from turngym.interactions import InteractionConfig, InteractionManager
from turngym.rl import score


@pytest.mark.slow
def test_a_replayed_pass_reads_the_latents_of_its_own_step(device):
    plain = tiny.agent("llama", tiny.tokenizer(words="abcdefgh"), {"initializer_range": 0.2}, device=device)
    plain.kernels = CudaKernels(plain.network())
    if device.type == "cpu":  # like a graph, a trace keeps the tensors of the pass that it saw
        plain.kernels.recorder = lambda device: lambda compute: make_fx(lambda: compute())()
    agent = load_agent(plain, memory={"prompt_latents_len": 2, "delimiters": list("abcd"), "trigger": True})
    manager = InteractionManager(agent, InteractionConfig(max_response_length=4, max_turns=2))
    data = manager.collate(manager.rollout(Chatter, group_size=2, seed=0))
    through_kernels, agent.kernels = score(agent, data), PortableKernels(device)
    for logprobs in through_kernels, score(agent, data):
        torch.testing.assert_close(logprobs.cpu(), data.batch["rollout_logprobs"], atol=1e-4, rtol=0)
