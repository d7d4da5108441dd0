"""`turngym check` and `turngym play`."""

import io
import random

import gymnasium
import pytest
import tiny

from turngym.cli.main import main
from turngym.envs import EnvPool
from turngym.envs.checker import check_env


class Sound(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = []
        return f"number {self.np_random.integers(10**9)}", {}

    def step(self, action):
        self.seen.append(action)
        return str(self.seen), len(action), len(self.seen) >= 3, False, {"stamp": random.random()}


class Unseeded(Sound):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class DrawsInConstructor(Sound):
    def __init__(self):
        self.secret = random.random()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + str(self.secret), {}


class Sharing(Sound):
    shared = []

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.seen = self.shared
        self.seen.clear()
        return result


class Brittle(Sound):
    def step(self, action):
        return super().step(str(int(action)))


class OldStyle(Sound):
    def step(self, action):
        return "", 0, False, {}


class Wordy(Sound):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return "word " * 5000, {}


@pytest.mark.parametrize(
    ("env", "problem"),
    [
        (Unseeded, "a second reset with the same seed gives"),
        (DrawsInConstructor, "another instance with the same seed gives"),
        (Sharing, "instances share state"),
        (Brittle, "given the reply ''"),
        (OldStyle, "returned 4 values"),
        (Wordy, "no room for a reply"),
    ],
)
def test_check_names_what_is_wrong(env, problem):
    with EnvPool(env) as pool:
        [found] = check_env(pool).problems
    assert problem in found


def test_check_passes_a_sound_environment_and_counts_its_tokens(tmp_path, capsys):
    tiny.tokenizer().save_pretrained(tmp_path)
    assert main(["check", f"{__file__}:Sound", "--model", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "5 episodes of 3 to 3 turns" in shown and "tokens: up to 16 in the first prompt" in shown
    assert main(["check", f"{__file__}:Brittle"]) == 2
    assert "invalid literal for int()" in capsys.readouterr().err


def test_a_person_plays_an_episode_and_is_held_to_the_choices(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("jump\ndown\ndown\nright\nright\ndown\n right \n"))
    assert main(["play", "FrozenLake-v1", "--env-args.is_slippery", "false"]) == 0
    shown = capsys.readouterr().out
    assert "[choices] left | down | right | up" in shown and shown.count("not one of the choices") == 1
    assert shown.endswith("terminated; total reward 1\n")


def test_a_person_calls_tools_whose_output_cannot_steer_the_terminal(tmp_path, monkeypatch, capsys):
    (tmp_path / "play_tools.py").write_text("def shout(text: str): return '\\x1b[2J' + text.upper()")
    (tmp_path / "tasks.csv").write_text("prompt,answer\nShout.,A\n")
    monkeypatch.setattr("sys.stdin", io.StringIO('/shout {"text": "a"}\n'))
    flags = [f"--env-args.tools={tmp_path}/play_tools.py:shout", f"--tasks={tmp_path}/tasks.csv"]
    assert main(["play", "turngym.envs:ToolEnv", *flags]) == 0
    shown = capsys.readouterr().out
    assert "[tool] \\x1b[2JA" in shown and shown.endswith("left; total reward 0\n")
