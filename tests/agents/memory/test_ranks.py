"""A memory that trains under torchrun, held to the weights of one rank."""

import sys
from pathlib import Path

import pytest
import scaling
import torch
import training
from safetensors.torch import load_file

SMALL = {"prompt_latents_len": 2, "inference_latents_len": 1, "r": 4, "delimiters": ["d"]}
CASES = {
    "weaver": {"memory": SMALL | {"max_prompt_aug_num": 1}, "algorithm": {"kl_coef": 0.1}},
    "critic": {"memory": SMALL, "algorithm": {"name": "ppo", "minibatch_size": 3}},
    "trigger": {"memory": SMALL | {"train": "trigger"}, "algorithm": {"entropy_coef": 0.1}, "groups": 3},
    "idle_rank": {"memory": SMALL, "algorithm": "sft", "data": [training.chat("red", "red")], "groups": 1},
}


def learn(folder, case):
    common = {
        "env_args": {"choices": True},
        "optimizer": {"lr": 1e-2, "eps": 1e-2},
        "shape": {"initializer_range": 0.2},
    }
    made = training.trainer(folder / case, **common | CASES[case])
    assert all(line["grad_norm"] > 0 for line in made.learn())


@pytest.mark.slow
def test_two_ranks_train_the_memory_that_one_does(tmp_path):
    with scaling.running(*scaling.torchrun(__file__, tmp_path / "two"), log=tmp_path / "log") as process:
        assert process.wait(900) == 0, (tmp_path / "log").read_text()
    for case in CASES:
        learn(tmp_path / "one", case)
        one, two = (load_file(tmp_path / run / case / "model/memory.safetensors") for run in ("one", "two"))
        torch.testing.assert_close(one, two, rtol=0, atol=2e-5)


if __name__ == "__main__":
    for name in CASES:
        learn(Path(sys.argv[1]), name)
