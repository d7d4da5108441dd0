"""The built-in rewards, and the one-turn environment that pays them."""

import sys

import pytest
from playing import play_all

from turngym.envs import EnvError, EnvPool, UsageError, load_reward, one_turn
from turngym.envs.support.errors import CrashError
from turngym.envs.tasks.graders.bounded import bounded


@pytest.mark.parametrize(
    ("reward", "answer", "right", "wrong"),
    [
        ("exact", "New York", [" new  york.", "So: <answer>**New York**</answer>"], ["York", "Not New York", ""]),
        (
            "exact",
            ["A", "b"],
            ["a", "\\boxed{B}", "<answer>c</answer> <answer>a"],
            ["a b", "<answer>a</answer><answer>c"],
        ),
        ("exact", -1, ["-1"], ["1"]),
        (
            "number",
            "Work: 2+2\n#### 1,200",
            ["$1,200.00.", "\\boxed{1{,}200} in 2 steps", "1.2e3"],
            ["1200 or 5", "200", ""],
        ),
        ("number", 0.75, ["3/4", ".75", "\\boxed{\\frac{3}{4}}"], ["0.7", "-0.75", "3/0", "9" * 5000, "1e999"]),
        ("number", -5, ["It is -5", "\N{MINUS SIGN}5", "-$5"], ["10-5", "5"]),
        ("number", 10**12, ["#### Steps\nso 1000000000000"], ["1000000000001"]),
        (
            "math",
            "\\frac{1}{2}",
            ["\\boxed{0.5}", "So it is $\\frac{2}{4}$.", "<answer>1/2</answer>"],
            ["\\boxed{2}", ""],
        ),
        ("math", "$x^2-1$", ["\\boxed{(x-1)(x+1)}"], ["\\boxed{x^2+1}", "\\boxed{"]),
    ],
)
def test_built_in_rewards_tell_right_from_wrong(reward, answer, right, wrong):
    score = load_reward(reward)
    assert [score(reply, {"answer": answer}) for reply in right + wrong] == [1] * len(right) + [0] * len(wrong)


def test_a_check_that_never_ends_pays_nothing_and_one_that_fails_is_not_a_reward():
    assert bounded(lambda: 9**9**9, seconds=0.2) == 0
    with pytest.raises(CrashError, match="ZeroDivisionError"):
        bounded(lambda: 1 / 0)
    assert bounded(lambda half: 2 * half, 0.5) == 1


def test_a_check_that_would_fill_memory_pays_nothing_and_spoils_no_later_one():
    assert bounded(lambda: len(bytearray(2**30))) == 0
    for _ in range(4):
        assert bounded(lambda: sys.__dict__.setdefault("kept", []).append(bytes(150 << 20)) or 1)


def played(reward, task, reply="4", **env_args):
    with EnvPool(one_turn(reward), env_args) as pool:
        return play_all(pool, [[reply]], options={"task": task})[0]


def test_a_task_and_a_reward_make_an_episode_of_one_turn(tmp_path):
    first, last = played({"name": "number", "key": "sum"}, {"a": 2, "sum": "4"}, prompt="{a} + {a}?", system="Add.")
    assert (first.observation, first.info, last.reward, last.terminated) == ("2 + 2?", {"system": "Add."}, 1, True)
    (tmp_path / "own_reward.py").write_text("async def score(reply, task): return len(reply) * len(task['prompt']) / 4")
    messages = [{"role": "user", "content": "{not a template}"}]
    first, last = played(f"{tmp_path}/own_reward.py:score", {"prompt": messages})
    assert (first.observation, last.reward, last.info) == (messages, 0.25, {"success": False})


@pytest.mark.parametrize("value", [None, float("nan")])
def test_a_missing_reward_is_a_failure(value):
    assert isinstance(played(lambda reply, task: value, "a bare prompt"), EnvError)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (None, "set tasks"),
        ({"question": "?", "answer": 1}, "no 'prompt': its keys are question, answer"),
        ({"prompt": "?"}, "no 'answer'"),
        ({"prompt": " ", "answer": 1}, "no 'prompt'"),
        ({"prompt": "?", "answer": "1,5"}, "'1,5' is not a number"),
    ],
)
def test_a_task_that_does_not_fit_is_a_usage_error(task, message):
    error = played("number", task)
    assert isinstance(error, UsageError) and message in str(error)


@pytest.mark.parametrize(
    ("reward", "message"), [("exakt", "did you mean 'exact'"), ("judge", "'model'"), (lambda reply: 1, "reply, task")]
)
def test_a_mistaken_reward_is_named_at_once(reward, message):
    with pytest.raises(UsageError, match=message):
        one_turn(reward)
