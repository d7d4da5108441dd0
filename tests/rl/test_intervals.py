"""An evaluation counts every episode, and its intervals count every task once."""

import random

import gymnasium
import pytest

from turngym.agents import ScriptedAgent
from turngym.envs import EnvError
from turngym.rl import evaluate
from turngym.rl.intervals import pass_at_k, reward_interval, success_interval

RATES = 0.02, 0.1, 0.3, 0.5, 0.65, 0.8, 0.9, 0.98
REWARDS = {
    **{f"won {rate}": (lambda r, rate=rate: float(r.random() < rate), rate) for rate in RATES},
    **{f"won or lost {rate}": (lambda r, rate=rate: 1 if r.random() < rate else -1, 2 * rate - 1) for rate in RATES},
    "normal": (lambda r: r.gauss(0, 30), 0),
    "uniform": (lambda r: r.uniform(-200, -10), -105),
    "skewed": (lambda r: r.expovariate(0.1), 10),
    "nearly equal, or 0": (lambda r: r.uniform(98, 100) * (r.random() < 0.8), 79.2),
}


def coverage(interval, draw, truth, tasks, repeats, trials=300):
    """Repeats of a task agree, which is the hardest case for an interval that would count them."""
    chance, covered = random.Random(tasks), 0
    for _ in range(trials):
        counts = [chance.randint(1, repeats) for _ in range(tasks)]
        low, high = interval([(draw(chance) * count, count) for count in counts]).values()
        covered += low <= truth <= high
    return covered / trials


@pytest.mark.parametrize("repeats", [1, 12])
@pytest.mark.parametrize("tasks", [5, 8, 20, 64])
def test_each_interval_covers_the_truth_nine_times_in_ten(tasks, repeats):
    for name, (draw, truth) in REWARDS.items():
        assert coverage(reward_interval, draw, truth, tasks, repeats) >= 0.9, name
    for rate in RATES:
        assert coverage(success_interval, *REWARDS[f"won {rate}"], tasks, repeats) >= 0.9, rate


def test_with_many_tasks_the_intervals_are_the_usual_ones():
    tasks = [(1, 1), (0, 1)] * 500
    assert list(reward_interval(tasks).values()) == pytest.approx([0.469, 0.531], abs=1e-3)
    assert list(success_interval(tasks).values()) == pytest.approx([0.469, 0.531], abs=1e-3)


def test_pass_at_k_is_the_chance_that_one_of_k_succeeds():
    assert pass_at_k([(1, 4)]) == {"pass@1": 0.25, "pass@2": 0.5, "pass@4": 1}


class Echo(gymnasium.Env):
    """Is won by a task below 2. Others crash it, meet an outage, or are lost."""

    def reset(self, *, seed=None, options=None):
        self.number = options["task"]["n"]
        if self.number == 2:
            raise EnvError("no server")
        return "go", {}

    def step(self, action):
        won = 1 / (self.number < 5) and self.number < 2
        return "", 1.0 if won else -1.0, True, False, {"success": won}


def test_failed_episodes_count_as_no_success_and_as_the_worst_reward():
    results = evaluate(model=ScriptedAgent(["a"]), env=Echo, tasks=[{"n": n} for n in range(10)], group_size=2)
    assert (results["episodes"], results["end/error"]) == (20, 12)
    assert [results[key] for key in ("success/mean", "pass@2", "reward/mean")] == pytest.approx([0.2, 0.2, -0.6])
    assert results["reward/low"] + results["reward/high"] == pytest.approx(-1.2)


def test_playing_the_same_tasks_again_narrows_no_interval():
    rows = [{"prompt": f"q{n}", "answer": "ab"[n % 2]} for n in range(6)]
    once, often = (evaluate(model=ScriptedAgent(["a"]), tasks=rows, reward="exact", groups=n) for n in (6, 60))
    for key in "reward/low", "reward/high", "success/low", "success/high":
        assert often[key] == pytest.approx(once[key])


def test_the_few_held_out_rows_of_a_mixture_give_a_wide_interval():
    rows = [{"prompt": f"q{n}", "answer": "a"} for n in range(20)]
    members = [{"tasks": rows[:10], "eval_tasks": rows[at : at + 2], "reward": "exact"} for at in (10, 12)]
    results = evaluate(model=ScriptedAgent(["a"]), env=members)
    assert results["success/mean"] == 1 and results["success/low"] < 0.5
