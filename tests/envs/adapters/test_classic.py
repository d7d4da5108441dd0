"""Gymnasium's own games and MiniGrid, played as text."""

import random

import gymnasium
import numpy as np
import pytest
from playing import play_all

from turngym.envs import AsText, EnvPool, UsageError
from turngym.envs.checker import check_env

TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi"))


def played(env, actions, seed=0, **env_args):
    with EnvPool(env, env_args) as pool:
        return play_all(pool, [actions], seeds=[seed])[0]


@pytest.mark.parametrize(
    "env", ["FrozenLake-v1", "FrozenLake8x8-v1", TAXI, "Blackjack-v1", "CliffWalking-v1", "CartPole-v1"]
)
def test_a_named_action_does_what_its_number_does(env):
    first, *_ = played(env, [], seed=3)
    numbers = random.Random(0).choices(range(len(first.info["choices"])), k=250)
    _, *steps = played(env, [first.info["choices"][number] for number in numbers], seed=3)
    original = gymnasium.make(env)
    original.reset(seed=3)
    assert [(s.reward, s.terminated, s.truncated) for s in steps] == [
        original.step(n)[1:4] for n in numbers[: len(steps)]
    ]
    assert all(choice in first.info["system"] for choice in first.info["choices"])


def test_frozen_lake_shows_the_map_and_counts_only_the_goal_as_success():
    steps = played("FrozenLake-v1", ["down", "down", "right", "right", "down", "right"], is_slippery=False)
    assert steps[1].observation == "You are at row 2, column 1.\n. . . .\nP H . H\n. . . H\nH . . G"
    assert [step.info["success"] for step in steps[1:]] == [False] * 5 + [True]
    assert "slippery" not in steps[0].info["system"] and "slippery" in played("FrozenLake-v1", [])[0].info["system"]
    _, moved, fell = played("FrozenLake-v1", ["down", "right"], is_slippery=False, history=False)
    assert moved.info["replace_history"] and fell.terminated and not fell.info["success"]


def test_the_names_of_moves_agree_with_the_maps():
    steps = played("CliffWalking-v1", ["up"] + ["right"] * 11 + ["down"])
    assert steps[0].observation.endswith("\nP C C C C C C C C C C G") and steps[-1].info["success"]
    taxi = AsText(gymnasium.make(TAXI))
    taxi.reset(seed=0)
    taxi.unwrapped.s = taxi.unwrapped.encode(1, 0, 0, 2)
    assert "passenger is at R (row 1, column 1) and wants to go to Y (row 5, column 1)" in taxi.step("north")[0]
    assert "passenger is in the taxi" in taxi.step("pickup")[0]
    assert taxi.step("east")[0].splitlines()[2] == "|R T|. . G|"
    assert [taxi.step(move) for move in ["west", *["south"] * 4, "dropoff"]][-1][1:3] == (20, True)


def test_blackjack_states_the_hand():
    total, shown, _ = gymnasium.make("Blackjack-v1").reset(seed=0)[0]
    assert played("Blackjack-v1", [])[0].observation == f"Your cards add up to {total}. The dealer shows {shown}."


def test_minigrid_says_where_things_are_from_the_agent():
    steps = played("MiniGrid-Empty-5x5-v0", ["forward", "forward", "turn right", "forward", "forward"])
    assert "You face east and carry nothing" in steps[0].observation
    assert "- a green goal 2 ahead and 2 to the right" in steps[0].observation
    assert "- a wall 1 to the left" in steps[0].observation
    assert "- a green goal 1 ahead" in steps[4].observation and steps[5].info["success"]


@pytest.mark.parametrize(
    "env", ["MiniGrid-DoorKey-5x5-v0", "BabyAI-GoToRedBall-v0", "MiniGrid-Dynamic-Obstacles-5x5-v0"]
)
def test_minigrid_levels_pass_the_check(env):
    with EnvPool(env) as pool:
        assert check_env(pool, episodes=2, max_turns=10).problems == []


def test_any_environment_joins_with_describe_and_parse():
    pendulum = gymnasium.make("Pendulum-v1")
    with pytest.raises(UsageError, match="parse="):
        AsText(pendulum)
    env = AsText(
        pendulum, lambda state: f"speed {state[2]:.2f}", lambda text: np.array([float(text)]), invalid_reward=-20
    )
    first, info = env.reset(seed=0)
    assert first.startswith("speed ") and "choices" not in info
    text, reward, *_ = env.step("hard left")
    assert text.startswith("That is not an action") and text.endswith(first) and reward == -20
    assert env.step("1.5")[0] != first


def test_a_discrete_space_keeps_its_start_and_needs_a_name_for_each_action():
    class Shifted(gymnasium.Env):
        action_space = gymnasium.spaces.Discrete(2, start=-1)

        def step(self, action):
            return {"got": np.array([action, 0.123456])}, 0, False, False, {}

    assert AsText(Shifted()).step("-1")[0] == AsText(Shifted(), actions=["a", "b"]).step("a")[0] == "got: [-1, 0.1235]"
    with pytest.raises(UsageError, match="2 different names"):
        AsText(Shifted(), actions=["a", "a"])
