"""Real ranks under torchrun, held to the weights of one."""

import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import scaling
import torch
from safetensors.torch import load_file
from scaling import running
from training import WORDS, Repeat, chat, lines, trainer

from turngym.interactions import read_episodes
from turngym.rl.learner.ranks import Ranks

PAIRS = [{"chosen": chat(word, word), "rejected": chat(word, "again")} for word in WORDS]
WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
"""Wide enough for the CPU's kernels."""
CASES = {
    "wide": {"shape": WIDE, "algorithm": {"kl_coef": 0.1}},
    "grpo": {"token_budget": 24, "eval_interval": 1, "eval": {"groups": 4}},
    "idle_rank": {"groups": 1, "shape": {"tie_word_embeddings": True}},
    "ppo": {"algorithm": {"name": "ppo", "minibatch_size": 3, "num_layers_unfrozen": 1}, "groups": 7},
    "lora": {"lora": {"r": 2}, "algorithm": {"kl_coef": 0.1}, "family": "gpt2"},
    "dpo": {"algorithm": "dpo", "data": PAIRS, "env": None, "env_args": {}, "groups": 3},
    "ilql": {"algorithm": "ilql", "data": [{"messages": chat(w, w), "reward": len(w)} for w in WORDS], "groups": 3},
    "ahead": {"sync_offset": 1, "algorithm": "dapo", "group_size": 4, "steps": 3},
}


def learn(folder, case, **changes):
    """With a large epsilon AdamW passes on the gradient's scale, and does not blow up its rounding."""
    common = {"env_args": {"choices": True}, "optimizer": {"lr": 1e-2, "eps": 1e-2, "max_grad_norm": 0.5}}
    return trainer(folder, **common | CASES[case] | changes).learn()


def on_three_ranks(folder):
    """The rows of a weight do not divide evenly among three, and an adapter has fewer."""
    for run in sorted(folder.iterdir()):
        case, shard = run.name.split("-")
        learn(run, case, shard=shard == "True", steps=3)


def on_two_ranks(folder):
    for shard in False, True:
        for case in CASES:
            learn(folder / f"{case}-{shard}", case, shard=shard)
        learn(folder / f"bfloat16-{shard}", "wide", shard=shard, dtype="bfloat16")
    for case in "ppo", "lora":
        learn(folder / f"{case}-from-one", case, shard=True, steps=3)
        learn(folder / f"{case}-to-one", case, shard=True, steps=1)


def torchrun(*arguments, log, ranks=2):
    with running(*scaling.torchrun(*arguments, ranks=ranks), log=log) as process:
        return process.wait(900)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for case in "ppo", "lora":
        learn(folder / f"{case}-from-one", case, steps=1)
    assert torchrun(__file__, folder, log=folder / "log") == 0, (folder / "log").read_text()
    for case in "ppo", "lora":
        for shard in False, True:
            shutil.copytree(folder / f"{case}-to-one", folder / f"three/{case}-{shard}")
    assert torchrun(__file__, folder / "three", log=folder / "log", ranks=3) == 0, (folder / "log").read_text()
    return folder


def assert_same_weights(first, second):
    files = sorted(file.name for file in (first / "model").glob("*.safetensors"))
    assert files == sorted(file.name for file in (second / "model").glob("*.safetensors")) != []
    for name in files:
        torch.testing.assert_close(*(load_file(run / "model" / name) for run in (first, second)), rtol=0, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_weights_and_the_logs_of_one(runs, tmp_path, case):
    expected = learn(tmp_path, case)
    assert all(line["grad_norm"] > 0 for line in expected)
    for run in runs / f"{case}-False", runs / f"{case}-True":
        assert_same_weights(run, tmp_path)
        for line, wanted in zip(lines(run / "metrics.jsonl"), expected, strict=True):
            wanted = {key: value for key, value in wanted.items() if not key.startswith("time/")}
            assert {key: line[key] for key in wanted} == pytest.approx(wanted, abs=1e-4)
        assert lines(run / "evaluations.jsonl") == lines(tmp_path / "evaluations.jsonl")
        if (tmp_path / "episodes").exists():
            assert len(list(read_episodes(run))) == len(list(read_episodes(tmp_path)))


@pytest.mark.slow
def test_in_bfloat16_two_ranks_have_the_gradient_of_one(runs, tmp_path):
    expected, _ = learn(tmp_path, "wide", dtype="bfloat16")
    for shard in False, True:
        first, second = lines(runs / f"bfloat16-{shard}/metrics.jsonl")
        assert first["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.02)
        assert second["logprob_gap"] < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ppo", "lora"])
def test_a_checkpoint_resumes_on_another_number_of_ranks(runs, tmp_path, case):
    assert (runs / f"{case}-to-one/checkpoints/step-000001/optimizer-00001.safetensors").exists()
    learn(tmp_path, case, steps=3)
    learn(runs / f"{case}-to-one", case, steps=3)
    for run in f"{case}-to-one", f"{case}-from-one", f"three/{case}-False", f"three/{case}-True":
        assert_same_weights(runs / run, tmp_path)


class Fatal(Repeat):
    """Kills the second rank in its third step, once."""

    resets = 0

    def __init__(self, mark):
        super().__init__(choices=True)
        self.mark = Path(mark)

    def reset(self, **arguments):
        Fatal.resets += 1
        if os.environ.get("RANK") == "1" and Fatal.resets > 32 and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().reset(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_when_a_rank_dies_the_run_ends_with_the_cause_and_resumes(tmp_path, shard):
    from turngym.cli.main import main

    run, log = tmp_path / "run", tmp_path / "log"
    values = scaling.settings(scaling.model_folder(tmp_path / "model"), run, steps=4, groups=4, save_interval=1)
    values |= {"env": f"{__file__}:Fatal", "env_args": {"mark": str(tmp_path / "mark")}, "shard": shard}
    values |= {"group_size": 8}
    file = scaling.config_file(tmp_path / "run.toml", values | {"optimizer": {"lr": 1e-2, "eps": 1e-2}})
    assert torchrun("-m", "turngym.cli", "train", file, log=log) != 0
    assert "SIGKILL" in log.read_text()
    assert "resumes from" in log.read_text()
    assert torchrun("-m", "turngym.cli", "train", file, log=log) == 0, log.read_text()
    assert "resuming after step 2" in log.read_text()
    assert main(["train", file, "--output-dir", str(tmp_path / "whole")]) == 0
    assert_same_weights(run, tmp_path / "whole")


def test_every_group_goes_to_one_rank_and_loads_differ_by_less_than_the_largest():
    chance = random.Random(0)
    for _ in range(200):
        count, costs = chance.randint(1, 8), [chance.randint(1, 1000) for _ in range(chance.randint(1, 40))]
        shares = [Ranks(index, count).share(costs) for index in range(count)]
        loads = [sum(costs[item] for item in share) for share in shares]
        assert sorted(item for share in shares for item in share) == list(range(len(costs)))
        assert max(loads) - min(loads) <= max(costs)


if __name__ == "__main__":
    (on_two_ranks if os.environ["WORLD_SIZE"] == "2" else on_three_ranks)(Path(sys.argv[1]))
