"""Explorers and a trainer that meet in a database."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import scaling
import sqlalchemy
import tiny
import torch
import training
from scaling import running, turngym, until
from training import Repeat, lines, trainer, weights

from turngym.agents import ScriptedAgent
from turngym.envs import EnvError, UsageError
from turngym.interactions import read_episodes
from turngym.rl import TrainConfig, explore


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    model = tiny.folder(tmp_path_factory.mktemp("model"), tokenizer=training.tokenizer())
    return {"model": model, "env_args": {"choices": True}, "steps": 3}


def learn_with_explorers(made, count=2):
    with ThreadPoolExecutor() as threads:
        explorers = []
        for _ in range(count):
            before = len(seen(made))
            explorers.append(threads.submit(explore, made.config))
            until(lambda before=before: len(seen(made)) > before or explorers[-1].done(), 30)  # Models load in turn.
        return made.learn(), [explorer.result() for explorer in explorers]


def query(url, text):
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        return connection.execute(sqlalchemy.text(text)).all()


def seen(made):
    return query(f"sqlite:///{made.folder.path}/buffer.sqlite", "select * from turngym_explorers_1")


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_explorers_give_the_weights_of_one_process(tmp_path, shared, lora):
    (alone := trainer(tmp_path / "alone", lora=lora, **shared)).learn()
    made = trainer(tmp_path / "apart", mode="train", buffer={"timeout": 30}, lora=lora, **shared)
    metrics, summaries = learn_with_explorers(made)
    assert torch.allclose(weights(made), weights(alone), atol=1e-4)
    assert sum(summary.count for summary in summaries) == 3 * 32
    assert max(line["logprob_gap"] for line in metrics) < 1e-5


def test_a_buffer_can_be_filled_first_and_trained_on_later(tmp_path, shared):
    made = trainer(tmp_path, mode="train", sync_interval=3, buffer={"timeout": 5}, **shared)
    assert explore(made.config).count == 3 * 32
    assert [line["staleness/max"] for line in made.learn()] == [0, 1, 2]


def test_a_strategy_that_plays_now_and_then_keeps_to_the_bound(tmp_path, shared):
    settings = shared | {"steps": 4, "group_size": 4, "algorithm": {"name": "rft", "n_improve_steps": 3}}
    learn_with_explorers(trainer(tmp_path, mode="train", sync_offset=1, buffer={"timeout": 30}, **settings), 1)
    assert {(episode.step, episode.policy_version) for episode in read_episodes(tmp_path)} == {(1, 0), (4, 3)}


def test_neither_side_waits_for_ever(tmp_path, shared):
    made = trainer(tmp_path, mode="train", buffer={"timeout": 0.1}, **shared)
    with pytest.raises(ConnectionError, match="--mode explore"):
        made.learn()
    with pytest.raises(ConnectionError, match="--mode train"):
        explore(made.config)


def test_an_explorer_with_other_settings_is_refused(tmp_path, shared):
    made = trainer(tmp_path, mode="train", **shared)
    with pytest.raises(UsageError, match="its seed is 0, not 1"):
        explore(made.config.model_copy(update={"seed": 1}))


def test_a_run_that_is_refused_while_it_is_built_leaves_nothing(tmp_path, shared):
    settings = shared | {"mode": "train", "model": ScriptedAgent(["red"])}
    with pytest.raises(UsageError, match="no weights to train"):
        trainer(tmp_path / "run", **settings)
    with pytest.raises(UsageError, match="no weights to train"):
        explore(TrainConfig(env=Repeat, output_dir=tmp_path / "run", **settings))
    assert not (tmp_path / "run").exists()


def test_a_rollout_that_failed_is_asked_for_again(tmp_path, shared):
    broken = [True]

    class Flaky(Repeat):
        def reset(self, **arguments):
            assert not broken, "the service is down"
            return super().reset(**arguments)

    settings = shared | {"mode": "train", "env": Flaky, "steps": 1, "buffer": {"timeout": 30}}
    made = trainer(tmp_path, **settings)
    explore(made.config)
    with pytest.raises(EnvError, match="the service is down"):
        made.learn()
    broken.clear()
    metrics, _ = learn_with_explorers(trainer(tmp_path, **settings), 1)
    assert metrics[0]["end/terminated"] == 32


@contextlib.contextmanager
def postgresql():
    """The URL of a new server on loopback. PostgreSQL will not run as root."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert found, "PostgreSQL is not installed; `make test-all` installs it"
    programs, user, port = Path(found).resolve().parent, "nobody" if os.getuid() == 0 else None, scaling.free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--auth=trust", "--username=turngym", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "--wait", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield f"postgresql+psycopg://turngym@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_three_processes_learn_the_demo_although_each_kind_is_killed(tmp_path, kind):
    run, log = tmp_path / "run", tmp_path / "log"
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(postgresql()) if kind == "postgresql" else f"sqlite:///{run}/buffer.sqlite"
        buffer = {"lease": 5, "timeout": 300} | ({"source": url} if kind == "postgresql" else {})
        values = scaling.settings(scaling.model_folder(tmp_path / "model"), run, sync_offset=1, save_interval=5)
        file = scaling.config_file(tmp_path / "run.toml", values | {"buffer": buffer, "mode": "train"})

        def start(mode):
            return stack.enter_context(running(*turngym("train", file, "--mode", mode), log=log))

        def reach(step):
            until((run / f"episodes/step-{step:06}.jsonl").exists)

        def stored():
            return dict(query(url, "select number, episodes from turngym_groups_1 where episodes is not null"))

        learner, doomed, survivor = start("train"), start("explore"), start("explore")
        reach(3)
        until(lambda: len(query(url, "select distinct explorer from turngym_groups_1 where episodes is null")) > 2)
        doomed.kill()
        reach(8)
        learner.kill()
        learner.wait()
        before = stored()
        assert [start("train").wait(600), survivor.wait(60)] == [0, 0], log.read_text()
        after = stored()

    assert before.items() <= after.items()
    assert sorted(after) == list(range(values["steps"] * values["groups"]))
    (tmp_path / "stored.jsonl").write_text("\n".join(after.values()) + "\n")

    def played(path):
        return sorted((each.seed, each.policy_version, each.sequences[0].logprobs) for each in read_episodes(path))

    assert played(run) == played(tmp_path / "stored.jsonl")
    metrics = lines(run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, values["steps"] + 1))
    assert max(line["staleness/max"] for line in metrics) == 1
    assert scaling.final_reward(metrics) > scaling.LEARNED
