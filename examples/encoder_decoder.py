"""flan-t5-small learns to pick the animal of two words: `python examples/encoder_decoder.py ppo`, or `ilql`.

The prompt never says what is wanted. PPO is evaluated on new words. ILQL is evaluated on new pairs of the same words,
since its Q heads know nothing of a token that was never an action.
"""

import argparse
import itertools

from turngym.rl import train

ANIMALS = "cat dog horse bird fish cow lion bear sheep rabbit wolf duck pig deer goat tiger".split()  # noqa: SIM905
THINGS = "table chair lamp door spoon clock book shoe bottle window pencil truck hat bed phone knife".split()  # noqa: SIM905


def prompts(animals, things):
    pairs = (order for pair in itertools.product(animals, things) for order in (pair, pair[::-1]))
    return [{"prompt": f"Pick one word: {one} or {other}", "words": [one, other]} for one, other in pairs]


def reward_fn(outputs, words, **columns):
    return [
        float(output.strip() in ANIMALS and output.strip() in pair) for output, pair in zip(outputs, words, strict=True)
    ]


def run(algorithm, model="google/flan-t5-small", steps=None, output_dir=None):
    """Train, and return the first evaluation and the last."""
    tasks = prompts(ANIMALS[:11], THINGS[:11])
    common = {
        "reward_fn": reward_fn,
        "interaction": {"max_response_length": 4},
        "save_interval": 0,
        "output_dir": output_dir,
    }
    if algorithm == "ppo":
        settings = {
            "prompts": tasks,
            "eval_prompts": prompts(ANIMALS[11:], THINGS[11:]),
            "groups": 64,
            "steps": steps or 12,
            "optimizer": {"lr": 3e-4},
            "eval": {"group_size": 4},
        }
    else:
        held_out = tasks[::10] + tasks[1::10]  # Both orders of every fifth pair.
        samples = [[task["prompt"], word] for task in tasks if task not in held_out for word in task["words"]]
        settings = {
            "samples": samples,
            "rewards": [float(word in ANIMALS) for _, word in samples],
            "eval_prompts": held_out,
            "algorithm": {"name": "ilql", "alpha": 0.5, "two_qs": False},
            "groups": 32,
            "steps": steps or 50,
            "optimizer": {"lr": 3e-4},
            "eval": {"group_size": 4, "beta": [0, 1, 4]},
        }
    return train(model, **common, **settings).folder.lines("evaluations.jsonl")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=["ppo", "ilql"])
    run(**vars(parser.parse_args()))
