"""Every pair of features, in runs of a tiny model: it is refused before anything is played, or it works."""

import functools
import itertools
import math
import random

import pytest
import tiny
import torch
import training
from training import WORDS, Repeat, chat, lines, weights

from turngym.envs import UsageError
from turngym.rl import TrainConfig, evaluate
from turngym.rl.config.files import merged
from turngym.rl.registry import ALGORITHMS

CHATS = [{"messages": chat(word, other), "reward": word == other} for word in WORDS for other in WORDS]
PAIRS = [{"chosen": chat(word, word), "rejected": chat(word, "again again")} for word in WORDS]
DATA = {"sft": CHATS, "mix": CHATS, "ilql": CHATS, "dpo": PAIRS}
NAMES = sorted({record.name for record in ALGORITHMS.parts.values()})
LATENTS = {"prompt_latents_len": 2, "inference_latents_len": 1, "r": 2, "delimiters": ["d"]}
WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "initializer_range": 0.1}
"""Large enough for the CPU's kernels."""


class Lottery(Repeat):
    """Pays for every turn, by what was said. With `faults`, a sixth of the tasks crash."""

    def __init__(self, info=(), faults=False):
        self.info, self.faults = dict(info), faults

    def step(self, action):
        observation, _, ended, cut, info = super().step(action)
        if self.faults and ended and self.np_random_seed % 6 == 0 and "red" in action:
            raise RuntimeError("the board fell over")
        return observation, sum(map(ord, self.word + action)) % 11 / 10, ended, cut, info


def ranking(episodes):
    return [place / 10 for place in range(len(episodes))]


def scores(outputs, **texts):
    return [None if place == 1 else place / 10 for place in range(len(outputs))]


FEATURES = {
    "algorithm": {name: {"algorithm": {"name": name}, "data": DATA.get(name)} for name in NAMES},
    "family": {name: {"family": name} for name in ("llama", "gpt2", "mixtral", "lfm2", "t5")},
    "weights": {
        "all": {"algorithm": {"num_layers_unfrozen": -1}},
        "top": {"algorithm": {"num_layers_unfrozen": 1}},
        "lora": {"lora": {"r": 2}},
        "weaver": {"memory": LATENTS},
        "trigger": {"memory": LATENTS | {"train": "trigger"}},
    },
    "replies": {
        "free": {},
        "choices": {"env_args": {"info": {"choices": WORDS}}},
        "marker": {"env_args": {"info": {"choices": WORDS, "choices_after": "again"}}},
        "sliding": {"interaction": {"history_turns": 0, "temperature": 0.7}},
    },
    "rewards": {
        "plain": {},
        "judged": {"env_args": {"faults": True}, "group_reward": ranking},
        "scored": {"hooks": {"reward_fn": scores}},
    },
    "update": {
        "one": {"algorithm": {"epochs": 1, "minibatch_size": 0}},
        "many": {"algorithm": {"epochs": 2, "minibatch_size": 3}, "token_budget": 40},
    },
    "terms": {
        "own": {},
        "kl": {"algorithm": {"kl_loss_fn": "k3", "kl_coef": 0.1, "entropy_coef": 0.1}},
        "penalty": {"algorithm": {"kl_penalty_fn": "k1", "kl_target": 0.1, "scale_reward": "running"}},
        "warm-up": {"algorithm": {"sft_warmup_steps": 1, "sft_warmup_dataset": CHATS}},
    },
    "source": {"fresh": {}, "ahead": {"sync_offset": 1}, "replayed": {"buffer": {"replay": 1}}},
}


def settings_of(case):
    return functools.reduce(merged, (FEATURES[feature][value] for feature, value in case.items()))


def is_accepted(case):
    settings = {key: value for key, value in settings_of(case).items() if key not in ("family", "hooks")}
    try:
        return bool(TrainConfig(model="absent", **settings)) and not (takes_no_latents(case) and "memory" in settings)
    except UsageError:
        return False


def takes_no_latents(case):
    return case["family"] in ("lfm2", "t5")


@functools.cache
def cases():
    """Accepted cases, picked one by one for the pairs of values that no earlier one has."""
    chance = random.Random(0)
    drawn = [{feature: chance.choice([*values]) for feature, values in FEATURES.items()} for _ in range(12_000)]
    candidates = [(case, {*itertools.combinations(case.items(), 2)}) for case in drawn if is_accepted(case)]
    uncovered, picked = set().union(*(pairs for _, pairs in candidates)), []
    while uncovered:
        case, pairs = max(candidates, key=lambda candidate: len(candidate[1] & uncovered))
        picked.append(case)
        uncovered -= pairs
    return picked


def check(folder, case):
    """It learns with a ratio of 1, resumes as if it had never stopped, and its model plays as it last did."""
    settings = settings_of(case)
    shape = WIDE if case["family"] == "llama" else {"initializer_range": 0.2}
    model = tiny.folder(folder / "base", settings.pop("family"), training.tokenizer(), **shape)
    sizes = {"groups": 4} if case["algorithm"] in ("ppo", "sft", "dpo", "ilql") else {"groups": 2, "group_size": 4}
    # With a large epsilon AdamW does not blow up the rounding of a gradient that is nearly 0.
    common = {"model": model, "env": Lottery, "optimizer": {"lr": 0.01, "eps": 0.01}, "eval": {"groups": 4}}
    common |= {"steps": 3, "eval_interval": 3, "interaction": {"max_response_length": 6}, **sizes}

    def run(name):
        return training.trainer(folder / name, **merged(common, settings))

    def stop(stats):
        if stats["step"] == 2:
            raise KeyboardInterrupt

    whole = run("whole")
    before, metrics = weights(whole), whole.learn()
    assert all(math.isfinite(line["loss"]) and not line["updates/skipped"] for line in metrics)
    assert not torch.equal(before, weights(whole))
    if case["source"] == "fresh":
        assert all(line.get("logprob_gap", 0) < 1e-4 for line in metrics)

    settings["save_interval"] = 2
    with pytest.raises(KeyboardInterrupt):
        run("parts").learn(log_fn=stop)
    resumed = run("parts")
    assert resumed.progress.step == 2
    resumed.learn()
    torch.testing.assert_close(weights(resumed), weights(whole), atol=1e-4, rtol=0)

    evaluations = lines(folder / "parts/evaluations.jsonl")
    again = evaluate(resumed.config, model=folder / "parts/model", **settings.get("hooks", {}))
    assert [line["step"] for line in evaluations] == [0, 3] and {"step": 3, **again} == evaluations[-1]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", FEATURES["algorithm"])
def test_every_pair_of_features_that_is_accepted_works(tmp_path, subtests, algorithm):
    own = [case for case in cases() if case["algorithm"] == algorithm]
    assert {case["family"] for case in own} == {*FEATURES["family"]}
    for number, case in enumerate(own):
        with subtests.test(" ".join(case.values())):
            check(tmp_path / str(number), case)
