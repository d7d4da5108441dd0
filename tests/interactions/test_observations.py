"""What an observation may be, and how much of one that the agent never saw is kept."""

import gymnasium
import numpy as np
import pytest
from PIL import Image
from speaking import recite, speaker

from turngym.agents import ScriptedAgent
from turngym.envs import AsText, UsageError
from turngym.interactions import InteractionManager

FLOOD = "word " * 30_000


def size(episode):
    return sum(len(message["content"]) for message in episode.messages)


@pytest.mark.parametrize(
    "steps",
    [
        [FLOOD, "End"],
        ["Go", FLOOD],
        ["Go", FLOOD, "End"],
        ["Go", (FLOOD, {"continue": True}), "End"],
        ["Go", (FLOOD, {"replace_history": True}), "End"],
        ["Go", [{"role": "user", "content": FLOOD[:1000]}] * 150, "End"],
    ],
)
def test_only_the_head_of_what_the_agent_never_saw_is_kept(steps):
    episode = recite(speaker(["said"]), *steps)
    assert 65_536 < size(episode) < 66_000
    assert episode.messages[-1]["content"].endswith("more characters, which the agent never saw]")
    assert all(episode.messages[turn.message]["content"].startswith("said") for turn in episode.turns)


def test_what_the_agent_saw_is_kept_whole():
    episode = recite(ScriptedAgent([FLOOD]), FLOOD, FLOOD, "End")
    assert [message["content"] for message in episode.messages] == [FLOOD] * 4 + ["End"]


class Dump(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return "Go", {}

    def step(self, action):
        return "x" * (2**24 + 1), 0.0, False, False, {}


def test_an_observation_past_the_limit_fails_its_episode_by_name():
    (episode,) = InteractionManager(ScriptedAgent(["a"])).rollout(Dump)
    assert episode.crashed and "limit on an observation is 16,777,216" in episode.error


PICTURE = Image.new("RGB", (2, 2))


@pytest.mark.parametrize(
    "observation",
    [
        PICTURE,
        [{"role": "user", "content": [{"type": "image", "image": PICTURE}]}],
        [{"role": "user", "content": "Look.", "images": [PICTURE]}],
    ],
)
def test_an_image_in_an_observation_is_refused(observation):
    with pytest.raises(UsageError, match=r"(?i)not text.*image"):
        recite(ScriptedAgent(["a"]), "Go", observation, "End")


@pytest.mark.parametrize("shown", [PICTURE, {"frames": [PICTURE]}, b"\x89PNG\r\n", np.zeros((64, 64, 3), np.uint8)])
def test_an_image_is_not_described_as_text(shown):
    game = gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), lambda state: shown, None)
    with pytest.raises(UsageError, match="holds an image"):
        AsText(game).reset(seed=0)
