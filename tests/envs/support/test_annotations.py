"""Users' code may annotate with names that are imported only under `TYPE_CHECKING`."""

import subprocess
import sys

import pytest

from turngym.envs import EnvPool, ToolEnv, UsageError
from turngym.envs.checker import check_env

LAZY = """
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import gymnasium

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from openai import OpenAI

    from turngym.agents import Action


@dataclass
class Rules:
    words: Sequence[str] = ("a", "b")


class Game(gymnasium.Env):
    def __init__(self, rules: Mapping[str, int] | None = None):
        self.rules = Rules()

    def reset(self, *, seed: int | None = None, options: Mapping | None = None):
        return "Pick.", {"choices": list(self.rules.words)}

    def step(self, action: Action) -> tuple[str, float, bool, bool, Mapping]:
        return "Done.", float(action == "a"), True, False, {}


def make(rules: Mapping | None = None) -> Game:
    return Game(rules)


def play(client: OpenAI, task: Mapping, seed: int):
    client.chat.completions.create(model="policy", messages=[{"role": "user", "content": "Hello"}])
    return 1.0


def convert(amount: int, unit: "Literal['m', 'km']") -> Sequence[int]:
    return [amount]


def total(numbers: Sequence[int]) -> int:
    return sum(numbers)


def grade(reply: Action, task: Mapping) -> float:
    return 1.0
"""


@pytest.fixture
def lazy(tmp_path):
    (tmp_path / "lazy.py").write_text(LAZY)
    return tmp_path / "lazy.py"


@pytest.mark.parametrize("name", ["Game", "make", "play"])
def test_an_environment_passes_the_check(lazy, name):
    with EnvPool(f"{lazy}:{name}") as pool:
        assert check_env(pool).problems == []


def test_a_tool_needs_only_the_types_of_its_parameters(lazy):
    with ToolEnv([f"{lazy}:convert"], reward=f"{lazy}:grade") as env:
        described = env.tools["convert"].parameters["properties"]
    assert described == {"amount": {"type": "integer"}, "unit": {"enum": ["m", "km"], "type": "string"}}
    with pytest.raises(UsageError, match=r"tool total has the type Sequence.*outside `if TYPE_CHECKING`"):
        ToolEnv([f"{lazy}:total"])


def test_a_script_sends_its_own_class_to_worker_processes(lazy):
    lazy.write_text(f"""{LAZY}
from turngym.agents import ScriptedAgent
from turngym.envs import EnvPool
from turngym.interactions import InteractionManager

with EnvPool(Game, isolation="process") as pool:
    episodes = InteractionManager(ScriptedAgent(["a"])).rollout(pool, groups=1, group_size=2)
print([episode.error or episode.reward for episode in episodes])
""")
    done = subprocess.run([sys.executable, lazy], capture_output=True, text=True)
    assert done.stdout == "[1.0, 1.0]\n", done.stderr
