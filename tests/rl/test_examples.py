"""A step of each algorithm example on a tiny model. Their learning is measured in docs/algorithms.md."""

from pathlib import Path

import pytest
import tiny
from safetensors.torch import load_file
from training import lines

from turngym.envs import load_object

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


def test_the_warm_start_example_warms_up_and_then_plays(tmp_path):
    run = load_object(f"{EXAMPLES}/warm_start.py:run")
    evaluations = run(tiny.folder(tmp_path / "model"), warmup=1, steps=1, groups=1, output_dir=tmp_path / "run")
    assert [line["step"] for line in evaluations] == [0, 1, 2]
    assert [file.name for file in (tmp_path / "run/episodes").iterdir()] == ["step-000002.jsonl"]
    warm_up, played = lines(tmp_path / "run/metrics.jsonl")
    assert warm_up["grad_norm"] > 0 and warm_up["data/passes"] > 0 and "data/passes" not in played


@pytest.mark.parametrize(("algorithm", "key"), [("ppo", "reward/mean"), ("ilql", "reward/mean@beta=4")])
def test_the_encoder_decoder_example_trains_and_evaluates(tmp_path, algorithm, key):
    run, model = load_object(f"{EXAMPLES}/encoder_decoder.py:run"), tiny.folder(tmp_path / "model", "t5")
    evaluations = run(algorithm, model, steps=1, output_dir=tmp_path / "run")
    (stats,) = lines(tmp_path / "run/metrics.jsonl")
    assert stats["grad_norm"] > 0
    before, after = (load_file(Path(each, "model.safetensors")) for each in (model, tmp_path / "run/model"))
    assert {"encoder", "decoder"} <= {name.split(".")[0] for name in before if not before[name].equal(after[name])}
    assert [line["step"] for line in evaluations] == [0, 1] and all(0 <= line[key] <= 1 for line in evaluations)


def test_the_encoder_decoder_example_pays_only_for_the_animal_that_was_offered():
    reward_fn = load_object(f"{EXAMPLES}/encoder_decoder.py:reward_fn")
    assert reward_fn([" cat", "lamp", "dog", "cat lamp"], [["cat", "lamp"]] * 4) == [1, 0, 0, 0]
