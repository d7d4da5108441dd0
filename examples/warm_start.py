"""Free-text replies, with no `choices`: learn the form from a weak player, and then the game by reinforcement.

python examples/warm_start.py
"""

import argparse
import random
import re

import gymnasium

from turngym.agents import ScriptedAgent
from turngym.interactions import InteractionConfig, InteractionManager
from turngym.rl import TrainConfig, Trainer


class GuessInWords(gymnasium.Env):
    """Any reply is allowed, but only one such as "Maybe 4" counts as a guess."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret = int(self.np_random.integers(1, 8))
        return "Guess my number, from 1 to 7.", {}

    def step(self, action):
        if not (guess := re.fullmatch(r"Maybe ([1-7])", action.strip())):
            return "That is no guess.", 0.0, False, False, {"success": False}
        won = int(guess[1]) == self.secret
        hint = "Correct." if won else "Higher." if int(guess[1]) < self.secret else "Lower."
        return hint, float(won), won, False, {"success": won}


def careless(request):
    """Halves the range one time in three, and otherwise guesses blindly."""
    low, high, chance = 1, 7, random.Random(request.seed)
    for said, hint in zip(request.messages[1::2], request.messages[2::2], strict=True):
        guess = int(said["content"][-1])
        low, high = (max(low, guess + 1), high) if hint["content"] == "Higher." else (low, min(high, guess - 1))
    return f"Maybe {(low + high) // 2 if chance.random() < 1 / 3 else chance.randint(1, 7)}"


def run(model="HuggingFaceTB/SmolLM2-135M-Instruct", seed=0, warmup=20, steps=20, groups=16, output_dir=None):
    """Train, and return the evaluations: at the start, after the warm-up, and from then on."""
    interaction = InteractionConfig(max_turns=3, max_response_length=6)
    shown = InteractionManager(ScriptedAgent(careless), interaction).rollout(GuessInWords, groups=2560, seed=seed)
    config = TrainConfig(
        model=model,
        env=GuessInWords,
        seed=seed,
        steps=warmup + steps,
        groups=groups,
        interaction=interaction,
        algorithm={"name": "grpo", "entropy_coef": 0.03, "sft_warmup_steps": warmup, "sft_warmup_dataset": shown},
        optimizer={"lr": 5e-5},
        eval={"groups": 256},
        eval_interval=warmup,
        save_interval=0,
        output_dir=output_dir,
    )
    trainer = Trainer(config)
    trainer.learn()
    return trainer.folder.lines("evaluations.jsonl")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    run(**vars(parser.parse_args()))
