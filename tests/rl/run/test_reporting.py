"""What a run tells people and trackers."""

import html
import io
import json
import re
import shutil
import subprocess
import sys

import gymnasium
import pytest
import training
from rich.console import Console
from speaking import chat_of, recite, speaker
from viewing import HOSTILE, TAMED

from turngym.cli import display, panel
from turngym.envs import UsageError
from turngym.interactions import collate
from turngym.interactions.diagnoses import diagnose
from turngym.rl.run.observers import Observer, Printer

HEALTHY = {"groups/mixed": 0.5, "cut/replies": 0.1, "entropy": 1.0, "logprob_gap": 0.02, "success/mean": 0.4}


class Hopeless(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return "red", {}

    def step(self, action):
        return "", 0.0, True, False, {}


@pytest.mark.parametrize(
    "change, trouble, remedy",
    [
        ({"groups/mixed": 0}, "No group has differing rewards", "easier tasks"),
        ({"groups/mixed": 0, "entropy": 0, "success/mean": 1}, "No group has differing rewards", "harder"),
        ({"cut/replies": 0.6}, "Most replies are cut", "max_response_length"),
        ({"entropy": 0.01}, "Entropy has collapsed", "entropy_coef"),
        ({"logprob_gap": 0.3}, "logprob_gap is large", "float32"),
    ],
)
def test_a_trouble_is_diagnosed_once_it_has_lasted(change, trouble, remedy):
    assert not diagnose([HEALTHY] + [HEALTHY | change] * 2) and not diagnose([HEALTHY | change] * 3 + [HEALTHY])
    found = diagnose([HEALTHY] + [HEALTHY | change] * 3)
    assert list(found) == [trouble] and remedy in found[trouble]


@pytest.mark.parametrize("group_size, times", [(4, 1), (1, 0)])
def test_a_run_prints_each_diagnosis_once_and_none_about_groups_of_one(tmp_path, capsys, group_size, times):
    algorithm = "grpo" if group_size > 1 else "ppo"
    trainer = training.trainer(tmp_path, env=Hopeless, steps=3, groups=8, group_size=group_size, algorithm=algorithm)
    trainer.observers.append(Printer())
    trainer.learn()
    said = capsys.readouterr().out
    assert (said.count("No group has differing rewards"), said.count("Most replies are cut")) == (times, 1)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_gets_a_live_panel_and_a_pipe_plain_lines(tmp_path, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=is_terminal, width=300, markup=False, highlight=False)
    for module in display, panel:
        monkeypatch.setattr(module, "console", console)
    trainer = training.trainer(tmp_path / "[red]\x1b[2J", steps=3)
    trainer.observers.append(panel.Terminal())
    trainer.learn()
    said = console.file.getvalue()
    assert "step 3/3  reward" in said and r"[red]\x1b[2J" in said and "\x1b[2J" not in said
    for live in r"2/3, \d:\d\d:\d\d left", r"reward .*[▁-█]{3}", r"episodes/s +[\d,]+ tokens/s", "\x1b":
        assert bool(re.search(live, said)) == is_terminal


def test_an_episode_prints_as_a_transcript():
    episode = recite(speaker(["<think>\nHm.\n</think>\n\nOne\nTwo"], chat_of("qwen3")), "Count.", "Good.")
    assert str(episode).splitlines()[1:] == [
        "     user  Count.",
        "reasoning  Hm.",
        "assistant  One",
        "           Two  [reward 1]",
        "     user  Good.",
    ]
    assert repr([episode]) == "[<Episode 0-0-0 of games:Recital: reward 1, 1 turn, terminated>]"


def test_markup_and_escapes_stay_text_in_print_and_in_a_notebook():
    episode = recite(speaker([HOSTILE]), HOSTILE, HOSTILE)
    episode.env = episode.error = HOSTILE
    assert str(episode).count(TAMED) == 5 and TAMED in repr(episode)
    for page in episode._repr_html_(), collate([episode])._repr_html_():
        assert page.count(html.escape(TAMED)) == 5 and "<img" not in page and "\x1b" not in page
    assert "input_ids" in page


class Crash(Observer):
    def stepped(self, stats, episodes):
        if stats["step"] == 3:
            raise RuntimeError("crash")


def tracked(folder, tracker, crash=False):
    """Trains with a tracker, and gives each metric's steps and values as the run's own files have them."""
    settings = {
        "steps": 3,
        "save_interval": 2,
        "eval_interval": 3,
        "eval": {"groups": 2},
        "env_args": {"choices": True},
    }
    made = training.trainer(folder, trackers=[tracker], **settings)
    trainer = type(made)(made.config)  # with the observers that its settings ask for
    trainer.observers += [Crash()] * crash
    trainer.learn()
    logged = {}
    for name, prefix in ("metrics.jsonl", ""), ("evaluations.jsonl", "eval/"):
        for line in training.lines(folder / name):
            for key in line.keys() - {"step"}:
                logged.setdefault(prefix + key, []).append((line["step"], pytest.approx(line[key], rel=1e-6)))
    return logged


def test_tensorboard_reads_back_the_metrics_of_a_run_that_crashed_and_resumed(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(RuntimeError, match="crash"):
        tracked(tmp_path, "tensorboard", crash=True)
    shutil.rmtree(tmp_path / "checkpoints/step-000003")  # as if it had been killed before it could save
    logged = tracked(tmp_path, "tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {
        tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    } == logged


def test_wandb_reads_back_the_metrics_offline(tmp_path, monkeypatch):
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders}.items():
        monkeypatch.setenv(name, value)
    logged = tracked(tmp_path / "run", "wandb")
    sys.modules["wandb"].teardown()
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "history", file, "--keys", ",".join(["step", *logged])]
    out = subprocess.run(command, capture_output=True, check=True).stdout
    rows = json.loads(out)["rows"]
    assert {key: [(row["step"], row[key]) for row in rows if key in row] for key in logged} == logged


def test_a_missing_tracker_is_named_before_the_model_loads(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UsageError, match=r"pip install 'wandb>=[\d.]+'"):
        training.trainer(tmp_path, model="./absent", trackers=["wandb"])
