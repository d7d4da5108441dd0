"""The ways to name an environment."""

import asyncio
import json
import sys

import gymnasium
import numpy as np
import pytest
from playing import Echo, play_all

from turngym.envs import EnvPool, UsageError, load_object, plain_json, printable, require

GAME = """
from dataclasses import dataclass
import gymnasium

@dataclass
class Game:
    word: str = "{word}"
    def reset(self, *, seed=None, options=None): return self.word, {{}}
    async def step(self, action): return action, 0, False, False, {{}}
    def finish(self, end): return 5
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def first_observation(env, **env_args):
    with EnvPool(env, env_args) as pool:
        return play_all(pool, [[]])[0][0].observation


@pytest.mark.parametrize("name", ["my game.py", "json.py", "same_name.py"])
def test_a_file_is_imported_once_and_never_mistaken_for_another(tmp_path, name):
    for word in "ab":
        (tmp_path / word).mkdir()
        (tmp_path / word / name).write_text(GAME.format(word=word))
    assert [first_observation(f"{word}/{name}:Game") for word in "ab"] == ["a", "b"]
    assert load_object(f"a/{name}:Game") is load_object(f"{tmp_path}/b/../a/{name}:Game")
    assert sys.modules["json"] is json


def test_a_file_may_import_its_neighbour_and_a_module_may_be_in_the_working_folder(tmp_path):
    (tmp_path / "neighbour_game.py").write_text(GAME.format(word="a"))
    (tmp_path / "uses_neighbour.py").write_text("from neighbour_game import Game")
    assert first_observation("uses_neighbour.py:Game", word="given") == "given"
    assert load_object("neighbour_game:Game") is load_object("neighbour_game.py:Game")


def test_an_id_works_without_spaces_with_async_methods_finish_and_its_time_limit(tmp_path):
    register = "gymnasium.register('Own-v0', Game, max_episode_steps=2, kwargs={'word': 'registered'})"
    (tmp_path / "registers.py").write_text(GAME.format(word="a") + register)

    async def main(pool):
        async with pool.lease() as instance:
            for _ in range(2):
                assert (await instance.reset(0, None)).observation == "registered"
                assert [(await instance.step("a")).truncated for _ in range(2)] == [False, True]
            return (await instance.finish("max_turns")).reward

    try:
        for env in ["registers.py:Own-v0", "Own-v0", "Own"]:
            with EnvPool(env) as pool:
                assert asyncio.run(main(pool)) == 5
    finally:
        del gymnasium.registry["Own-v0"]


@pytest.mark.parametrize(
    ("env", "env_args", "message"),
    [
        ("missing.py:Game", None, "no file missing.py"),
        ("game.py", None, "name the class in it too"),
        ("game.py:Gane", None, "did you mean 'Game'"),
        ("game.py:Game", {"wrod": 1}, "unexpected keyword argument 'wrod'; it takes (word)"),
        ("broken.py:Game", None, "SyntaxError"),
        ("no_such_module:Game", None, "No module named 'no_such_module'"),
        ("FrozenLak-v1", None, "did you mean 'FrozenLake-v1'"),
        ("FrozenLake-v1", {"map_name": None}, "would not share its task"),
        (Echo(), None, "is an instance of Echo"),
        (None, None, "set env"),
        ([], None, "one or more environments"),
        ([{"env": Echo, "wieght": 1}], None, "did you mean 'weight'"),
        ([{"env": Echo, "weight": -1}], None, "0 or more"),
    ],
)
def test_a_mistake_is_named_before_any_instance_is_made(tmp_path, env, env_args, message):
    (tmp_path / "game.py").write_text(GAME.format(word="a"))
    (tmp_path / "broken.py").write_text("def")
    with pytest.raises(UsageError) as raised:
        EnvPool(env, env_args)
    assert message in str(raised.value)


def test_a_missing_extra_gives_its_install_line():
    with pytest.raises(UsageError, match=r"pip install 'bm25s>=[\d.]+'$"):
        require("no_such_module", "search")


def test_numpy_values_are_written_as_plain_json():
    value = {"a": np.arange(2), "b": np.float32(0.5), "c": [np.True_], "d": {2, 1}}
    assert json.dumps(value, default=plain_json) == '{"a": [0, 1], "b": 0.5, "c": [true], "d": [1, 2]}'


def test_printable_text_cannot_steer_a_terminal():
    assert printable("é\x1b[2J\r\x9b\u202e\ud800\n\t") == "é\\x1b[2J\\r\\x9b\\u202e\\ud800\n\t"
