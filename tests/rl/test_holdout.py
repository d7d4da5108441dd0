"""A held-out question was never trained on."""

import json
import random

import numpy as np
import pytest
import training
from hypothesis import given, settings
from hypothesis import strategies as st
from training import Repeat

from turngym.agents import ScriptedAgent
from turngym.envs import UsageError, one_turn
from turngym.envs.tasks.identity import task_identity
from turngym.interactions import InteractionConfig, InteractionManager, read_episodes
from turngym.rl import RolloutConfig, TrainConfig, evaluate
from turngym.rl.evaluation import evaluator_for
from turngym.rl.experience.collector import Collector

AGENT = ScriptedAgent(["1"])


def quiz(numbers):
    return [{"id": at, "prompt": f"q{number}", "answer": number} for at, number in enumerate(numbers)]


def asked(rows):
    return {row["prompt"] for row in rows}


def sides(**game):
    collector = Collector(RolloutConfig(model=None, **game))
    held = collector.split_off().tasks
    return list(collector.tasks), list(held)


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def trainer(folder, **changes):
    return training.trainer(folder, **{"env": None, "reward": "number", "steps": 1, "group_size": 2} | changes)


def played(folder):
    return asked(episode.task for episode in read_episodes(folder))


def evaluated(run, folder, **changes):
    evaluate(run.config, model=AGENT, output_dir=folder, **changes)
    return played(folder)


@pytest.mark.parametrize("count", [1, 19, 20, 333, 10_000])
def test_held_out_rows_and_training_rows_share_out_the_file(count):
    kept, held = sides(env=Repeat, tasks=range(count))
    assert len(held) == min(count // 20, 256) and sorted(kept + held) == list(range(count))


@pytest.mark.parametrize("game", [{"reward": "number"}, {"env": Repeat}])
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(20, 120), st.integers(0, 300), st.randoms(use_true_random=False))
def test_neither_order_nor_repeats_change_what_is_held_out(game, count, repeats, chance):
    numbers = [*range(count), *random.Random(chance.random()).choices(range(count), k=repeats)]
    kept, held = sides(tasks=quiz(random.Random(chance.random()).sample(numbers, len(numbers))), **game)
    assert len(held) == count // 20 and asked(held) == asked(sides(tasks=quiz(range(count)), **game)[1])
    assert sorted(row["answer"] for row in kept) == sorted(n for n in numbers if f"q{n}" not in asked(held))


def test_a_question_is_the_same_as_a_message_and_apart_from_case_and_spacing():
    again = [row | {"prompt": [{"role": "user", "content": f" Q{row['answer']}\n"}]} for row in quiz(range(100))]
    kept, held = sides(tasks=quiz(range(100)) + again, reward="number")
    assert len(kept) == 190 and not {row["answer"] for row in kept} & {row["answer"] for row in held}


@pytest.mark.parametrize("key", ["word", "id"])
def test_rows_with_one_prompt_are_told_apart_by_their_other_columns(key):
    kept, held = sides(env=Repeat, tasks=[{"prompt": "Guess", key: number} for number in range(100)])
    assert (len(kept), len(held)) == (95, 5)


def test_a_tasks_identity_is_its_content():
    assert task_identity({"a": np.arange(2), "b": {1: "x"}}) == task_identity({"b": {1: "x"}, "a": [0, 1]})
    assert len({task_identity(task) for task in ("a", "A", 1, "1", {"a": 1}, [1], None)}) == 7


def test_questions_that_are_named_for_evaluation_leave_training(tmp_path):
    run = trainer(tmp_path, tasks=quiz(range(10)), eval={"tasks": quiz(range(7, 12))})
    assert asked(run.collector.tasks) == asked(quiz(range(7)))
    assert "7 to train on, 5 to evaluate on; 3 more are left out of training" in run.describe()["tasks"]
    run.add_eval_pipeline(quiz([0, 1]))
    assert asked(run.collector.tasks) == asked(quiz(range(2, 10)))


def test_a_run_that_was_given_its_evaluation_rows_in_python_resumes(tmp_path):
    for steps in 1, 2:
        (run := trainer(tmp_path, tasks=quiz(range(40)), steps=steps)).add_eval_pipeline(quiz([50]))
        run.learn()
        assert (len(run.collector.tasks), run.evaluate()["episodes"]) == (40, 1)


def test_evaluating_on_all_the_training_rows_is_allowed_and_said(tmp_path):
    run = trainer(tmp_path, tasks=quiz(range(3)), eval={"tasks": quiz(range(3))})
    assert "3 to train on, 3 to evaluate on" in run.describe()["tasks"]
    assert "none is held out" in run.describe()["tasks"]


def test_a_run_keeps_its_questions_when_its_file_is_sorted_and_extended(tmp_path):
    file = write(tmp_path / "tasks.jsonl", quiz(range(60)))
    (run := trainer(tmp_path / "run", tasks=file, groups=57)).learn()
    held = evaluated(run, tmp_path / "before")
    write(file, quiz(reversed(range(400))))
    assert len(held) == 3 and evaluated(run, tmp_path / "after") == held == asked(quiz(range(60))) - played(
        run.folder.path
    )
    resumed = trainer(tmp_path / "run", tasks=file, groups=57, steps=2)
    assert asked(resumed.collector.tasks) == asked(quiz(range(400))) - held
    assert asked(sides(tasks=file, reward="number")[1]) != held
    successor = Collector(RolloutConfig(model=str(tmp_path / "run"), tasks=file, reward="number"))
    assert asked(successor.split_off().tasks) == held

    write(file, quiz(range(1000, 1060)))
    with pytest.raises(UsageError, match=r"none of the questions .* is in its tasks"):
        evaluate(run.config)


def test_a_question_that_moved_from_training_to_the_evaluation_file_is_left_out(tmp_path):
    files = write(tmp_path / "train.jsonl", quiz(range(4))), write(tmp_path / "test.jsonl", quiz([9]))
    (run := trainer(tmp_path / "run", tasks=files[0], eval={"tasks": files[1]})).learn()
    write(files[0], quiz(range(3)))
    write(files[1], quiz([2, 3, 9, 10]))
    assert evaluated(run, tmp_path / "after") == {"q9", "q10"}


def test_a_file_that_is_given_to_an_evaluation_loses_the_questions_that_the_weights_were_trained_on(tmp_path):
    (run := trainer(tmp_path / "run", tasks=quiz(range(4)), groups=4)).learn()
    assert evaluated(run, tmp_path / "settings", tasks=quiz([2, 3, 9])) == {"q9"}

    trainer(tmp_path / "later", model=str(tmp_path / "run"), tasks=quiz([5])).learn()
    renamed = [{"question": row["prompt"], "answer": 1} for row in quiz([3, 5, 9])]
    game = {"tasks": renamed, "reward": "number", "env_args": {"prompt": "question"}}
    collector = evaluator_for({}, {"model": str(tmp_path / "later"), **game}).collector
    assert list(collector.tasks) == renamed[2:]
    assert collector.evaluation_notes() == ["2 more are left out of evaluation because they are trained on"]


def test_a_run_that_recorded_no_split_keeps_its_row_numbers(tmp_path):
    places, numbers = random.Random(0).sample(range(60), 3), list(range(60))
    numbers[places[0]] = kept_twice = next(n for n in numbers if n not in places)
    file, run = write(tmp_path / "tasks.jsonl", rows := quiz(numbers)), tmp_path / "run"
    trainer(run, tasks=file, groups=57).learn()
    record = json.loads((run / "run.json").read_text())
    del record["split"]
    (run / "run.json").write_text(json.dumps(record | {"rows": 60}))
    (run / "episodes/step-000001.jsonl").unlink()

    (resumed := trainer(run, tasks=file, groups=57, steps=2)).learn()
    assert list(resumed.collector.tasks) == [row for at, row in enumerate(rows) if at not in places]
    assert evaluated(resumed, tmp_path / "same") == asked(quiz(places[1:])) and f"q{kept_twice}" in played(run)
    rows[places[1]], rows[kept_twice + 1] = rows[kept_twice + 1], rows[places[1]]
    write(file, rows)
    assert evaluated(resumed, tmp_path / "moved") == asked(quiz(places[2:]))
    write(file, rows[1:])
    with pytest.raises(UsageError, match=r"on 60 tasks.*not 59"):
        trainer(run, tasks=file, groups=57)

    (run / "eval").mkdir()
    (tmp_path / "same/episodes/step-000000.jsonl").rename(run / "eval/step-000000.jsonl")
    write(file, quiz(range(200)))
    assert evaluated(resumed, tmp_path / "extended") == asked(quiz(places[1:]))


def test_no_member_of_a_mixture_trains_on_what_another_holds_out(tmp_path):
    renamed = [{"question": row["prompt"], "answer": row["answer"]} for row in quiz(range(30, 70))]
    mixture = [
        {"name": "shared", "reward": "number"},
        {"name": "own", "reward": "number", "tasks": renamed, "env_args": {"prompt": "Solve: {question}"}},
        {"name": "named", "reward": "number", "tasks": quiz(range(10, 50)), "eval_tasks": quiz([0, 35, 69])},
        {"name": "small", "reward": "number", "tasks": quiz([100, 101])},
    ]
    collector = Collector(TrainConfig(model=None, env=mixture, tasks=quiz(range(40))))
    other = collector.split_off()
    trained = list(collector.play(AGENT, InteractionConfig(), 600, 1))
    held = list(other.play(AGENT, InteractionConfig(), 100, 1, validation=True))
    assert not {each.task["answer"] for each in trained} & {each.task["answer"] for each in held}
    assert {each.env for each in trained} - {each.env for each in held} == {"small"}


def test_a_mixture_with_too_few_rows_is_not_evaluated_on_its_training_rows(tmp_path):
    mixture = [{"reward": "number", "tasks": quiz(range(5))}]
    assert not trainer(tmp_path, env=mixture, reward=None).evaluator.ready
    assert evaluate(model=AGENT, env=mixture, groups=3)["episodes"] == 3
    with pytest.raises(UsageError, match="too few tasks"):
        InteractionManager(AGENT, InteractionConfig(), True).rollout(mixture)


def test_a_warm_up_on_a_teachers_episodes_leaves_out_the_held_out_questions(tmp_path):
    rows = [row | {"answer": 1} for row in quiz(range(40))]
    manager = InteractionManager(AGENT, InteractionConfig())
    episodes = manager.rollout(one_turn("number"), tasks=rows, groups=40)
    chats = [{"prompt": row["prompt"], "completion": "1"} for row in rows]
    for number, data in enumerate([episodes, chats]):
        run = trainer(tmp_path / str(number), tasks=rows, algorithm={"sft_warmup_steps": 1, "sft_warmup_dataset": data})
        taught, _ = run.strategy.warmup.read(0, 80, run.agent, 1000)
        assert {each.messages[0]["content"] for each in taught} == asked(run.collector.tasks) != asked(rows)
