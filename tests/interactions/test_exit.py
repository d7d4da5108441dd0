"""A program may end at any point of a rollout."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import tiny
from games import Chatter
from turngym.interactions import InteractionConfig, InteractionManager

manager = InteractionManager(tiny.agent(), InteractionConfig(max_response_length=8, batch_size=64))
episodes = manager.iter_rollout(Chatter, groups=10_000)
print(next(episodes).end)
"""


@pytest.mark.slow
def test_a_program_that_leaves_a_rollout_open_exits_cleanly():
    tests = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tests, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "terminated\n", "")
