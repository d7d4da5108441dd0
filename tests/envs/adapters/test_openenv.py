"""The OpenEnv adapter against OpenEnv's real server, which has a venv of its own because it needs mcp 1."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest
import tiny
from playing import play_all

from turngym.cli.main import main
from turngym.envs import EnvError, EnvPool, UsageError
from turngym.envs.adapters.openenv import OpenEnv

pytestmark = pytest.mark.slow
PYTHON = Path(__file__).parents[3] / ".venv-openenv/bin/python"


@contextlib.contextmanager
def serving(sessions=8, field="str"):
    assert PYTHON.exists(), "OpenEnv is not installed; `make test-all` installs it"
    command = [PYTHON, Path(__file__).with_name("openenv_server.py"), str(sessions), field]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"openenv:http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def test_the_server_gets_the_seed_the_task_and_the_reply_and_refuses_a_session_too_many():
    with serving(sessions=2) as env, EnvPool(env) as pool:
        played = play_all(pool, [["a", "b"]] * 3, seeds=[5] * 3, options={"task": {"word": "b"}})
    *episodes, refused = sorted(played, key=lambda result: isinstance(result, Exception))
    expected = [("seed 5", 0, False), ("no", 0, False), ("yes", 1, True)]
    assert [[(s.observation, s.reward, s.terminated) for s in steps] for steps in episodes] == [expected] * 2
    assert isinstance(refused, UsageError) and "max_envs" in str(refused)


def test_actions_that_are_not_text_are_written_as_json():
    with serving(field="int") as env, EnvPool(env) as pool:
        [steps] = play_all(pool, [["seven", '{"guess": "x"}', '{"guess": 7}']], options={"task": {"word": "7"}})
    assert '"guess"' in steps[0].info["system"]
    assert [step.observation[:5] for step in steps[1:]] == ["Error", "Error", "yes"]


def test_a_crash_of_the_game_is_told_from_a_lost_server():
    with serving() as name:
        env = OpenEnv(name.removeprefix("openenv:"))
        env.reset(seed=0)
        with pytest.raises(RuntimeError, match="the game broke"):
            env.step("crash")
    with env, pytest.raises(EnvError, match="has gone away"):
        env.step("a")


def test_it_takes_a_training_step_from_the_command_line(tmp_path):
    with serving() as env:
        flags = [f"--model={tiny.folder(tmp_path / 'model')}", f"--env={env}", "--groups=1", "--group-size=2"]
        flags += ["--interaction.max-turns=3", "--interaction.max-response-length=4", "--algorithm.entropy-coef=0.1"]
        assert main(["train", *flags, "--steps=1", "--eval-interval=0", f"--output-dir={tmp_path / 'run'}"]) == 0
    episodes = [json.loads(line) for path in tmp_path.glob("run/episodes/*") for line in path.read_text().splitlines()]
    assert [(len(episode["turns"]), episode["error"]) for episode in episodes] == [(3, None)] * 2
