"""A step of each algorithm example on a tiny model. Their learning is measured in docs/algorithms.md."""

from pathlib import Path

import pytest
import tiny

from turngym.envs import load_object

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.slow


def test_the_warm_start_example_warms_up_and_then_plays(tmp_path):
    run = load_object(f"{EXAMPLES}/warm_start.py:run")
    evaluations = run(tiny.folder(tmp_path / "model"), warmup=1, steps=1, groups=1, output_dir=tmp_path / "run")
    assert [line["step"] for line in evaluations] == [0, 1, 2]
    assert [file.name for file in (tmp_path / "run/episodes").iterdir()] == ["step-000002.jsonl"]


@pytest.mark.parametrize(("algorithm", "key"), [("ppo", "reward/mean"), ("ilql", "reward/mean@beta=4")])
def test_the_encoder_decoder_example_trains_and_evaluates(tmp_path, algorithm, key):
    run = load_object(f"{EXAMPLES}/encoder_decoder.py:run")
    evaluations = run(algorithm, tiny.folder(tmp_path / "model", "t5"), steps=1, output_dir=tmp_path / "run")
    assert [key in line for line in evaluations] == [True, True]
