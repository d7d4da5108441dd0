"""What an algorithm's record says is what its loss is given in a real step."""

import pytest
import training
from training import WORDS, chat

from turngym.envs import UsageError
from turngym.rl import Algorithm, TrainConfig
from turngym.rl.registry import ALGORITHMS, LOSSES

CHATS = [{"messages": chat(word, word)} for word in WORDS]
PAIRS = [{"chosen": chat(word, word), "rejected": chat(word, "again again")} for word in WORDS]


class Sums(training.Repeat):
    def step(self, action):
        return "", float(sum(map(ord, action)) % 7), True, False, {}


@pytest.fixture
def given_to_loss(tmp_path, monkeypatch):
    """Trains for a step, and gives the prediction and the batch of each call of the algorithm's own loss."""

    def run(name, data, **options):
        calls, loss = [], LOSSES[ALGORITHMS[name].loss]

        def watched(now, batch, config):
            calls.append((now, batch))
            return loss(now, batch, config)

        monkeypatch.setitem(LOSSES.parts, ALGORITHMS[name].loss, watched)
        training.trainer(tmp_path, env=Sums, algorithm={"name": name, **options}, data=data, steps=1).learn()
        return calls

    return run


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("grpo", None, {"played rows", "advantages"}),
        ("ppo", None, {"played rows", "advantages", "values", "reference"}),
        ("mix", CHATS, {"played rows", "advantages", "rows of data"}),
        ("sft", CHATS, {"rows of data"}),
        ("dpo", PAIRS, {"rows of data", "reference"}),
    ],
)
def test_a_loss_is_given_what_its_algorithm_needs_and_no_more(given_to_loss, name, data, expected):
    found = set()
    for now, batch in given_to_loss(name, data):
        present = {
            "played rows": not batch.expert_mask.all(),
            "rows of data": batch.expert_mask.any(),
            "advantages": batch.advantages.any(),
            "reference": batch.ref_logprobs.any(),
            "values": "values" in now.heads,
        }
        found |= {what for what, is_there in present.items() if is_there}
    assert found == expected


def test_shuffling_into_minibatches_keeps_each_pair_together_and_in_order(given_to_loss):
    calls = given_to_loss("dpo", PAIRS, minibatch_size=1, epochs=2)
    assert len(calls) == 2 * len(PAIRS)
    for _, batch in calls:
        chosen, rejected = batch.lengths.tolist()
        assert chosen < rejected and batch.actions[0, 0] == batch.actions[1, 0]


def test_a_record_decides_which_settings_are_refused(monkeypatch):
    class Stricter(Algorithm):
        def check_config(self, config):
            super().check_config(config)
            if config.seed:
                raise UsageError("the seed must be 0")

    class Laxer(Algorithm):
        def check_config(self, config):
            pass

    for record in Stricter("stricter", "grpo"), Laxer("laxer", "grpo"):
        monkeypatch.setitem(ALGORITHMS.parts, record.name, record)
    for settings, message in ({"seed": 1}, "seed must be 0"), ({"group_size": 1}, "at least 2"):
        with pytest.raises(UsageError, match=message):
            TrainConfig(model="m", algorithm="stricter", **settings)
        TrainConfig(model="m", algorithm="laxer", **settings)
