"""Which settings count as those of one run."""

import json

import pytest
import training

from turngym.envs import TaskEnv, ToolEnv, UsageError
from turngym.envs.tasks.graders.rewards import exact, number


def trainer(folder, env=TaskEnv, reward=exact, **settings):
    tasks = [{"prompt": "red", "answer": "1"}]
    return training.trainer(folder, env=env, env_args={"reward": reward}, tasks=tasks, groups=1, **settings)


def test_turngyms_own_objects_are_recorded_without_the_module_that_holds_them(tmp_path):
    trainer(tmp_path, steps=1).learn()
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert settings["env"].endswith(" turngym.envs:TaskEnv")
    assert settings["env_args.reward"].endswith(" turngym.envs:exact")


def test_an_object_that_was_recorded_by_its_module_is_the_same_object_and_no_other(tmp_path):
    trainer(tmp_path, steps=1).learn()
    record = (tmp_path / "run.json").read_text().replace("envs:TaskEnv", "envs.task_env:TaskEnv")
    (tmp_path / "run.json").write_text(record.replace("envs:exact", "envs.rewards:exact"))
    with pytest.raises(UsageError, match=r"different run: its env is .*turngym\.envs:TaskEnv"):
        trainer(tmp_path, env=ToolEnv)
    with pytest.raises(UsageError, match=r"different run: its env_args\.reward"):
        trainer(tmp_path, reward=number)
    assert trainer(tmp_path).progress.step == 1
