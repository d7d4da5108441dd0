"""Playing ahead of training, replay, and training from files."""

import json
import threading
import time

import pytest
import tiny
import torch
import training
from training import Repeat, lines, trainer, weights

from turngym.envs import EnvError, UsageError
from turngym.interactions import read_episodes
from turngym.rl import TrainConfig, bench

CHOICES = {"env_args": {"choices": True}}


def versions(folder):
    return {(episode.step, episode.policy_version) for episode in read_episodes(folder)}


@pytest.mark.parametrize(
    ("interval", "offset", "expected"),
    [(1, 1, [0, 0, 1, 2, 3, 4]), (2, 0, [0, 0, 2, 2, 4, 4]), (2, 1, [0, 0, 0, 2, 2, 4])],
)
def test_each_step_is_played_by_the_weights_that_the_schedule_names(tmp_path, interval, offset, expected):
    metrics = trainer(tmp_path, steps=6, sync_interval=interval, sync_offset=offset, **CHOICES).learn()
    assert versions(tmp_path) == set(enumerate(expected, 1))
    assert [line["staleness/max"] for line in metrics] == [step - used for step, used in enumerate(expected)]
    # Fresh episodes match the trainer, and stale ones do not.
    assert [line["logprob_gap"] < 1e-5 for line in metrics] == [line["staleness/max"] == 0 for line in metrics]


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_stale_episode_has_the_log_probs_of_the_version_that_it_records(tmp_path, lora):
    from turngym.rl.learner.scoring import Scorer

    made = trainer(tmp_path, steps=4, sync_offset=1, save_interval=1, keep_checkpoints=4, lora=lora, **CHOICES)
    made.learn()
    sequences = [each for episode in read_episodes(tmp_path) if episode.step == 4 for each in episode.sequences]
    recorded = torch.tensor([p for each in sequences for p, on in zip(each.logprobs, each.mask, strict=True) if on])
    made.load(tmp_path / "checkpoints/step-000002")
    assert torch.allclose(Scorer(made.agent)(sequences).logprobs, recorded, atol=1e-5)


def test_the_next_rollout_is_played_during_the_update(tmp_path):
    resets, overlapped = [], []

    class Counted(Repeat):
        def reset(self, **arguments):
            resets.append(None)
            return super().reset(**arguments)

    def wait_for_second_rollout(*arguments):
        deadline = time.monotonic() + 20
        while len(resets) < 64 and time.monotonic() < deadline:
            time.sleep(0.01)
        overlapped.append(len(resets))

    made = trainer(tmp_path, env=Counted, sync_offset=1)
    made.learner.optimizer.adamw.register_step_pre_hook(wait_for_second_rollout)
    made.learn()
    assert overlapped == [64, 64]


@pytest.mark.parametrize(
    "settings", [{"sync_offset": 1}, {"sync_interval": 2, "eval_interval": 2}, {"buffer": {"replay": 3}}]
)
def test_resuming_equals_never_stopping(tmp_path, settings):
    settings = settings | CHOICES | {"steps": 5, "save_interval": 3, "eval": {"groups": 2}}
    (whole := trainer(tmp_path / "whole", **settings)).learn()

    def crash(stats):
        if stats["step"] == 4:
            raise RuntimeError

    with pytest.raises(RuntimeError):
        trainer(tmp_path / "cut", **settings).learn(crash)
    resumed = trainer(tmp_path / "cut", **settings)
    assert resumed.progress.step >= 3
    resumed.learn()
    assert torch.allclose(weights(resumed), weights(whole), atol=1e-5)
    assert versions(tmp_path / "cut") == versions(tmp_path / "whole")
    assert len(list(read_episodes(tmp_path / "cut"))) == 5 * 32


@pytest.mark.parametrize("name", ["dapo", "remax", "rft", "ppo"])
def test_every_strategy_keeps_to_the_bound(tmp_path, name):
    algorithm = {"name": name} | ({"n_improve_steps": 3} if name == "rft" else {})
    trainer(tmp_path, steps=4, sync_offset=1, group_size=4, algorithm=algorithm, **CHOICES).learn()
    episodes = list(read_episodes(tmp_path))
    assert episodes and all(0 <= episode.step - 1 - episode.policy_version <= 1 for episode in episodes)
    assert len({episode.id for episode in episodes}) == len(episodes)
    assert len({episode.seed for episode in episodes}) == len(episodes) / 4


def test_stopping_ends_a_rollout_that_waits_for_its_environment(tmp_path):
    resets, release = [], threading.Event()

    class Hanging(Repeat):
        def reset(self, **arguments):
            resets.append(None)
            if len(resets) > 32:
                release.wait(100)
            return super().reset(**arguments)

    def interrupt(stats):
        raise KeyboardInterrupt

    made = trainer(tmp_path, env=Hanging, sync_offset=1)
    with pytest.raises(KeyboardInterrupt):
        made.learn(interrupt)
    alive = {thread.name for thread in threading.enumerate()}
    release.set()
    assert not alive & {"turngym-rollout", "turngym-sampler"}
    assert [path.name for path in made.folder.checkpoints()] == ["step-000001"]


@pytest.mark.parametrize("save_interval", [0, 1])
def test_a_rollout_that_failed_is_played_again_on_resuming(tmp_path, save_interval):
    resets, broken = [], [True]

    class Flaky(Repeat):
        def reset(self, **arguments):
            resets.append(None)
            assert len(resets) <= 32 or not broken, "the service is down"
            return super().reset(**arguments)

    with pytest.raises(EnvError, match="the service is down"):
        trainer(tmp_path, env=Flaky, sync_offset=1, save_interval=save_interval).learn()
    broken.clear()
    assert len(trainer(tmp_path, env=Flaky, sync_offset=1).learn()) == 2


def test_replay_takes_the_newest_and_least_used_groups_and_drops_the_rest(tmp_path):
    made = trainer(tmp_path, steps=4, groups=1, group_size=2, buffer={"replay": 1, "decay": 0.5, "capacity": 4})
    metrics = made.learn()
    assert [line["staleness/max"] for line in metrics] == [0, 1, 1, 1]
    assert [line["episodes"] for line in metrics] == [2] * 4
    kept = (tmp_path / "checkpoints/step-000004/buffer/replay.jsonl").read_text().splitlines()
    assert [(uses, first["step"]) for uses, first, _ in map(json.loads, kept)] == [(1, 4), (2, 3)]
    assert not (tmp_path / "model/buffer").exists()


def test_training_from_a_folder_of_episodes_repeats_the_run_that_played_them(tmp_path):
    (played := trainer(tmp_path / "played", steps=3, **CHOICES)).learn()
    settings = {"mode": "train", "buffer": {"source": str(tmp_path / "played")}, "env": None}
    trainer(tmp_path / "read", steps=2, **settings).learn()
    (read := trainer(tmp_path / "read", steps=3, **settings)).learn()
    assert torch.allclose(weights(read), weights(played), atol=1e-4)

    with pytest.raises(UsageError, match="holds 12 groups, and the run needs 16"):
        trainer(tmp_path / "long", steps=4, **settings)
    with pytest.raises(UsageError, match="played at"):
        trainer(tmp_path / "hot", interaction={"temperature": 2}, **settings)
    with pytest.raises(UsageError, match="another tokenizer"):
        trainer(tmp_path / "other", tokenizer=tiny.tokenizer(), **settings).learn()


def test_bench_evaluates_each_checkpoint_as_the_trainer_did(tmp_path):
    model = tiny.folder(tmp_path / "model", tokenizer=training.tokenizer())
    made = trainer(tmp_path / "run", model=model, save_interval=1, eval_interval=1, eval={"groups": 16}, **CHOICES)
    made.learn()
    results = bench(made.config)
    assert results == lines(tmp_path / "run/bench.jsonl") == lines(tmp_path / "run/evaluations.jsonl")[1:]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mode": "explore"}, "needs the output_dir"),
        ({"buffer": {"source": "sqlite:///x"}}, "would ignore buffer.source"),
        ({"mode": "train", "buffer": {"source": "postgresql://me:secret@db/x"}}, "PGPASSWORD"),
        ({"mode": "explore", "algorithm": "sft"}, "no use for explorers"),
        ({"backend": "vllm", "algorithm": "ilql"}, "Q heads"),
        ({"vllm": {"urls": ["http://me:secret@host"]}}, "without a password"),
        ({"vllm": {"urls": ["localhost:8000"]}}, "must be like http"),
        ({"base_url": "http://localhost:8000/v1"}, "vllm.urls"),
        ({"memory": {}, "sync_offset": 1}, "excludes"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        TrainConfig(model="model", env=Repeat, **settings)
    assert "secret" not in str(refusal.value)
