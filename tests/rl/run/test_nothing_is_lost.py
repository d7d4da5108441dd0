"""What a user gives to a run, or asks it to keep, is still there later."""

from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pytest
import tiny
import torch
from training import WORDS, Repeat, chat, trainer, weights

from turngym.agents import ScriptedAgent
from turngym.cli import run_commands
from turngym.cli.main import main
from turngym.envs import UsageError
from turngym.interactions import InteractionConfig, InteractionManager, read_episodes


def rows(word):
    return [{"messages": chat(word, other), "id": np.int64(at)} for at, other in enumerate(WORDS)]


def sft(folder, steps, **settings):
    return trainer(folder, algorithm="sft", data=rows("red"), steps=steps, groups=1, group_size=3, **settings)


@pytest.mark.parametrize("pushes_again", [False, True])
def test_a_run_with_pushed_rows_resumes_as_if_it_never_stopped(tmp_path, pushes_again):
    def run(folder, steps, pushes=True):
        made = sft(tmp_path / folder, steps, save_interval=1)
        for word in ["green", "green", "blue"] * pushes:
            made.push_to_store(iter(rows(word)))
        made.learn(log_fn=lambda stats: stats["step"] == 2 and made.push_to_store(rows("gold")))  # after its checkpoint
        return made

    whole, _, resumed = run("whole", 5), run("parts", 2), run("parts", 5, pushes_again)
    assert len(whole.strategy.data) == len(resumed.strategy.data) == 20
    assert torch.allclose(weights(whole), weights(resumed), atol=1e-6)
    resumed.push_to_store(rows("gold"))
    resumed.load()
    assert len(resumed.strategy.data) == 24


def test_the_rows_of_a_pushed_file_outlive_the_file(tmp_path):
    (file := tmp_path / "more.csv").write_text("prompt,completion\nred,blue\nblue,red\n")
    (first := sft(tmp_path / "run", 1)).push_to_store(file)
    first.save(tmp_path / "saved")
    file.unlink()
    (other := sft(tmp_path / "other", 1)).load(tmp_path / "saved")
    assert len(other.strategy.data) == 6


def test_pushed_episodes_wait_for_a_step_that_ends(tmp_path):
    def stop(samples, **_):
        raise KeyboardInterrupt

    (first := trainer(tmp_path, steps=1, hooks={"reward_fn": stop})).collector.reward_fn = None
    first.learn()
    manager = InteractionManager(first.agent, first.config.interaction)
    first.push_to_store(manager.rollout(Repeat, groups=[99], group_size=3))
    first.collector.reward_fn = stop
    with pytest.raises(KeyboardInterrupt):
        first.step()
    first.save()
    (resumed := trainer(tmp_path, steps=3, hooks={"reward_fn": stop})).collector.reward_fn = None
    assert [len(resumed.strategy.sample(step).batch.played) for step in (2, 3)] == [32 + 3, 32]


def test_a_checkpoint_saved_by_hand_is_never_pruned(tmp_path):
    made = sft(tmp_path, 5, save_interval=1, keep_checkpoints=1)
    saves = {1: made.save, 2: lambda: made.save(tmp_path / "checkpoints/step-000002"), 5: made.save_pretrained}
    made.learn(log_fn=lambda stats: saves.get(stats["step"], dict)())
    sft(tmp_path, 7, save_interval=1, keep_checkpoints=1).learn()
    assert [int(path.name[5:]) for path in made.folder.checkpoints()] == [1, 2, 5, 7]


def test_a_checkpoint_cannot_go_where_the_final_weights_will(tmp_path):
    with pytest.raises(UsageError, match="final weights will replace"):
        sft(tmp_path, 1).save(tmp_path / "model")


@pytest.mark.parametrize("name", ["rollout", "eval"])
def test_of_two_commands_that_start_into_one_folder_one_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    words = [name, "--model", tiny.folder(tmp_path / "model"), "--env", "training:Repeat", "--output-dir", "out"]
    words += ["--groups", "2", "--group-size", "1", "--interaction.max-response-length", "1"]
    importing, codes = run_commands._import_libraries, []

    def overtaken(config):
        """Loading takes seconds, in which the other command finds the folder as unused as this one did."""
        monkeypatch.setattr(run_commands, "_import_libraries", importing)
        codes.append(main(words))

    monkeypatch.setattr(run_commands, "_import_libraries", overtaken)
    assert (main(words), codes) == (2, [0])
    assert len(list(read_episodes("out"))) == 2


def test_a_rollout_is_refused_where_another_process_has_yet_to_write(tmp_path, capsys):
    words = ["rollout", "--model", tiny.folder(tmp_path / "model"), "--env", "training:Repeat"]
    with filelock.FileLock(tmp_path / "out/.lock"):
        assert main([*words, "--output-dir", str(tmp_path / "out")]) == 2
    assert "another process" in capsys.readouterr().err


def test_managers_that_share_a_folder_never_share_an_id(tmp_path):
    def play(_):
        return InteractionManager(ScriptedAgent(["a", "b"]), InteractionConfig(output_dir=tmp_path)).rollout(Repeat)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(play, range(16)))
    assert len({episode.id for episode in read_episodes(tmp_path)}) == 16
