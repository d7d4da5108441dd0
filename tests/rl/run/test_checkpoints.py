import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
import tiny
import torch
import training
from safetensors.torch import load_file, save
from training import WORDS, Repeat, chat, lines, weights

from turngym.envs import UsageError
from turngym.interactions import read_episodes
from turngym.rl import Observer

CHATS = [{"messages": chat(word, other), "reward": word == other} for word in WORDS for other in WORDS]
RUNS = {
    "grpo": {},
    "ppo": {
        "algorithm": {
            "name": "ppo",
            "kl_target": 0.1,
            "scale_reward": "running",
            "num_layers_unfrozen": 1,
            "minibatch_size": 4,
        },
        "groups": 8,
    },
    "lora": {"lora": {"r": 2}, "algorithm": {"kl_coef": 0.1}},
    "ilql": {"algorithm": {"name": "ilql", "alpha": 0.5, "steps_for_target_q_sync": 3}, "data": CHATS},
    "rft": {"algorithm": "rft", "group_size": 8},
    "dapo": {"algorithm": "dapo", "group_size": 2},
    "mixtral": {"family": "mixtral"},
}


def trainer(folder, **settings):
    return training.trainer(folder, **{"env_args": {"choices": True}, "tasks": list(range(7))} | settings)


def record(folder):
    """What two equal runs must agree on exactly, and what to rounding."""
    played = (
        sorted((each.id, each.seed, each.task, each.reward, each.sequences[0].tokens) for each in read_episodes(folder))
        if (folder / "episodes").exists()
        else []
    )
    logs = lines(folder / "metrics.jsonl") + lines(folder / "evaluations.jsonl")
    figures = {f"{at} {key}": value for at, line in enumerate(logs) for key, value in line.items() if "time" not in key}
    tensors = {
        name: value for file in (folder / "model").glob("*.safetensors") for name, value in load_file(file).items()
    }
    return played, figures, tensors


def assert_same_run(one, other):
    (played, figures, tensors), expected = record(one), record(other)
    assert played == expected[0]
    assert figures == pytest.approx(expected[1], rel=1e-3, abs=1e-5)
    torch.testing.assert_close(tensors, expected[2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", RUNS)
def test_raising_steps_continues_a_run_as_if_it_had_never_stopped(tmp_path, name):
    trainer(tmp_path / "whole", steps=4, **RUNS[name]).learn()
    first = trainer(tmp_path / "parts", steps=2, **RUNS[name])
    first.learn()
    second = trainer(tmp_path / "parts", steps=4, **RUNS[name])
    assert torch.equal(weights(first), weights(second)) and first.progress == second.progress
    second.learn()
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_what_was_logged_after_the_last_checkpoint_is_played_again_not_doubled(tmp_path):
    def crash(stats):
        if stats["step"] == 3:
            raise ZeroDivisionError

    settings = {"steps": 4, "save_interval": 2, "eval_interval": 4, "eval": {"tasks": [0], "groups": 4}}
    trainer(tmp_path / "whole", **settings).learn()
    with pytest.raises(ZeroDivisionError):
        trainer(tmp_path / "parts", **settings).learn(log_fn=crash)
    shutil.rmtree(tmp_path / "parts/checkpoints/step-000003")  # A kill, unlike an error, would not have saved it.
    with open(tmp_path / "parts/metrics.jsonl", "a") as file:
        file.write('\0\0\0\n{"step": 4, "rew')
    resumed = trainer(tmp_path / "parts", **settings)
    assert resumed.progress.step == 2 and (tmp_path / "parts/episodes/step-000003.jsonl").exists()
    resumed.learn()
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("moment", "saved"), [("rollout", 1), ("update", 2)])
def test_a_signal_saves_the_last_whole_step(tmp_path, number, moment, saved):
    settings = {"steps": 3, "algorithm": {"epochs": 2}}
    armed = []

    def send(*arguments):
        if armed and armed.pop():
            os.kill(os.getpid(), number)

    class Signalling(Repeat):
        def step(self, action):
            if moment == "rollout":
                send()
            return super().step(action)

    trainer(tmp_path / "whole", env=Signalling, **settings).learn()
    stopped, handler = trainer(tmp_path / "parts", env=Signalling, **settings), signal.getsignal(number)
    if moment == "update":
        stopped.learner.optimizer.adamw.register_step_post_hook(send)
    with pytest.raises(KeyboardInterrupt):
        stopped.learn(log_fn=lambda stats: armed.append(True))
    assert [path.name for path in stopped.folder.checkpoints()] == [f"step-00000{saved}"]
    assert signal.getsignal(number) is handler
    trainer(tmp_path / "parts", env=Signalling, **settings).learn()
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_mistake_that_shows_in_mid_run_loses_no_step(tmp_path):
    class Incomplete(Repeat):
        def step(self, action):
            if made.agent.version == 2:
                raise UsageError("the task has no answer")
            return super().step(action)

    made = trainer(tmp_path, env=Incomplete, steps=4)
    with pytest.raises(UsageError, match="no answer"):
        made.learn()
    assert [path.name for path in made.folder.checkpoints()] == ["step-000002"]


def test_the_newest_checkpoints_and_the_best_are_kept(tmp_path):
    class Peaking(Repeat):
        def step(self, action):
            return "", -abs(made.agent.version - 2), True, False, {}

    made = training.trainer(tmp_path, env=Peaking, steps=6, save_interval=1, eval_interval=2, eval={"groups": 2})
    made.learn()
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [f"step-00000{n}" for n in (2, 5, 6)]
    assert made.folder.best_checkpoint().name == "step-000002"


def test_a_checkpoint_holds_no_pickle_and_opens_as_a_model(tmp_path):
    made = trainer(tmp_path, algorithm="ppo")
    made.learn()
    (checkpoint,) = made.folder.checkpoints()
    assert {file.suffix for file in checkpoint.iterdir()} == {".json", ".safetensors", ".jinja"}
    for folder in checkpoint, tmp_path / "model":
        torch.testing.assert_close(
            type(made.agent.model).from_pretrained(folder).state_dict(), made.agent.model.state_dict()
        )


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    """The kernel refuses large files here, as it refuses any when the disk is full."""
    trainer(tmp_path / "whole", steps=3, keep_checkpoints=1).learn()
    trainer(tmp_path / "parts", steps=2, keep_checkpoints=1).learn()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (120_000, limits[1]))
    try:
        with pytest.raises(OSError, match="earlier checkpoints are untouched"):
            trainer(tmp_path / "parts", steps=3, keep_checkpoints=1).learn()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "parts/checkpoints").iterdir()] == ["step-000002"]
    trainer(tmp_path / "parts", steps=3, keep_checkpoints=1).learn()
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_folder_that_cannot_take_a_checkpoint_is_refused_before_any_step(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"cannot write to .*file is read-only, or no folder"):
        trainer(tmp_path / "file/run", model="./absent")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(UsageError, match="a checkpoint takes"):
        trainer(tmp_path / "full").learn()
    assert not (tmp_path / "full").exists() and trainer(tmp_path / "small", lora={"r": 1}).learn()


@pytest.mark.parametrize("name", ["ppo", "lora"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_still_resumes(tmp_path, name):
    trainer(tmp_path, steps=2, save_interval=1, **RUNS[name]).learn()
    newest, made = tmp_path / "checkpoints/step-000002", trainer(tmp_path, steps=3, **RUNS[name])
    damage = [(file, file.read_bytes()[:50]) for file in [*newest.glob("*.safetensors"), newest / "state.json"]]
    (weights_file,) = newest.glob("*model.safetensors")
    damage += [(weights_file, save(dict([*load_file(weights_file).items()][1:]), {"format": "pt"}))]
    damage += [(newest / "state.json", b'{"format": 1, "step": "two"}')]
    for file, damaged in damage:
        whole = file.read_bytes()
        file.unlink()  # so that model/, which links to it, stays whole
        file.write_bytes(damaged)
        with pytest.raises(UsageError, match=r"step-000002 is damaged.*move it away to resume from the one before"):
            made.load()
        file.write_bytes(whole)
    newest.rename(newest.with_name("step-000002 broken 1"))
    with pytest.raises(UsageError, match=r"has reached step 2.*model"):
        trainer(tmp_path, steps=3, **RUNS[name]).learn()
    shutil.rmtree(tmp_path / "model")
    assert [line["step"] for line in trainer(tmp_path, steps=3, **RUNS[name]).learn()] == [1, 2, 3]


def test_everyone_who_may_read_a_run_may_read_its_weights(tmp_path):
    trainer(tmp_path, steps=1, algorithm="ppo", groups=4).learn()
    modes = {file.stat().st_mode for file in [*tmp_path.rglob("*.safetensors"), tmp_path / "metrics.jsonl"]}
    assert len(modes) == 1


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"optimizer": {"lr": 0.5}}, {"tasks": list(range(1, 8))}, {"lora": {}}]
)
def test_a_folder_that_holds_a_different_run_is_refused_untouched(tmp_path, change):
    trainer(tmp_path, steps=1).learn()
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f"different run: its {next(iter(change))}"):
        trainer(tmp_path, **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["config.toml", "model", "metrics.jsonl"])
def test_a_file_of_the_users_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UsageError, match=name):
        trainer(tmp_path)


def test_a_run_that_failed_before_its_first_step_leaves_its_folder_free(tmp_path):
    with pytest.raises(UsageError, match="nothing to play"):
        training.trainer(tmp_path, env=None).learn()
    assert len(trainer(tmp_path).learn()) == 2


def test_a_finished_run_whose_checkpoints_were_deleted_is_not_started_over(tmp_path):
    trainer(tmp_path, steps=1).learn()
    shutil.rmtree(tmp_path / "checkpoints")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="checkpoints are gone"):
        trainer(tmp_path, steps=2).learn()
    assert contents(tmp_path) == before


def test_two_trainers_cannot_share_a_folder(tmp_path):
    class Intruder(Observer):
        def started(self, first):
            trainer(tmp_path).learn()

    first = trainer(tmp_path)
    first.observers.append(Intruder())
    with pytest.raises(UsageError, match="another process is training"):
        first.learn()


def test_save_and_load_carry_the_full_state_to_another_run(tmp_path):
    whole = trainer(tmp_path / "whole", steps=3)
    whole.learn(log_fn=lambda stats: stats["step"] == 2 and whole.save(tmp_path / "kept"))
    branch = trainer(tmp_path / "branch", steps=3)
    branch.load(tmp_path / "kept")
    assert [line["step"] for line in branch.learn()] == [3]
    torch.testing.assert_close(weights(branch), weights(whole), atol=1e-4, rtol=0)

    whole.load(tmp_path / "kept")
    with pytest.raises(UsageError, match="has reached step 3"):
        whole.learn()
    with pytest.raises(UsageError, match="not a checkpoint"):
        whole.save(tmp_path)
    with pytest.raises(UsageError, match="not a checkpoint of this model"):
        trainer(tmp_path / "other", shape={"hidden_size": 16}).load(tmp_path / "kept")
    trainer(tmp_path / "gpt2", family="gpt2").save(tmp_path / "foreign")
    with pytest.raises(UsageError, match="lacks 21 of a LlamaForCausalLM's weights"):
        whole.load(tmp_path / "foreign")


def test_a_checkpoint_of_a_later_format_is_refused(tmp_path):
    trainer(tmp_path, steps=1).learn()
    state = tmp_path / "checkpoints/step-000001/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 2}))
    with pytest.raises(UsageError, match="format"):
        trainer(tmp_path)


def run_until_killed(folder, model, started):
    torch.set_num_threads(1)
    made = trainer(
        folder, model=model, steps=12, save_interval=2, eval_interval=5, eval={"tasks": [0], "groups": 4}, **RUNS["ppo"]
    )
    made.learn(log_fn=lambda stats: started.set())


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path):
    """Every other kill waits for a checkpoint to be half written."""
    model, chance = tiny.folder(tmp_path / "model", "llama", training.tokenizer()), random.Random(0)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["turngym.rl.trainer", "transformers.models.llama.modeling_llama"])
    kills = during_saves = 0
    for folder in tmp_path / "whole", tmp_path / "parts":
        while True:
            started = context.Event()
            process = context.Process(target=training.call, args=(__file__, "run_until_killed", folder, model, started))
            process.start()
            while process.is_alive() and not started.wait(0.05):
                pass
            if folder.name == "parts":
                time.sleep(chance.uniform(0, 0.4))
                while kills % 2 and process.is_alive() and not any(folder.glob("checkpoints/*.partial")):
                    time.sleep(0.001)
                process.kill()
            process.join()
            if process.exitcode != -signal.SIGKILL:
                break
            kills, during_saves = kills + 1, during_saves + any(folder.glob("checkpoints/*.partial"))
        assert process.exitcode == 0
    print(f"\nFIGURE {kills} kills, {during_saves} during a save")
    assert kills > during_saves > 0
    assert_same_run(tmp_path / "parts", tmp_path / "whole")
