"""Episodes from an agent that gives no log-probs are not trained on as if those were 0."""

import json
import math

import pytest
import tiny
import training

from turngym.agents import load_agent
from turngym.interactions import InteractionConfig, InteractionManager, read_episodes


class Generates:
    def __init__(self, model):
        self.generate = model.generate


class Sums(training.Repeat):
    def step(self, action):
        return "", float(sum(map(ord, action)) % 7), True, False, {}


@pytest.mark.parametrize("stored_format", [1, 2])
def test_unknown_logprobs_leave_the_gradient_uncorrected(tmp_path, stored_format):
    words = training.tokenizer()
    agent = load_agent(Generates(tiny.model("llama", words)), words)
    config = InteractionConfig(max_response_length=2, output_dir=tmp_path / "played")
    InteractionManager(agent, config).rollout(Sums, groups=4, group_size=8, seed=0)
    if stored_format == 1:
        (file,) = (tmp_path / "played").rglob("*.jsonl")
        records = [record | {"format": 1} for record in training.lines(file)]
        for sequence in (each for record in records for each in record["sequences"]):
            sequence["logprobs"] = [0] * len(sequence["tokens"])
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    (sequence,) = next(read_episodes(tmp_path / "played")).sequences
    assert list(map(math.isnan, sequence.logprobs)) == list(map(bool, sequence.mask))

    def learned(how):
        settings = {"buffer": {"source": str(tmp_path / "played")}, "algorithm": {"importance_sampling": how}}
        return training.trainer(tmp_path / how, mode="train", steps=1, **settings).learn()[0]

    corrected, plain = learned("auto"), learned("none")
    assert corrected["grad_norm"] == pytest.approx(plain["grad_norm"]) and plain["grad_norm"] > 0
    assert not corrected.keys() & {"entropy", "logprob_gap"}
