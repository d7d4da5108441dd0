"""Games small enough for a tiny model to learn in seconds, and a short way to train on them."""

import json
from pathlib import Path

import gymnasium
import tiny
import torch

from turngym.envs import load_object
from turngym.rl import TrainConfig, Trainer

WORDS = ["red", "green", "blue", "gold"]


class Repeat(gymnasium.Env):
    """Shows a word, lets a turn pass, and pays if the next reply starts with that word."""

    def __init__(self, choices=False):
        self.info = {"choices": WORDS} if choices else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.word, self.asked = WORDS[self.np_random.integers(len(WORDS))], False
        return self.word, dict(self.info)

    def step(self, action):
        if not self.asked:
            self.asked = True
            return "again", 0.0, False, False, dict(self.info)
        won = action.split()[:1] == [self.word]
        return "", float(won), True, False, {"success": won}


def chat(word, answer):
    """A game of `Repeat` as messages."""
    roles = ["user", "assistant"] * 2
    return [{"role": role, "content": text} for role, text in zip(roles, [word, word, "again", answer], strict=True)]


def tokenizer():
    return tiny.tokenizer([*WORDS, "again"])


def trainer(folder, family="llama", shape=None, hooks=None, **settings):
    """A quiet trainer of a new tiny model on `Repeat`, in float32 and without evaluation."""
    words = settings.pop("tokenizer", None) or tokenizer()
    defaults = {"env": Repeat, "dtype": "float32", "steps": 2, "eval_interval": 0, "save_interval": 0, "groups": 4}
    settings["model"] = settings.get("model") or tiny.model(family, words, **shape or {})
    settings["interaction"] = {"max_response_length": 2} | settings.get("interaction", {})
    settings["optimizer"] = {"lr": 1e-3} | settings.get("optimizer", {})
    config = TrainConfig(**defaults | settings, tokenizer=words, output_dir=folder)
    made = Trainer(config, **hooks or {})
    made.observers.clear()
    return made


def weights(trained):
    """All that trains, as one vector."""
    return torch.cat([weight.detach().flatten() for weight in trained.learner.weights.trainable.values()])


def first_gradient(made):
    """Learn, and give the gradient of the first optimizer step, before clipping."""
    seen = []

    def keep(optimizer, *arguments):
        seen.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"] if p.grad is not None]))

    made.learner.optimizer.adamw.register_step_pre_hook(keep)
    made.learn()
    return seen[0]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def call(file, name, *arguments):
    """For another process, which cannot import a test module by name."""
    load_object(f"{file}:{name}")(*arguments)
