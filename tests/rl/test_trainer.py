import math

import pytest
import tiny
import torch
import training
from games import Chatter
from training import WORDS, Repeat, chat, first_gradient, weights

from turngym.envs import EnvError, UsageError
from turngym.interactions import read_episodes
from turngym.rl import register_advantage, register_loss, register_sample_strategy
from turngym.rl.algorithms import losses
from turngym.rl.registry import ALGORITHMS, SAMPLE_STRATEGIES

CHATS = [{"messages": chat(word, word), "reward": len(word)} for word in WORDS]
PAIRS = [{"chosen": chat(word, word), "rejected": chat(word, "again again")} for word in WORDS]
DATA = {"sft": CHATS, "mix": CHATS, "ilql": CHATS, "dpo": PAIRS}
NAMES = sorted({record.name for record in ALGORITHMS.parts.values()})
SEEN = []


class Wordy(Repeat):
    """Pays for the length of the last reply, so that most groups have something to learn."""

    def step(self, action):
        observation, _, ended, cut, info = super().step(action)
        return observation, float(len(action)) * ended, ended, cut, info


@register_loss
def watched(now, batch, config):
    SEEN.append((now, batch))
    return losses.ppo(now, batch, config)


def watch(tmp_path, algorithm=None, **settings):
    """Learn for a step, and give what the loss saw."""
    SEEN.clear()
    stats = training.trainer(
        tmp_path, algorithm={"loss": "watched", **(algorithm or {})}, **{"steps": 1} | settings
    ).learn()
    return stats, list(SEEN)


@pytest.mark.parametrize("name", NAMES)
def test_every_algorithm_changes_the_weights_on_episodes_of_several_turns(tmp_path, name):
    trainer = training.trainer(tmp_path, env=Wordy, algorithm=name, data=DATA.get(name), steps=1)
    before = weights(trainer)
    (stats,) = trainer.learn()
    assert math.isfinite(stats["loss"]) and stats["grad_norm"] > 0
    assert not torch.equal(before, weights(trainer))


@pytest.mark.parametrize("name", ["sft", "ppo", "grpo", "ilql"])
def test_an_encoder_decoder_model_trains(tmp_path, name):
    trainer = training.trainer(
        tmp_path, "t5", env=Wordy, algorithm=name, data=DATA.get(name), eval_interval=5, eval={"groups": 2}
    )
    stats = trainer.learn()[-1]
    assert stats["grad_norm"] > 0 and stats.get("logprob_gap", 0) < 1e-5


@pytest.mark.parametrize("choices", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_an_unchanged_policy_has_ratio_one(tmp_path, family, choices):
    """At another temperature, with dropout in the config, on both paths, and after an update."""
    shape = {"resid_pdrop": 0.5, "attention_dropout": 0.5, "initializer_range": 0.3}
    settings = {"env_args": {"choices": choices}, "interaction": {"temperature": 0.6}}
    stats, seen = watch(tmp_path, env=Wordy, family=family, shape=shape, steps=2, **settings)
    assert all(line["logprob_gap"] < 1e-5 for line in stats)
    for now, batch in seen:
        torch.testing.assert_close(now.logprobs, batch.rollout_logprobs, atol=1e-4, rtol=0)


def test_later_minibatches_and_epochs_are_compared_with_the_policy_that_sampled(tmp_path):
    stats, seen = watch(tmp_path, {"epochs": 2, "minibatch_size": 8}, env=Wordy, optimizer={"lr": 0.02})
    assert stats[0]["updates"] == 8
    for _, batch in seen:
        torch.testing.assert_close(batch.old_logprobs, batch.rollout_logprobs, atol=1e-4, rtol=0)
    assert (seen[-1][0].logprobs - seen[-1][1].old_logprobs).abs().max() > 0.01


def test_the_gap_leaves_out_rows_that_were_first_scored_after_an_update(tmp_path):
    """Most of these minibatches have no advantage, and score a row only so that momentum gets its step."""
    settings = {"env_args": {"choices": True}, "groups": 12, "group_size": 2, "optimizer": {"lr": 0.05}}
    (stats,) = training.trainer(tmp_path, algorithm={"minibatch_size": 1}, steps=1, **settings).learn()
    assert 0 < stats["groups/mixed"] < 1 and stats["logprob_gap"] < 1e-5


def test_fresh_episodes_are_scored_once(tmp_path):
    trainer = training.trainer(tmp_path, env=Wordy, steps=1)
    scored, scorer = [], trainer.learner.scorer

    class Counting(type(scorer)):
        def __call__(self, sequences, *arguments, **options):
            scored.extend(map(id, sequences))
            return super().__call__(sequences, *arguments, **options)

    scorer.__class__ = Counting
    trainer.learn()
    assert 0 < len(scored) == len(set(scored))


@pytest.mark.parametrize("sampling", [{"top_p": 0.9}, {"top_k": 5}, {"temperature": 0}])
def test_training_refuses_to_sample_what_it_does_not_score(tmp_path, sampling):
    with pytest.raises(UsageError, match=next(iter(sampling))):
        training.trainer(tmp_path, interaction=sampling)


def test_episodes_record_the_version_that_played_them(tmp_path):
    training.trainer(tmp_path, steps=3).learn()
    assert {(each.step, each.policy_version) for each in read_episodes(tmp_path)} == {(1, 0), (2, 1), (3, 2)}


@pytest.mark.parametrize("name", ["grpo", "rloo", "opmd", "gigpo", "dapo"])
def test_equal_rewards_teach_exactly_nothing(tmp_path, name):
    settings = {"env": Chatter, "env_args": {"turns": 1, "reward": 0.35}, "tokenizer": tiny.tokenizer()}
    trainer = training.trainer(tmp_path, algorithm={"name": name, "penalty_factor": 0}, group_size=7, **settings)
    before = weights(trainer)
    assert all(line["grad_norm"] == 0 and line["logprob_gap"] < 1e-5 for line in trainer.learn())
    assert torch.equal(before, weights(trainer))


def test_an_advantage_belongs_to_an_episode_however_many_sequences_it_has(tmp_path):
    class Uneven(Chatter):
        def step(self, action):
            return "more", 1.0, action == "a", False, self.info

    settings = {
        "env": Uneven,
        "env_args": {"info": {"choices": ["a", "b"]}},
        "tokenizer": tiny.tokenizer(),
        "groups": 1,
    }
    _, ((_, batch),) = watch(tmp_path, interaction={"history_turns": 0, "max_turns": 5}, **settings)
    rewards = torch.tensor([episode.reward for episode in batch.episodes])
    assert len({len(episode.sequences) for episode in batch.episodes}) > 1
    expected = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    torch.testing.assert_close(batch.advantages, expected[:, None] * batch.mask)


@pytest.mark.parametrize("observation", ["x", "x" * 60])
def test_the_length_of_observations_changes_no_return(tmp_path, observation):
    settings = {
        "env_args": {"observation": observation, "info": {"choices": ["a", "b"]}},
        "tokenizer": tiny.tokenizer(),
    }
    _, ((_, batch),) = watch(tmp_path, {"name": "reinforce++", "gamma": 0.5}, env=Chatter, groups=1, **settings)
    assert batch.returns.tolist() == [[1.75, 1.5, 1.0]] * 8


class Flaky(Wordy):
    def __init__(self, failure, when):
        super().__init__(choices=True)
        self.failure, self.when = failure, when

    def step(self, action):
        result = super().step(action)
        if result[2] and action in self.when:
            if self.failure == "raise":
                raise RuntimeError("the board fell over")
            if self.failure == "outage":
                raise EnvError("the server is gone")
            return "", self.failure, True, False, {}
        return result


@pytest.mark.parametrize("failure", ["outage", "raise", None, math.nan])
def test_a_failure_is_recorded_and_only_an_outage_is_left_out_of_its_group(tmp_path, failure):
    (stats,), seen = watch(tmp_path, env=Flaky, env_args={"failure": failure, "when": ["red"]}, groups=1, group_size=24)
    episodes = list(read_episodes(tmp_path))
    paid = [episode.reward for episode in episodes if not episode.failed]
    assert len(episodes) == 24 and stats["end/error"] == 24 - len(paid) > 0
    assert stats["reward/mean"] == pytest.approx(sum(paid) / 24)
    crashes = [-2 * (max(paid) - min(paid))] * (24 - len(paid)) * (failure != "outage")
    rewards, ((_, batch),) = torch.tensor(paid + crashes), seen
    torch.testing.assert_close(
        batch.advantages[:, 0].sort().values, ((rewards - rewards.mean()) / (rewards.std() + 1e-6)).sort().values
    )


def test_training_stops_with_the_first_traceback_when_most_of_a_step_fails(tmp_path):
    trainer = training.trainer(tmp_path, env=Flaky, env_args={"failure": "raise", "when": WORDS[:3]})
    before = weights(trainer)
    with pytest.raises(EnvError, match=r"(?s)of 32 episodes failed.*Traceback.*the board fell over"):
        trainer.learn()
    assert torch.equal(before, weights(trainer))


@pytest.mark.parametrize(
    "algorithm",
    [
        {"entropy_coef": 0.1},
        {"loss_agg_mode": "seq-mean-token-mean"},
        {"loss_agg_mode": "seq-mean-token-sum"},
        {"loss_agg_mode": "seq-mean-token-sum-norm"},
        *({"name": name} for name in ("ppo", "gspo", "mix", "dpo", "ilql", "rebn")),
    ],
    ids=lambda algorithm: str(*algorithm.values()),
)
def test_micro_batches_do_not_change_the_update(tmp_path, algorithm):
    settings = {"env": Wordy, "algorithm": algorithm, "data": DATA.get(algorithm.get("name")), "steps": 1}
    whole, split = (first_gradient(training.trainer(tmp_path / str(n), token_budget=n, **settings)) for n in (9999, 30))
    assert whole.norm() > 0 and (whole - split).norm() < 1e-4 * whole.norm()


def test_rows_with_nothing_to_learn_are_skipped_but_still_count(tmp_path):
    settings = {"env_args": {"choices": True}, "groups": 12, "group_size": 2, "steps": 1}
    skipping = training.trainer(tmp_path / "skipping", **settings)
    rows, predict = [], skipping.learner.predict
    skipping.learner.predict = lambda batch, **options: rows.append(len(batch)) or predict(batch, **options)
    every = first_gradient(training.trainer(tmp_path / "every", algorithm={"loss": "watched"}, **settings))
    torch.testing.assert_close(first_gradient(skipping), every, atol=1e-6, rtol=1e-4)
    assert 0 < sum(rows) < 24


def test_small_updates_survive_bfloat16(tmp_path):
    model = tiny.model("llama", training.tokenizer()).bfloat16()
    trainer = training.trainer(tmp_path, model=model, env=Wordy, dtype="bfloat16", optimizer={"lr": 1e-6}, steps=1)
    before = model.model.norm.weight.detach().clone()
    trainer.learn()
    saved = type(model).from_pretrained(tmp_path / "model").model.norm.weight
    assert 5e-7 < (saved - before).abs().max() < 2e-6


@register_loss
def poisoned(now, batch, config):
    return losses.ppo(now, batch, config)[0] * (math.nan if batch.episodes[0].step == 2 else 1)


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(tmp_path):
    trainer, history = training.trainer(tmp_path, env=Wordy, algorithm={"loss": "poisoned"}, steps=3), []
    stats = trainer.learn(log_fn=lambda _: history.append(weights(trainer)))
    assert [line["updates/skipped"] for line in stats] == [0, 1, 0]
    assert torch.equal(history[0], history[1]) and not torch.equal(history[1], history[2])
    assert history[2].isfinite().all() and "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_stale_episodes_get_importance_weights(tmp_path):
    old = training.trainer(tmp_path / "old", env=Wordy, steps=1)
    old.learn()

    def gradient(name, version, shift):
        episodes = list(read_episodes(tmp_path / "old"))
        for episode in episodes:
            episode.policy_version = version
            for sequence in episode.sequences:
                sequence.logprobs = [logprob + shift for logprob in sequence.logprobs]
        trainer = training.trainer(tmp_path / name, env=None, steps=1)
        trainer.push_to_store(episodes)
        return first_gradient(trainer)

    fresh = gradient("fresh", 0, math.log(4))
    torch.testing.assert_close(gradient("stale", -1, math.log(4)), fresh / 4, atol=1e-6, rtol=1e-3)
    torch.testing.assert_close(gradient("capped", -1, -math.log(4)), fresh * 2, atol=1e-6, rtol=1e-3)


def test_episodes_of_another_temperature_cannot_be_pushed(tmp_path):
    greedy = training.trainer(tmp_path).preview(1)
    with pytest.raises(UsageError, match="played at temperature 1"):
        training.trainer(tmp_path).push_to_store(greedy)


def test_the_kl_coefficient_follows_its_target(tmp_path):
    algorithm = {"name": "ppo", "kl_coef": 0.1, "kl_target": 1e-9, "kl_horizon": 8}
    stats = training.trainer(tmp_path, env=Wordy, algorithm=algorithm, groups=8, steps=3).learn()
    assert stats[0]["kl"] == 0 and stats[1]["kl"] > 0
    assert [line["kl_coef"] for line in stats] == pytest.approx([0.1, 0.08, 0.096])


def test_warm_up_trains_as_sft_and_then_plays(tmp_path):
    algorithm = {"name": "ppo", "sft_warmup_steps": 2, "sft_warmup_dataset": CHATS}
    trainer = training.trainer(tmp_path, algorithm=algorithm, steps=3)
    assert [trainer.strategy.warmup_state(step) for step in (1, 2, 3)] == [(True, False), (True, True), (False, False)]
    stats = trainer.learn()
    assert ["reward/mean" in line for line in stats] == [False, False, True]
    assert stats[1]["loss"] < stats[0]["loss"]


def test_dapo_plays_on_until_enough_groups_differ(tmp_path):
    settings = {"env_args": {"choices": True}, "groups": 6, "group_size": 2}
    (stats,), seen = watch(tmp_path, {"name": "dapo", "max_rounds": 20}, **settings)
    episodes = list(read_episodes(tmp_path))
    assert stats["rounds"] > 1 and len({each.id for each in episodes}) == len(episodes) == 12 * stats["rounds"]
    assert len({each.seed for each in episodes}) == 6 * stats["rounds"]
    assert sorted(seen[0][1].episode_rewards.tolist()) == [0] * 6 + [1] * 6


def test_remax_subtracts_the_reward_of_greedy_play_on_the_same_task(tmp_path):
    settings = {"env_args": {"choices": True}, "groups": 12, "group_size": 2, "shape": {"initializer_range": 0.5}}
    greedy = {each.seed: each.reward for each in training.trainer(tmp_path, **settings).preview(1)}
    _, ((_, batch),) = watch(tmp_path, {"name": "remax"}, **settings)
    assert set(greedy.values()) == {0, 1} and len(list(read_episodes(tmp_path))) == 24
    assert batch.advantages[:, 0].tolist() == [each.reward - greedy[each.seed] for each in batch.episodes]


def test_mix_keeps_expert_rows_out_of_the_groups(tmp_path):
    _, ((_, batch),) = watch(tmp_path, {"name": "mix", "expert_data_ratio": 0.3}, env=Wordy, data=CHATS)
    assert batch.expert_mask.sum() == math.ceil(0.3 * 32)
    assert not batch.advantages[batch.expert_mask].any() and batch.advantages[:, 0].sum().abs() < 1e-4


def test_rft_learns_from_the_best_distinct_samples_of_a_growing_pool(tmp_path):
    algorithm = {"name": "rft", "n_improve_steps": 2, "start_percentile": 0.9, "minibatch_size": 0}
    stats, seen = watch(tmp_path, algorithm, env_args={"choices": True}, steps=3, group_size=64)
    assert [line["rft/pool"] for line in stats] == [256, 256, 512]
    for _, batch in seen:
        samples = [tuple(episode.sequences[0].tokens) for episode in batch.episodes]
        assert len(set(samples)) == len(samples) and batch.episode_rewards.min() == 1


def test_parts_register_by_name_and_only_once(tmp_path):
    @register_advantage("Constant")
    def constant(batch, config):
        return torch.full([len(batch)], 2.0)

    @register_sample_strategy
    class Halved(SAMPLE_STRATEGIES["default"]):
        def experience(self, step):
            return super().experience(step)[::2]

    warm_up = {"sft_warmup_steps": 1, "sft_warmup_dataset": CHATS}
    stats, ((_, batch),) = watch(tmp_path, {"advantage": "constant", "sample_strategy": "halved", **warm_up}, steps=2)
    assert batch.advantages[:, 0].tolist() == [2] * 16 and "reward/mean" not in stats[0]
    with pytest.raises(UsageError, match="already registered"):
        register_advantage("grpo")(constant)
