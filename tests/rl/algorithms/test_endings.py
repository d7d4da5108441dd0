"""Ending badly never pays: not in rewards, not in any estimator's advantages, and not in a report."""

import itertools
import math
import random

import gymnasium
import pytest
import tiny
import torch
import training
from speaking import Reciter, speaker

from turngym.agents import ScriptedAgent
from turngym.agents.chat.chat import Chat
from turngym.agents.token_agent import TokenAgent
from turngym.envs import Action, AsText, EnvError, UsageError
from turngym.interactions import InteractionConfig, InteractionManager, Summary, collate, settled
from turngym.rl import AlgorithmConfig, Batch, evaluate
from turngym.rl.algorithms import shaping

FINISHED = "terminated", "truncated"
DEFAULT_ESTIMATORS = [
    *({"advantage": name} for name in ("grpo", "rloo", "opmd", "gigpo", "rebn", "reinforce++", "remax", "gae")),
    *({"name": name} for name in ("ppo", "dapo", "rebn")),
]
ESTIMATORS = [
    *DEFAULT_ESTIMATORS,
    {"name": "grpo", "std_cal_level": "batch", "kl_penalty_fn": "k1", "kl_coef": 0.5},
    {"name": "opmd", "opmd_baseline": "logavgexp", "scale_reward": "running", "cliprange_reward": 1.0},
    {"name": "gigpo", "gamma": 0.5, "fnorm": "std", "omega": 3.0},
    {"name": "reinforce++", "gamma": 0.5},
]


class RandomGame(gymnasium.Env):
    """The seed and the moves so far decide what a move pays, and whether it ends, crashes or floods the context."""

    def __init__(self, low, high):
        self.pay = low, high

    def reset(self, *, seed=None, options=None):
        self.path = str(seed)
        return "go", {"choices": list("abc")}

    def step(self, action):
        self.path += action
        chance = random.Random(self.path)
        event = chance.choices(["on", "end", "crash", "outage", "flood", "unplayed"], [10, 4, 1, 0.3, 2, 1])[0]
        if event in ("crash", "outage"):
            raise (IndexError if event == "crash" else EnvError)(event)
        info = {"choices": list("abc"), "unplayed": event == "unplayed"}
        reward = 0 if event == "unplayed" else chance.randint(*self.pay)
        return "." * 999 if event == "flood" else "ok", reward, event == "end", False, info


class Dice(Reciter):
    async def complete(self, generation):
        chance = random.Random(generation.request.seed)
        while not generation.stop:
            generation.accept(chance.choice(generation.legal), -1.0)


def random_step(seed, pay, groups, size):
    chat = Chat(tiny.tokenizer())
    config = InteractionConfig(max_turns=2 + seed % 4, max_prompt_length=400)
    manager = InteractionManager(TokenAgent(chat, Dice(chat, [])), config)
    return manager.rollout(RandomGame, env_args=pay, groups=groups, group_size=size, seed=seed)


def must_not_beat(episode, other, costs_only):
    if episode.end in FINISHED or other.end == "error":
        return False
    if episode.end == "error":
        return True
    if episode.group != other.group:
        return False
    if other.end in FINISHED:
        return costs_only or len(other.turns) >= len(episode.turns)
    return len(other.turns) > len(episode.turns)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("low", "high"), [(-5, 0), (-3, 3), (0, 4)])
def test_no_estimator_favours_a_bad_ending(seed, low, high):
    played = random_step(seed, {"low": low, "high": high}, groups=8, size=6)
    episodes = settled(played)
    assert {each.end for each in episodes} >= {"terminated", "context_full", "error"}
    assert [each.id for each in episodes] == [each.id for each in played if "outage" not in (each.error or "")]
    pairs = [
        (at, other)
        for at, other in itertools.permutations(range(len(episodes)), 2)
        if must_not_beat(episodes[at], episodes[other], high <= 0)
    ]
    assert all(episodes[at].reward <= episodes[other].reward for at, other in pairs)
    noise = torch.Generator().manual_seed(seed)
    for settings in ESTIMATORS:
        batch = Batch.of(episodes)
        batch.old_values, batch.old_logprobs = torch.randn(2, *batch.mask.shape, generator=noise)
        shaping.estimate_advantages(batch, AlgorithmConfig(**settings), shaping.Moments(), 2)
        means = (batch.advantages.sum(1) / batch.mask.sum(1)).tolist()
        assert all(means[at] <= means[other] + 1e-5 for at, other in pairs), settings


@pytest.mark.parametrize("seed", range(4))
def test_without_groups_a_bad_ending_saves_no_cost(seed):
    episodes = settled(random_step(seed, {"low": -5, "high": 0}, groups=48, size=1))
    worst = min(each.reward for each in episodes if each.end in FINISHED)
    assert all(each.reward <= worst for each in episodes if each.end not in FINISHED)


class Scripted(gymnasium.Env):
    """Pays what the reply says, such as "-1" or "2 end"."""

    def __init__(self, price=None):
        self.price = price

    def reset(self, *, seed=None, options=None):
        return "go", {}

    def step(self, action):
        reward, *event = action.split()
        if event == ["outage"]:
            raise EnvError("the server is gone")
        info = {"unplayed": event == ["unplayed"], "success": event == ["end"]}
        return "ok", float(reward), event == ["end"], False, info

    def finish(self, end):
        return self.price


def group(*scripts, max_turns=3, **env_args):
    """An episode of one task for each list of replies."""
    config = InteractionConfig(max_turns=max_turns)
    managers = [InteractionManager(ScriptedAgent(script), config) for script in scripts]
    return [manager.rollout(Scripted, env_args=env_args, seed=0)[0] for manager in managers]


def rewards(episodes):
    return [each.reward for each in settled(episodes)]


def test_running_out_of_turns_unpaid_does_not_beat_an_answer_that_costs():
    episodes = group(["0"], ["-1 end"], ["-4 end"])
    assert rewards(episodes) == [-4, -1, -4]
    assert [each.reward for each in episodes] == [0, -1, -4]
    assert Summary(episodes).metrics()["reward/mean"] == -3


def test_a_game_that_pays_only_for_a_win_keeps_its_rewards():
    assert rewards(group(["0"], ["0", "1 end"], ["0", "0", "1 end"])) == [0, 1, 1]


def test_a_game_that_pays_for_staying_alive_still_favours_that():
    assert rewards(group(["1"], ["1 end"], ["1", "1 end"])) == [3, 1, 2]


def test_episodes_that_all_ran_out_of_turns_are_still_compared():
    assert rewards(group(["-1"], ["-10"])) == [-3, -30]


def test_finish_has_the_last_word():
    assert rewards(group(["0"], ["-4 end"], price=0.0)) == [0, -4]


def test_a_crash_is_the_worst_ending_and_an_outage_is_left_out():
    episodes = group(["5", "nonsense"], ["5", "0 outage"], ["1 end"], ["2 end"])
    assert [each.crashed for each in episodes] == [True, False, False, False]
    assert rewards(episodes) == [-2, 1, 2]
    assert episodes[0].reward is None


def test_a_reply_that_cannot_be_played_costs_as_much_as_the_dearest_move():
    episodes = group(["0 unplayed", "-1 end"], ["-7", "-1 end"])
    assert rewards(episodes) == [-8, -8]
    assert Summary(episodes).metrics()["reward/mean"] == -8


def test_nonsense_is_not_reported_as_better_than_play():
    def mean(script):
        game = lambda: AsText(gymnasium.make("Pendulum-v1"), parse=lambda reply: [float(reply)])  # noqa: E731
        return evaluate(model=ScriptedAgent(script), env=game, groups=4, interaction={"max_turns": 6})["reward/mean"]

    assert mean(["0", "banana"]) <= mean(["0"]) < 0
    assert math.isnan(mean(["banana"]))


def test_a_reply_that_only_reasoned_is_not_played():
    (episode,) = group(["-1", Action("", "Let me think", "length")], max_turns=4)
    assert (episode.end, episode.reward, episode.error) == ("max_response_length", -2, None)


def test_the_padded_batch_has_the_settled_rewards_and_a_row_for_a_crash():
    played = random_step(0, {"low": -5, "high": 0}, groups=8, size=6)
    data, expected = collate(played), settled(played)
    assert [each.reward for each in data.no_tensor_batch["episodes"]] == [each.reward for each in expected]
    assert data.batch["token_rewards"].sum(1).tolist() == pytest.approx([each.reward for each in expected])
    assert [played[at].id for at in data.batch["episode_index"]] == [each.id for each in expected]


@pytest.mark.parametrize("settings", DEFAULT_ESTIMATORS)
def test_a_rare_gamble_that_crashes_two_times_in_five_is_discouraged(settings):
    def played(reply, number):
        (episode,) = InteractionManager(speaker([reply])).rollout(Scripted, groups=[number], seed=0)
        return episode

    gambles = ["0 end"] * 3 + ["nonsense"] * 2
    episodes = [played(reply, at) for at, gamble in enumerate(gambles) for reply in [gamble] + ["-1 end"] * 7]
    batch = Batch.of(settled(episodes))
    batch.old_values = batch.old_logprobs = torch.zeros(batch.mask.shape)
    shaping.estimate_advantages(batch, AlgorithmConfig(**settings), shaping.Moments(), 8)
    means = (batch.advantages.sum(1) / batch.mask.sum(1)).view(5, 8)
    assert means[:, 0].mean() < means[:, 1:].mean()


class Gamble(gymnasium.Env):
    """Each word costs 1, but for `green`, which is free on the few tasks where it does not crash."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return "again", {"choices": ["red", "blue", "gold", "green"]}

    def step(self, action):
        if action == "green" and self.np_random.random() < 0.7:
            raise IndexError("off the board")
        return "", -float(action != "green"), True, False, {}


@pytest.mark.parametrize("name", ["grpo", "rloo", "dapo", "ppo", "reinforce++"])
def test_training_makes_crashes_rarer(tmp_path, name):
    trainer = training.trainer(tmp_path, env=Gamble, algorithm=name, steps=4, groups=16, group_size=4)
    trainer.config.eval.groups = 128
    before = trainer.evaluate()["end/error"]
    trainer.learn()
    assert trainer.evaluate().get("end/error", 0) < 0.8 * before


@pytest.mark.parametrize("eval_interval", [0, 1])
def test_a_run_in_which_no_prompt_fits_stops_and_names_the_setting(tmp_path, eval_interval):
    trainer = training.trainer(tmp_path, interaction={"max_prompt_length": 4}, eval_interval=eval_interval)
    with pytest.raises(UsageError, match=r"no turn was played.*max_prompt_length"):
        trainer.learn()


class LongLater(training.Repeat):
    resets = 0

    def reset(self, *, seed=None, options=None):
        LongLater.resets += 1
        observation, info = super().reset(seed=seed)
        return observation * (1 if LongLater.resets <= 2 else 999), info


@pytest.mark.parametrize("name", ["grpo", "remax", "ppo", "rft"])
def test_a_later_step_in_which_no_prompt_fits_does_not_stop_the_run(tmp_path, name):
    LongLater.resets = -(name == "remax")
    settings = {"name": name} | ({"n_improve_steps": 1} if name == "rft" else {})
    trainer = training.trainer(
        tmp_path, env=LongLater, algorithm=settings, groups=1, group_size=2, interaction={"max_prompt_length": 200}
    )
    assert trainer.learn()[-1]["end/context_full"] == 2


def test_a_step_too_large_to_hold_is_refused_by_name(tmp_path):
    with pytest.raises(UsageError, match="limit of 262,144 episodes"):
        training.trainer(tmp_path, groups=1_000_000)
