import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from turngym.agents import TokenSequence
from turngym.interactions import Episode, Turn
from turngym.rl import AlgorithmConfig, Batch
from turngym.rl.algorithms import shaping
from turngym.rl.algorithms.advantages import discounted, following
from turngym.rl.algorithms.shaping import Moments
from turngym.rl.registry import ADVANTAGES

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
rewards = st.floats(-100, 100, allow_nan=False)


def episode(*turns, group=0, stop="eos"):
    """From (sampled tokens, reward) for each turn."""
    sequence = TokenSequence()
    for number, (length, _) in enumerate(turns):
        sequence.feed([7, 7])
        for _ in range(length):
            sequence.append(1, 1, -1.0, number)
    played = [Turn("", reward, stop if number == 0 else "eos") for number, (_, reward) in enumerate(turns)]
    return Episode(group=group, reward=sum(reward for _, reward in turns), turns=played, sequences=[sequence])


@quick
@given(st.lists(st.tuples(rewards, st.booleans()), min_size=1, max_size=40), st.floats(0, 1))
def test_the_scan_equals_a_loop_over_actions(steps, gamma):
    values, mask = torch.tensor([[r for r, _ in steps]], dtype=torch.float64), torch.tensor([[m for _, m in steps]])
    returns, nexts, ahead, after = torch.zeros_like(values), torch.zeros_like(values), 0.0, 0.0
    for at in reversed(mask[0].nonzero()[:, 0].tolist()):
        returns[0, at] = ahead = steps[at][0] + gamma * ahead
        nexts[0, at], after = after, steps[at][0]
    torch.testing.assert_close(discounted(values, mask, gamma), returns)
    torch.testing.assert_close(following(values, mask), nexts)


@quick
@given(rewards, st.integers(1, 33), st.sampled_from(["grpo", "rloo", "opmd", "gigpo", "rebn"]))
def test_equal_rewards_give_exactly_zero(reward, size, name):
    batch = Batch.of([episode((2, reward))] * size)
    assert not ADVANTAGES[name](batch, AlgorithmConfig()).any()


@quick
@given(st.lists(st.lists(st.tuples(st.integers(0, 3), rewards), max_size=4), min_size=1, max_size=6))
def test_every_advantage_is_finite_even_where_turns_sampled_nothing(played):
    batch = Batch.of([episode(*turns, group=row % 2) for row, turns in enumerate(played)])
    torch.testing.assert_close(batch.rewards.sum(1), batch.episode_rewards * (batch.lengths > 0))
    for name in ("grpo", "rloo", "opmd", "gigpo", "rebn", "gae", "remax", "reinforce++"):
        result = ADVANTAGES[name](batch, AlgorithmConfig())
        assert (result[0] if isinstance(result, tuple) else result).isfinite().all()


def test_groups_of_different_steps_stay_apart():
    episodes = [episode((1, reward)) for reward in (0, 1, 10, 11)]
    episodes[2].step = episodes[3].step = 1
    assert ADVANTAGES["rloo"](Batch.of(episodes), AlgorithmConfig()).tolist() == [-1, 1, -1, 1]


def test_each_long_reply_is_penalised_and_a_cut_one_is_masked():
    batch = Batch.of([episode((4, 0), (3, 1), stop="length"), episode((3, 0), (1, 1))])
    shaping.estimate_advantages(batch, AlgorithmConfig(name="dapo", advantage="remax", cache_length=2), Moments(), 4)
    assert batch.returns.tolist() == [[-0.5] * 4 + [0.5] * 3, [0.5, 0.5, 0.5, 1, 0, 0, 0]]
    assert batch.mask.int().tolist() == [[0, 0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0]]


@pytest.mark.parametrize(
    ("how", "divisor"), [("none", 1), ("ref", 2**0.5), ("running", torch.tensor([0, 2, 10, -4.0]).std().item())]
)
def test_scores_are_clipped_and_then_divided_but_never_centred(how, divisor):
    config = AlgorithmConfig(name="ppo", scale_reward=how)
    moments = shaping.scale_rewards(Batch.of([episode((1, 0)), episode((1, 2))]), config, shaping.Moments())
    shaping.scale_rewards(batch := Batch.of([episode((1, 50)), episode((1, -4))]), config, moments)
    assert batch.rewards[:, 0].tolist() == pytest.approx([10 / divisor, -4 / divisor])


def test_a_kl_penalty_reaches_the_rewards_of_tokens_and_episodes():
    def penalised(advantage):
        batch = Batch.of([episode((1, 0), (1, 1)), episode((1, 1))])
        batch.old_logprobs = torch.tensor([[2.0, 4.0], [0.0, 0.0]])
        config = AlgorithmConfig(advantage=advantage, kl_penalty_fn="k1", kl_coef=0.5)
        shaping.estimate_advantages(batch, config, Moments(), 9)
        return batch.advantages[0].tolist()

    assert penalised("remax") == [-2, -1] and penalised("rloo") == [-3, -3]


def test_the_reward_of_a_masked_reply_still_counts_for_the_turns_before_it():
    batch = Batch.of([played := episode((1, 0), (2, 1))])
    played.turns[1].stop = "length"
    shaping.estimate_advantages(batch, AlgorithmConfig(advantage="remax", mask_truncated=True), Moments(), 2)
    assert batch.advantages.tolist() == [[1, 0, 0]]
