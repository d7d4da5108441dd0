"""Training from prompts and a reward function, with hooks."""

import pytest
import tiny
import torch
import training

from turngym.envs import UsageError
from turngym.interactions import read_episodes
from turngym.rl import TrainConfig, Trainer, register_trainer, train


def prompted(folder, hooks, family="gpt2", **settings):
    plain = {"env": None, "tasks": ["ab", "cd"], "tokenizer": tiny.tokenizer(template=None), "steps": 1}
    return training.trainer(folder, family, hooks=hooks, **plain | settings)


def only(tokenizer, successors):
    """A logit mask that lets each character be followed only by those listed."""
    mask = torch.ones(len(tokenizer), len(tokenizer), dtype=torch.bool)
    for before, afters in successors.items():
        mask[tokenizer.encode(before)[0], tokenizer.encode(afters)] = False
    return mask


@pytest.mark.parametrize(("family", "separator"), [("gpt2", ""), ("t5", "<sep>")])
def test_reward_fn_scores_a_whole_step_with_the_tasks_columns(tmp_path, family, separator):
    calls = []

    def reward_fn(samples, prompts, outputs, worth, tokenizer):
        calls.append(len(samples))
        assert tokenizer.encode("a")
        assert samples == [prompt + separator + output for prompt, output in zip(prompts, outputs, strict=True)]
        return torch.tensor(worth)

    tasks = [{"prompt": "ab", "worth": 2.0}, {"prompt": "cd", "worth": 4.0}]
    (stats,) = prompted(tmp_path, {"reward_fn": reward_fn}, family, tasks=tasks).learn()
    assert calls == [32] and stats["reward/mean"] == 3
    assert {(each.task["prompt"], each.reward) for each in read_episodes(tmp_path)} == {("ab", 2), ("cd", 4)}


def test_reward_fn_may_pay_each_token_and_a_missing_score_never_pays(tmp_path):
    hooks = {"reward_fn": lambda samples, **columns: [None, *[[0.25, 2.0]] * (len(samples) - 1)]}
    trainer = prompted(tmp_path, hooks | {"logit_mask": only(tiny.tokenizer(), dict.fromkeys("bdxy", "xy"))})
    batch = trainer.strategy.sample(1).batch
    unscored, *scored = batch.rewards.tolist()
    assert scored == [[0.25, 2.0]] * 31 and sum(unscored) < 0
    assert [each.error for each in read_episodes(tmp_path) if each.failed] == ["reward_fn returned None"]


def test_a_reward_fn_that_returns_too_few_scores_is_named(tmp_path):
    with pytest.raises(UsageError, match="one score for each of its 32 samples"):
        prompted(tmp_path, {"reward_fn": lambda **texts: [1.0]}).learn()


def test_the_logit_mask_binds_sampling_and_training_and_stops_cut_the_text(tmp_path):
    seen = set()
    mask = only(tiny.tokenizer(), {"b": "xy", "d": "xy", "x": " ", "y": " ", " ": "!?", "!": "z", "?": "z"})
    hooks = {"reward_fn": lambda outputs, **texts: seen.update(outputs) or [len(set(o) & {"x"}) for o in outputs]}
    hooks |= {"logit_mask": mask, "stop_sequences": ["!", "?"]}
    trainer = prompted(tmp_path, hooks, interaction={"max_response_length": 9})
    (stats,) = trainer.learn()
    assert seen == {"x", "y"} == set(trainer.sample(["ab"], n_samples=16))
    assert stats["logprob_gap"] < 1e-5 and stats["grad_norm"] > 0


def test_sample_answers_each_prompt_in_order_up_to_a_length(tmp_path):
    trainer = prompted(tmp_path, {"logit_mask": only(tiny.tokenizer(), {"a": "aA", "A": "aA", "b": "bB", "B": "bB"})})
    assert [text.lower() for text in trainer.sample(["a", "b"], length=3)] == ["aaa", "bbb"]
    assert [text.lower() for text in trainer.sample(["a", "b"], 1, 5)] == list("ababa")
    assert trainer.sample(["a"], 30) != trainer.sample(["a"], 30)


def test_learn_calls_its_hooks_and_logs_metric_fn_at_each_evaluation(tmp_path):
    hooks = {
        "reward_fn": lambda prompts, **texts: [*map(len, prompts)],
        "metric_fn": lambda prompts, **texts: {"e": [p.count("e") for p in prompts]},
    }
    trainer = prompted(tmp_path, hooks, steps=3, eval_interval=2)
    trainer.add_eval_pipeline(["eee", "zzzzz"])
    logged, saved, evaluated = [], [], []
    trainer.learn(logged.append, saved.append, lambda same: evaluated.append(same.progress.step))
    assert evaluated == [0, 2, 3] and [line["reward/mean"] for line in logged] == [2, 2, 2]
    assert (logged[-1]["eval/reward/mean"], logged[-1]["eval/metrics/e"]) == (4, 1.5)
    assert saved[-1]["model"] is trainer.agent.model and saved[-1]["directory"].name == "step-000003"


def test_push_to_store_gives_an_offline_algorithm_its_data(tmp_path):
    trainer = prompted(
        tmp_path, {}, algorithm="sft", tasks=None, steps=30, optimizer={"lr": 0.01}, eval={"temperature": 0}
    )
    with pytest.raises(UsageError, match="set data"):
        trainer.learn()
    trainer.push_to_store([["q", "ok"]])
    trainer.learn()
    assert trainer.sample(["q"], 8) == ["ok"]


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("ppo", {"reward_fn": lambda outputs, **texts: [*map(len, outputs)], "prompts": ["a"]}),
        ("ilql", {"samples": ["ab", ["a", "c"]], "rewards": [0, 1]}),
        ("sft", {"samples": ["ab"]}),
    ],
)
def test_train_picks_the_algorithm_from_what_it_is_given(tmp_path, name, given):
    short = {"steps": 1, "groups": 2, "interaction": {"max_response_length": 2}}
    trainer = train(tiny.folder(tmp_path / "model"), output_dir=tmp_path / "run", **short, **given)
    assert trainer.config.algorithm.name == name and trainer.folder.finished


def test_a_registered_trainer_is_found_by_its_lower_case_name(tmp_path):
    @register_trainer
    class Mine(Trainer):
        pass

    config = TrainConfig(
        model=tiny.folder(tmp_path / "model"), trainer="mine", algorithm="sft", steps=1, output_dir=tmp_path / "run"
    )
    assert type(train(samples=["ab"], config=config)) is Mine
