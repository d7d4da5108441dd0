import random

import pytest
import tiny
import training
from training import WORDS, Repeat, chat, lines

from turngym.agents import ScriptedAgent
from turngym.envs import UsageError
from turngym.interactions import read_episodes
from turngym.rl import evaluate

GUESSER = ScriptedAgent(lambda request: random.Random(request.seed).choice(WORDS))


def test_chance_is_measured_with_its_interval_and_pass_at_k():
    results = evaluate(model=GUESSER, env=Repeat, groups=200, group_size=4)
    assert results["episodes"] == 800 and results["turns/mean"] == 2
    assert results["reward/low"] < 0.25 < results["reward/high"] < 0.32
    assert [results[f"pass@{k}"] for k in (1, 2, 4)] == pytest.approx([1 - 0.75**k for k in (1, 2, 4)], abs=0.07)


def test_a_run_evaluates_first_last_and_between_on_rows_and_seeds_of_its_own(tmp_path):
    trainer = training.trainer(tmp_path, tasks=list(range(40)), steps=3, groups=20, group_size=2, eval_interval=2)
    trainer.learn()
    trained, tested = list(read_episodes(tmp_path)), list(read_episodes(tmp_path / "eval"))
    assert [line["step"] for line in lines(tmp_path / "evaluations.jsonl")] == [0, 2, 3]
    assert len({each.task for each in trained}) == 38 and len({each.task for each in trained + tested}) == 40
    assert not {each.seed for each in trained} & {each.seed for each in tested}

    again = evaluate(trainer.config, model=tmp_path / "model", output_dir=tmp_path / "again")
    assert {each.task for each in read_episodes(tmp_path / "again")} == {each.task for each in tested}
    assert {"step": 3, **again} == lines(tmp_path / "evaluations.jsonl")[-1]
    assert evaluate(trainer.config, tasks=list(range(50)))["episodes"] == 50 - 38


def test_training_rows_are_never_passed_off_as_held_out(tmp_path):
    trainer = training.trainer(tmp_path, tasks=[1, 2, 3], eval_interval=1)
    trainer.learn()
    assert lines(tmp_path / "evaluations.jsonl") == []
    with pytest.raises(UsageError, match="too few tasks"):
        evaluate(trainer.config)


def test_evaluation_has_its_own_environment_arguments_and_sampling(tmp_path):
    settings = {"env_args": {"choices": True}, "temperature": [0, 0.5], "groups": 3}
    results = training.trainer(tmp_path, eval=settings).evaluate(tmp_path)
    assert {"reward/mean@temperature=0", "reward/mean@temperature=0.5"} <= results.keys()
    episodes = list(read_episodes(tmp_path / "temperature=0.5"))
    assert {(each.temperature, turn.stop) for each in episodes for turn in each.turns} == {(0.5, "choice")}


def test_ilql_steers_sampling_by_beta_even_from_a_saved_model(tmp_path):
    data = [{"messages": chat("red", word)[2:], "reward": word == "gold"} for word in WORDS]
    settings = {"env": None, "reward": "exact", "data": data, "algorithm": {"name": "ilql", "alpha": 1.0}}
    held_out = {"tasks": [{"prompt": "again", "answer": "gold"}], "group_size": 32, "beta": [0, 20]}
    trainer = training.trainer(tmp_path, steps=40, optimizer={"lr": 0.01}, eval=held_out, **settings)
    trainer.learn()
    results = trainer.evaluate()
    assert results["reward/mean@beta=0"] < 0.6 and results["reward/mean@beta=20"] > 0.9
    assert trainer.agent.guide is None
    assert evaluate(trainer.config, model=tmp_path / "model") == results


def test_a_model_is_evaluated_on_every_row_of_a_file_once(tmp_path):
    (tmp_path / "tasks.csv").write_text("prompt,answer\na,x\nb,y\nc,x\n")
    results = evaluate(model=ScriptedAgent(["x"]), tasks=tmp_path / "tasks.csv", reward="exact")
    assert results["episodes"] == 3 and results["success/mean"] == pytest.approx(2 / 3)
    with pytest.raises(UsageError, match="need a reward"):
        evaluate(model=tiny.folder(tmp_path / "model"), tasks=tmp_path / "tasks.csv")
