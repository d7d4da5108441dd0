"""The names that each package exports, which its `__init__.pyi` lists for Python and for type checkers alike."""

import subprocess
import sys

import pytest

ADVERTISED = {
    "envs": {"EnvPool", "ToolEnv", "UsageError"},
    "agents": {"Generation", "ModelAgent", "Sampler", "ScriptedAgent", "TokenAgent", "load_agent"},
    "interactions": {"Episode", "InteractionManager", "collate"},
    "rl": {"TrainConfig", "Trainer", "evaluate", "register_loss", "sweep", "train"},
}


@pytest.mark.parametrize("package", ADVERTISED)
def test_a_star_import_gives_every_public_name(package):
    names = {}
    exec(f"from turngym.{package} import *", names)
    assert all(callable(names[name]) for name in ADVERTISED[package])
    assert names.keys() - {"__builtins__"} <= set(dir(sys.modules[f"turngym.{package}"]))
    with pytest.raises(ImportError, match="Missing"):
        exec(f"from turngym.{package} import Missing")


def test_names_that_need_no_model_load_no_torch_and_leave_its_threads_set_up():
    code = """
import os, sys
os.environ.pop("GOMP_SPINCOUNT", None)
import turngym.interactions
assert "GOMP_SPINCOUNT" in os.environ
from turngym.agents import Generation, Sampler, ScriptedAgent, TokenAgent
from turngym.interactions import Episode, InteractionManager, read_episodes
from turngym.rl import RolloutConfig, TrainConfig, read_settings
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
