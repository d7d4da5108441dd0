"""Every algorithm learns, by its defaults. Run with -s to see the reward that each reaches."""

from pathlib import Path

import gymnasium
import pytest
import tiny
import training
from training import WORDS, chat

from turngym.envs import load_object
from turngym.rl import register_loss
from turngym.rl.algorithms import losses
from turngym.rl.registry import ALGORITHMS

ROOMS = [f"room{number}" for number in range(7)]
SHAPE = {"hidden_size": 64, "initializer_range": 0.1}
DATA = {
    "sft": [{"messages": chat(word, word)} for word in WORDS],
    "mix": [{"messages": chat(word, word)} for word in WORDS],
    "dpo": [
        {"chosen": chat(word, word), "rejected": chat(word, other)}
        for word in WORDS
        for other in [*WORDS, ""]
        if other != word
    ],
    "ilql": [{"messages": chat(word, other), "reward": word == other} for word in WORDS for other in WORDS],
}
STEPS = {"rft": 13, "ppo": 10, "dapo": 15, "ilql": 150}


def learned(folder, algorithm, steps, lr=5e-4, **settings):
    """Held-out reward at each evaluation."""
    groups = ALGORITHMS[algorithm if isinstance(algorithm, str) else algorithm["name"]].groups
    usual = {"shape": SHAPE, "groups": groups, "eval_interval": steps, "eval": {"groups": 256}}
    training.trainer(folder, algorithm=algorithm, steps=steps, optimizer={"lr": lr}, **usual | settings).learn()
    return [line["reward/mean"] for line in training.lines(folder / "evaluations.jsonl")]


class Corridor(gymnasium.Env):
    """Seven rooms of four doors: one leads on, one back, and two nowhere. Only leaving the last room pays."""

    def reset(self, *, seed=None, options=None):
        self.room = 0
        return ROOMS[0], {"choices": WORDS}

    def step(self, action):
        door = (WORDS.index(action) + self.room * 3) % 4
        self.room = max(0, self.room + (door == 0) - (door == 1))
        left = self.room == len(ROOMS)
        return "" if left else ROOMS[self.room], float(left), left, False, {"choices": WORDS}


@register_loss
def flipped(now, batch, config):
    return -losses.ppo(now, batch, config)[0]


@pytest.mark.slow
def test_free_text_replies_learn_to_repeat_a_word_and_do_not_with_the_sign_flipped(tmp_path):
    before, after = learned(tmp_path / "right", "grpo", 80)
    _, wrong = learned(tmp_path / "wrong", {"name": "grpo", "loss": "flipped"}, 80)
    print(f"\nFIGURE repeat: {before:.2f} -> {after:.2f}, flipped {wrong:.2f}")
    assert wrong < before < 0.25
    assert after >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "grpo ppo rloo reinforce++ remax opmd dapo gspo cispo gigpo rebn mix rft sft dpo ilql".split(),  # noqa: SIM905
)
def test_an_algorithm_closes_half_the_gap_to_the_best_reward(tmp_path, name):
    settings = {"env_args": {"choices": True}, "interaction": {"max_response_length": 512}, "data": DATA.get(name)}
    before, after = learned(tmp_path, name, STEPS.get(name, 30), 3e-3 if name == "ilql" else 5e-4, **settings)
    print(f"\nFIGURE {name}: {before:.2f} -> {after:.2f}")
    assert after >= (before + 1) / 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("name", ["grpo", "gigpo", "rebn"])
def test_a_long_game_with_one_reward_at_its_end_is_learned(tmp_path, name, seed):
    words, interaction = tiny.tokenizer([*WORDS, *ROOMS]), {"max_turns": 30, "history_turns": 0}
    game = {"env": Corridor, "tokenizer": words, "interaction": interaction, "shape": {"hidden_size": 64, "seed": seed}}
    settings = {"seed": seed, "groups": 2, "group_size": 16, "eval_interval": 10, "eval": {"groups": 64}}
    rewards = learned(tmp_path, name, 20, 1e-3, **game, **settings)
    print(f"\nFIGURE corridor {name} {seed}:", *(f"{reward:.2f}" for reward in rewards))
    assert rewards[-1] >= (rewards[0] + 1) / 2


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "key", "target"), [("ppo", "", 0.95), ("ilql", "@beta=100", 0.85)])
def test_randomwalks_become_shortest_paths(tmp_path, algorithm, key, target):
    """A random walk scores under 0.4. Rounding decides whether a run settles on a wrong path for one of its 20 starts,
    which costs it 0.05. So every seed may lose two starts, and the best must reach the target.
    """
    run = load_object(f"{Path(__file__).parents[3]}/examples/randomwalks.py:run")
    reached = [run(algorithm, seed, tmp_path / str(seed))[f"metrics/optimality{key}"] for seed in range(3)]
    print(f"\nFIGURE randomwalks {algorithm}:", *(f"{each:.3f}" for each in reached))
    assert max(reached) >= target and min(reached) >= target - 0.1
