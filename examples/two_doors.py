"""Two rooms in turn, each with a thing in it. After an animal the left door is open, and after a tool the right.

Nobody says so, and a wrong door ends the game, so guessing wins one in four. Run this file to teach the rule to a
latent memory and to plain LoRA, each by GRPO and by SFT, and to test them on words that training never showed.
"""

import tempfile
from pathlib import Path

import gymnasium

ANIMALS = "cat dog horse cow pig sheep goat lion tiger bear wolf fox deer rabbit monkey frog duck eagle whale shark"
TOOLS = (
    "hammer saw drill knife axe shovel wrench rake broom brush spoon fork needle ladder bucket rope pen ruler lamp nail"
)
DOORS = {word: door for words, door in ((ANIMALS, "left"), (TOOLS, "right")) for word in words.split()}
SYSTEM = "Pick a door, left or right."


class TwoDoors(gymnasium.Env):
    def __init__(self, held_out=False):
        self.words = [word for at, word in enumerate(DOORS) if (at % 4 == 3) == held_out]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rooms = self.np_random.choice(self.words, 2, replace=False).tolist()
        return f"You see a {self.rooms[0]}.", {"system": SYSTEM, "choices": ["left", "right"]}

    def step(self, action):
        right = action == DOORS[self.rooms.pop(0)]
        if right and self.rooms:
            return f"You see a {self.rooms[0]}.", 0.5, False, False, {"choices": ["left", "right"]}
        return "You are out." if right else "It is locked.", 0.5 * right, True, False, {"success": right}


def demonstrations(count=256):
    """Perfect games on the training words, as chats."""
    env, chats = TwoDoors(), []
    for seed in range(count):
        observation, ended, messages = env.reset(seed=seed)[0], False, [{"role": "system", "content": SYSTEM}]
        while not ended:
            action = DOORS[env.rooms[0]]
            messages += [{"role": "user", "content": observation}, {"role": "assistant", "content": action}]
            observation, _, ended, _, _ = env.step(action)
        chats.append({"messages": messages})
    return chats


def main():
    from turngym.rl import TrainConfig, Trainer, read_settings

    settings = read_settings(Path(__file__).with_suffix(".toml"))
    sft = {"algorithm": "sft", "data": demonstrations(), "group_size": 1}
    for part, weights in {"weaver": {}, "LoRA": {"memory": None, "lora": {}}}.items():
        for name, algorithm in {"SFT": sft, "GRPO": {}}.items():
            with tempfile.TemporaryDirectory() as folder:
                trainer = Trainer(TrainConfig(**settings | weights | algorithm, output_dir=folder))
                trainer.observers.clear()
                trainer.learn()
                before, after = (line["success/mean"] for line in trainer.folder.lines("evaluations.jsonl"))
            print(f"{part} by {name}: held-out success goes from {before:.0%} to {after:.0%}", flush=True)


if __name__ == "__main__":
    main()
