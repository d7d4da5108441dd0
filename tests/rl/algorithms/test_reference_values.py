"""Every case of tests/data/reference_values.json, through the functions that training uses."""

import json
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch

from turngym.agents import Sampling, TokenSequence
from turngym.agents.sampling.drawing import sample
from turngym.envs import load_object
from turngym.interactions import Episode, Turn
from turngym.rl import AlgorithmConfig, Batch, Prediction
from turngym.rl.algorithms import losses, shaping
from turngym.rl.learner import heads
from turngym.rl.registry import ADVANTAGES

ROOT = Path(__file__).parents[3]
CASES = json.loads((ROOT / "tests/data/reference_values.json").read_text())["cases"]


def tensor(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def settings(inputs, **more):
    """The inputs that are named as options are. A missing dual clip is 0."""
    given = {key: value or 0 for key, value in inputs.items() if key in AlgorithmConfig.model_fields}
    return AlgorithmConfig(**given | more)


def episodes(turn_rewards, groups=None, observations=None):
    """Episodes with one sampled token a turn."""
    return [
        Episode(
            group=groups[row] if groups else row,
            reward=sum(rewards),
            turns=[Turn("", r, state=observations[row][t] if observations else "") for t, r in enumerate(rewards)],
            sequences=[TokenSequence([0] * (n := len(rewards)), [1] * n, [0.0] * n, list(range(n)))],
        )
        for row, rewards in enumerate(turn_rewards)
    ]


def token_batch(inputs, config=None, normalizer=None):
    """A batch in float64 with the case's own mask, junk and all."""
    mask = torch.tensor(inputs["mask"]).bool()
    batch = Batch.of(episodes([[0.0] * mask.shape[1]] * len(mask)))
    floats = {f.name: v.double() for f in fields(batch)[2:] if (v := getattr(batch, f.name)).is_floating_point()}
    names = {
        "old_logprob": "old_logprobs",
        "ref_logprob": "ref_logprobs",
        "rollout_logprob": "rollout_logprobs",
        "greedy_rewards": "baselines",
        **{name: name for name in ("advantages", "returns", "old_values", "rewards")},
    }
    floats |= {name: tensor(inputs[key]) for key, name in names.items() if key in inputs}
    experts = torch.tensor(inputs.get("expert_mask", [0] * len(mask))).bool()
    batch = replace(batch, mask=mask, expert_mask=experts, **floats)
    return batch.weighed(config.loss_agg_mode, normalizer or mask.shape[1]) if config else batch


def total(values, batch):
    return (values * batch.weights).sum()


def loss_and_gradient(inputs, config, **head_outputs):
    batch, logprobs = token_batch(inputs, config), tensor(inputs["logprob"], grad=True)
    loss, metrics = losses.objective(Prediction(logprobs, logprobs * 0, head_outputs), batch, config)
    loss.backward()
    return {"loss": loss, "grad_logprob": logprobs.grad}, batch, metrics


def policy_loss(**fixed):
    return lambda inputs: loss_and_gradient(inputs, settings(inputs, **fixed))[0]


def ppo_tis_loss(inputs):
    config = settings(inputs, importance_sampling=inputs["level"], importance_threshold=inputs["threshold"])
    result, batch, _ = loss_and_gradient(inputs, config)
    return result | {"weights": losses.importance_weights(batch, config)}


def value_ppo_loss(inputs):
    clips = {"clip_range_low": inputs["cliprange"], "clip_range_high": inputs["cliprange"]}
    values = tensor(inputs["values"], grad=True)
    result, batch, metrics = loss_and_gradient(inputs, settings(inputs, name="ppo", **clips), values=values)
    value_loss = total(metrics["loss/value"], batch)
    policy = result["loss"] - inputs["vf_coef"] * value_loss
    return result | {"value_loss": value_loss, "policy_loss": policy, "grad_values": values.grad}


def kl_loss(inputs):
    result, batch, _ = loss_and_gradient(inputs, settings(inputs, kl_loss_fn=inputs["estimator"]))
    return result | {"kl": losses.kl(tensor(inputs["logprob"]) - batch.ref_logprobs, inputs["estimator"]) * batch.mask}


def aggregate(inputs):
    batches = {m: token_batch(inputs, AlgorithmConfig(loss_agg_mode=m), inputs["normalizer"]) for m in inputs["modes"]}
    return {mode: total(tensor(inputs["values"]), batch) for mode, batch in batches.items()}


def token_advantage(name):
    def run(inputs):
        batch = token_batch(inputs | ({"old_values": inputs["values"]} if "values" in inputs else {}))
        return dict(zip(("advantages", "returns"), ADVANTAGES[name](batch, settings(inputs)), strict=True))

    return run


def episode_advantage(name):
    def run(inputs):
        batch = Batch.of(episodes([[reward] for reward in inputs["episode_rewards"]], inputs["groups"]))
        return {"advantages": ADVANTAGES[name](batch, settings(inputs, opmd_baseline=inputs.get("baseline", "mean")))}

    return run


def turn_advantage(name):
    def run(inputs):
        batch = Batch.of(episodes(inputs["turn_rewards"], inputs.get("groups"), inputs.get("observations")))
        advantages = ADVANTAGES[name](batch, settings(inputs))
        return {"advantages": [row[mask] for row, mask in zip(advantages, batch.mask, strict=True)]}

    return run


def overlong_penalty(inputs):
    limits = inputs["max_response_length"], inputs["cache_length"], inputs["penalty_factor"]
    return {"penalty": shaping.overlong_penalty(torch.tensor(inputs["lengths"]), *limits)}


def running_moments(inputs):
    running, rows = shaping.Moments(), []
    for scores in map(tensor, inputs["batches"]):
        own, running = shaping.Moments().including(scores), running.including(scores)
        rows.append((own.mean, own.std, running.mean, running.std))
    return dict(zip(("batch_mean", "batch_std", "mean", "std"), zip(*rows, strict=True), strict=True))


def adaptive_kl(inputs):
    config, coefs = AlgorithmConfig(kl_target=inputs["target"], kl_horizon=inputs["horizon"]), [inputs["init_kl_coef"]]
    for measured in inputs["kls"]:
        coefs.append(shaping.adapted_kl_coef(coefs[-1], measured, inputs["n_steps"], config))
    return {"coef": coefs[1:]}


def ilql_loss(inputs):
    config, actions = settings(inputs, name="ilql"), torch.tensor(inputs["actions"])
    logits, qs, values = (tensor(inputs[key], grad=True) for key in ("logits", "qs", "values"))
    q, q_logprobs = heads.taken(qs.movedim(0, 2), actions)
    target_q = heads.taken(tensor(inputs["target_qs"]).movedim(0, 2), actions)[0].amin(2)
    logprobs = logits.log_softmax(2).gather(2, actions[..., None])[..., 0]
    now = Prediction(logprobs, logprobs * 0, {"values": values, "q": q, "q_logprobs": q_logprobs, "target_q": target_q})
    loss, metrics = losses.objective(now, batch := token_batch(inputs, config), config)
    loss.backward()
    terms = {name.replace("/", "_"): total(term, batch) for name, term in metrics.items()}
    return terms | {"loss": loss, "grad_logits": logits.grad, "grad_qs": qs.grad, "grad_values": values.grad}


def ilql_sampling(inputs):
    """The sampler reports the probability of what it draws, so evenly spread draws give the whole distribution."""
    qs, draws = tensor(inputs["target_qs"])[:, None], torch.linspace(0, 1, 20001, dtype=torch.float64)
    scores = heads.guided(tensor([inputs["logits"]]), qs, tensor([[inputs["value"]]]), inputs["beta"])
    scores = scores.masked_fill(torch.tensor(inputs["forbidden"]).bool(), -torch.inf).repeat(len(draws), 1)
    picks, logprobs = sample(scores, draws, Sampling(inputs["temperature"], top_k=inputs["top_k"]))
    return {"probs": torch.zeros_like(scores[0]).index_put((picks,), logprobs.exp().to(scores.dtype))}


def randomwalks(inputs):
    shape = {key: value for key, value in inputs.items() if key != "samples"}
    graph = load_object(f"{ROOT}/examples/randomwalks.py:Graph")(**shape)
    return graph.metrics(inputs["samples"]) | {
        "successors": ["".join(exits) for exits in graph.successors.values()],
        "first_walks": graph.walks[:4],
        "mean_optimality": tensor(graph.metrics(graph.walks)["optimality"]).mean(),
    }


FUNCTIONS = {
    **{f"{name}_loss": policy_loss(name=name, kl_coef=0) for name in ("gspo", "cispo", "opmd", "sft", "mix", "dpo")},
    "ppo_loss": policy_loss(),
    **{name: episode_advantage(name) for name in ("grpo", "opmd", "rloo")},
    **{name: turn_advantage(name) for name in ("gigpo", "rebn")},
    **{name: token_advantage(name) for name in ("gae", "remax")},
    "reinforce_plus_plus": token_advantage("reinforce++"),
    **{f.__name__: f for f in (ppo_tis_loss, value_ppo_loss, kl_loss, aggregate, overlong_penalty, running_moments)},
    **{f.__name__: f for f in (adaptive_kl, ilql_loss, ilql_sampling, randomwalks)},
}


def assert_same(actual, expected):
    actual = actual.tolist() if isinstance(actual, torch.Tensor) else actual
    if isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert actual == (expected if isinstance(expected, str) else pytest.approx(expected, rel=1e-6, abs=1e-6))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_formula_gives_the_reference_value(case):
    result = FUNCTIONS[case["function"]](case["inputs"])
    for name, expected in case["expected"].items():
        assert_same(result[name], expected)
