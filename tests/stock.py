"""Plays a small game, and holds its log-probs and gradients to stock transformers, run one sequence at a time."""

import copy

import torch
from games import Chatter

from turngym.interactions import InteractionConfig, InteractionManager
from turngym.rl.learner.scoring import Scorer


def play(agent, temperature=1.0, groups=3, group_size=3, **env_args):
    manager = InteractionManager(agent, InteractionConfig(max_response_length=5, temperature=temperature))
    return manager.rollout(Chatter, groups=groups, group_size=group_size, seed=0, env_args=env_args)


def stock_logprobs(model, sequence, temperature=1.0):
    ids, prompt = torch.tensor([sequence.tokens]), sequence.prompt_length
    if model.config.is_encoder_decoder:
        logits = model(input_ids=ids[:, :prompt], labels=ids[:, prompt:]).logits[0]
    else:
        logits = model(input_ids=ids, use_cache=False).logits[0, prompt - 1 :]
    picked = []
    for at in torch.tensor(sequence.mask).nonzero()[:, 0].tolist():
        legal = list(sequence.legal.get(at, range(logits.shape[1])))
        picked.append((logits[at - prompt, legal] / temperature).log_softmax(0)[legal.index(sequence.tokens[at])])
    return torch.stack(picked)


def stock_copy(agent):
    model = copy.deepcopy(agent.model).eval()
    if model.config.model_type == "gemma2":
        model.set_attn_implementation("eager")  # sdpa leaves the soft-cap out
    return model


def sampled(sequences):
    return torch.tensor([p for s in sequences for p, mask in zip(s.logprobs, s.mask, strict=True) if mask])


def assert_matches_stock(agent, episodes, temperature=1.0, **budgets):
    sequences, model = [s for episode in episodes for s in episode.sequences], stock_copy(agent)
    expected = torch.cat([stock_logprobs(model, sequence, temperature) for sequence in sequences])
    scored = Scorer(agent, **budgets)(sequences, temperature).logprobs
    torch.testing.assert_close(sampled(sequences), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(scored, expected, atol=1e-4, rtol=0)
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (scored * weights).mean().backward()
    (expected * weights).mean().backward()
    for ours, stock in zip(agent.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, stock.grad, atol=1e-4, rtol=1e-4)
