"""What the released version stored still opens whole, and resumes. Its own code, from git, writes the folders."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import tomli_w
import torch
import training
from safetensors.torch import load_file
from speaking import chat_of
from training import lines

from turngym.cli.main import main
from turngym.envs import load_object
from turngym.envs.tasks.graders.rewards import exact
from turngym.interactions import read_episodes
from turngym.interactions.files import to_line
from turngym.rl import TrainConfig, Trainer, explore, read_settings

pytestmark = pytest.mark.slow

RELEASE = "44f9495"
SECRET = "sk-Re1eased0ne"
GAME = """
class Game:
    def __init__(self, api_key=None):
        pass
    def reset(self, *, seed=None, options=None):
        return (options or {}).get("task", {"prompt": "red"})["prompt"], {"choices": ["red", "blue"]}
    def step(self, action):
        return "", float(action == "red"), True, False, {"success": action == "red"}
"""
WRITER = """
import shutil, sys, turngym.rl
from turngym.cli.main import main
assert turngym.rl.__file__.startswith(sys.argv[1])
for name in sys.argv[2:]:
    if name == "sql":
        assert main(["train", "sql.toml", "--mode", "explore", "--steps", "3"]) == 0
    assert main(["train", f"{name}.toml"]) == 0
    shutil.copytree(name, f"{name}-longer")
    assert main(["train", f"{name}-longer", "--steps", "3"]) == 0
from turngym.envs.rewards import exact
import objects
for name in objects.RUNS:
    objects.train(name, name, 2, exact)
"""
OBJECTS = """
from pathlib import Path
from turngym.envs import Search, TaskEnv, ToolEnv
from turngym.rl import TrainConfig, Trainer

RUNS = "tools", "task"
def train(name, folder, steps, exact):
    env, args = (ToolEnv, {"tools": [Search([{"text": "red"}])]}) if name == "tools" else (TaskEnv, {})
    settings = {"model": str(Path(__file__).with_name("caller")), "env": env, "env_args": args | {"reward": exact}}
    settings |= {"tasks": [{"prompt": "red", "answer": "red"}], "groups": 1, "group_size": 2, "eval_interval": 0}
    settings |= {"interaction": {"max_response_length": 2}, "dtype": "float32"}
    return Trainer(TrainConfig(**settings, steps=steps, output_dir=folder)).learn()
"""
PLAYED = {"env": "game.py:Game", "groups": 2, "group_size": 4}
RUNS = {
    "plain": PLAYED | {"tasks": "tasks.jsonl", "eval_interval": 2, "eval": {"holdout": 0.25}},
    "ppo": PLAYED | {"algorithm": "ppo", "lora": {"r": 2}},
    "ahead": PLAYED | {"sync_offset": 1, "buffer": {"replay": 1}},
    "sql": PLAYED | {"mode": "train", "sync_interval": 3, "buffer": {"timeout": 30}},
    "memory": PLAYED | {"memory": {"prompt_latents_len": 2, "inference_latents_len": 1, "r": 4}},
    "sft": {"algorithm": "sft", "data": "plain", "groups": 2, "group_size": 2},
    "secret": PLAYED | {"env_args": {"api_key": SECRET}},
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with each of `RUNS` after two steps, and as NAME-longer after the release took it on to three."""
    root = Path(__file__).parents[3]
    archive = subprocess.run(["git", "-C", root, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    code, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("project")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code / "turngym")
    (folder / "game.py").write_text(GAME)
    (folder / "objects.py").write_text(OBJECTS)
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": f"red {n}"}) + "\n" for n in range(20)))
    tiny.folder(folder / "caller", tokenizer=chat_of("qwen2_5").tokenizer, max_position_embeddings=2048)
    shared = {"model": tiny.folder(folder / "model", tokenizer=training.tokenizer(), initializer_range=0.1)}
    shared |= {"steps": 2, "dtype": "float32", "device": "cpu", "eval_interval": 0, "optimizer": {"lr": 1e-3}}
    for name, settings in RUNS.items():
        (folder / f"{name}.toml").write_text(tomli_w.dumps(shared | settings | {"output_dir": name}))
    environment = os.environ | {"PYTHONPATH": str(code)}
    done = subprocess.run(
        [sys.executable, "-c", WRITER, code, *RUNS], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.fixture
def copy(released, tmp_path):
    return lambda name: shutil.copytree(released / name, tmp_path / name)


def weights(run):
    return torch.cat(
        [each.flatten() for file in sorted(run.glob("model/*.safetensors")) for each in load_file(file).values()]
    )


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_resumes_to_the_weights_that_the_release_would_reach(released, copy, name):
    run, longer = copy(name), released / f"{name}-longer"
    assert main(["train", str(run), "--steps", "3"]) == 0
    assert lines(run / "metrics.jsonl")[:2] == lines(released / name / "metrics.jsonl")
    assert not torch.allclose(weights(run), weights(released / name), atol=1e-4)
    assert torch.allclose(weights(run), weights(longer), atol=1e-4)


@pytest.mark.parametrize(("name", "old"), [("tools", "envs.search:Search"), ("task", "envs.task_env:TaskEnv")])
def test_a_released_run_that_was_given_turngyms_objects_resumes(released, copy, name, old):
    run = copy(name)
    assert old in (run / "run.json").read_text()
    metrics = load_object(f"{released}/objects.py:train")(name, run, 3, exact)
    assert metrics[:2] == lines(released / name / "metrics.jsonl") and len(metrics) == 3


def holds(new, old):
    """Whether all of `old` is in `new`, which may have more keys."""
    if isinstance(old, dict):
        return all(holds(new[key], item) for key, item in old.items() if key != "format")
    return (
        len(new) == len(old) and all(holds(*pair) for pair in zip(new, old, strict=True))
        if isinstance(old, list)
        else new == old
    )


@pytest.mark.parametrize("name", ["plain", "ppo", "sql", "memory"])
def test_released_episodes_open_whole_and_in_the_viewer(copy, name):
    run = copy(name)
    stored = [record for file in sorted(run.glob("episodes/*.jsonl")) for record in lines(file)]
    assert len(stored) == 16 and holds([json.loads(to_line(each)) for each in read_episodes(run)], stored)
    assert main(["view", str(run), "--export", str(run / "page.html")]) == 0
    page = (run / "page.html").read_text()
    assert all(f'"id":"{record["id"]}"' in page for record in stored) and '"texts":["' in page


@pytest.mark.parametrize("name", ["plain", "ppo", "memory"])
def test_a_released_run_is_evaluated_as_a_model(copy, tmp_path, name):
    assert main(["eval", str(copy(name)), "--groups", "5", "--output-dir", str(tmp_path / "out")]) == 0
    if name == "plain":
        held_out = {episode.task["prompt"] for episode in read_episodes(tmp_path / name / "eval")}
        assert {episode.task["prompt"] for episode in read_episodes(tmp_path / "out")} == held_out


def test_todays_explorer_adds_to_a_released_buffer(copy):
    config = TrainConfig(**read_settings(copy("sql")) | {"steps": 5})
    trainer = Trainer(config)
    with ThreadPoolExecutor() as threads:
        explored = threads.submit(explore, config)
        assert len(trainer.learn()) == 5 and explored.result().count == 2 * 8


def test_a_secret_in_a_released_run_moves_into_a_variable(copy, monkeypatch):
    monkeypatch.setenv("GAME_KEY", SECRET)
    run = copy("secret")
    assert SECRET in (run / "config.toml").read_text()
    assert main(["train", str(run), "--steps", "3", "--env-args.api_key", "${env:GAME_KEY}"]) == 0
    assert not [file for file in run.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    assert main(["train", str(run), "--steps", "4"]) == 0
