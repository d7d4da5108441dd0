"""A made-up secret is planted in every setting and error that can hold one, and is then found nowhere."""

import http.server
import json
import os
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest
import tiny
import tomli_w
from scaling import torchrun, turngym
from tokenizers import Tokenizer

from turngym.agents import ScriptedAgent
from turngym.agents.remote.vllm_server import OwnServer
from turngym.cli.main import main
from turngym.envs import Action, ToolCall, ToolEnv, UsageError
from turngym.interactions import InteractionConfig, InteractionManager, read_episodes
from turngym.rl import TrainConfig, Trainer, read_settings

GAME = """
import os

class Game:
    '''Tells all that it was given, in every way that an environment can.'''
    def __init__(self, **given):
        self.told = f"{given} {os.environ.get('GAME_TOKEN')}"
        assert "${" not in self.told and "[hidden]" not in self.told
    def reset(self, *, seed=None, options=None):
        self.fails = seed % 4 == 0
        return self.told, {"choices": ["a", "b"], "system": self.told, "own": [self.told]}
    def step(self, action):
        if self.fails:
            raise OSError(f"{self.told} http://api.test/?key={os.environ['UNMARKED'][::-1]}")
        return [{"role": "user", "content": self.told}], float(action == "a"), True, False, {"own": self.told}

class Unbuilt(Game):
    def __init__(self, **given):
        raise ValueError(str(given))

def pay(episodes):
    if episodes[0].group == 1:
        raise KeyError(f"Bearer {os.environ['UNMARKED'][::-1]}")
    return [0.0] * len(episodes)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.folder(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Makes secrets that all hold PLANTED. Each is new, so that hiding one cannot cover for another."""
    monkeypatch.chdir(tmp_path)
    Path("game.py").write_text(GAME)

    def plant(variable=None):
        secret = f"x{uuid.uuid4().hex[:3]}PLANTED{uuid.uuid4().int % 9000 + 1000}z"
        if variable:
            monkeypatch.setenv(variable, secret)
        return secret

    monkeypatch.setenv("UNMARKED", plant()[::-1])  # Which turngym cannot know, and must tell by where it stands.
    return plant


@pytest.fixture
def echo():
    """The address of an API whose model `m` answers, and which refuses all else by quoting the request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            answers = self.path.startswith("/v1") and json.loads(body).get("model") == "m"
            text = json.dumps({"choices": [{"message": {"content": "a"}}]})
            text = (
                text if answers else f"{self.path} {self.headers['Authorization']} {body[-200:]}".replace("Bearer", "")
            )
            self.send_response(200 if answers else 400)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def leaks(output=""):
    """Where a secret is: in the output, a file under out/, or the tokens of an episode there."""
    texts = {file: file.read_bytes().decode("latin-1") for file in Path("out").rglob("*") if file.is_file()}
    for file in Path("out").rglob("tokenizer-*.json"):
        rows = [sequence.tokens for episode in read_episodes(file.parent) for sequence in episode.sequences]
        texts[f"the tokens of {file.parent}"] = " ".join(Tokenizer.from_file(str(file)).decode_batch(rows))
    return [str(place) for place, text in (texts | {"the output": output}).items() if "PLANTED" in text]


def command(name, settings, *flags):
    Path("run.toml").write_text(tomli_w.dumps(settings))
    return main([name, "run.toml", *flags])


def small(model, **changes):
    sizes = {"steps": 1, "groups": 8, "group_size": 2, "dtype": "float32", "eval": {"groups": 4}}
    return {"model": model, "env": "game.py:Game", "output_dir": "out/run", **sizes} | changes


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_a_run_leaves_no_secret_in_its_folder_export_trackers_or_output(plant, model, capfd, monkeypatch, isolation):
    folders = {f"WANDB_{kind}_DIR": f"out/{kind}" for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **folders}.items():
        monkeypatch.setenv(name, value)
    plant("GAME_TOKEN"), plant("NAMED")
    arguments = {
        "api_key": plant(),
        "maps_key": plant(),
        "named": "${env:NAMED}",
        "database": f"postgresql://me:{plant()}@db.test/games",
        "feed": f"http://api.test/feed?token={plant()}",
        "headers": {"Authorization": f"Bearer {plant()}"},
        "command": ["serve", "--password", plant()],
    }
    settings = small(model, env_args=arguments, env_isolation=isolation, group_reward="game.py:pay")
    settings |= {"eval": {"groups": 4, "env_args": {"password": plant()}}, "trackers": ["tensorboard", "wandb"]}
    settings |= {"vllm": {"args": f"--api-key {plant()} --hf-token={plant()}"}, "buffer": {"replay": 1}}
    settings |= {"chat_template_kwargs": {"api_key": plant()}}
    assert command("train", settings, "--env-args.client_secret", plant()) == 0
    sys.modules["wandb"].teardown()
    assert main(["view", "out/run", "--export", "out/page.html"]) == 0
    episodes = list(read_episodes("out/run"))
    errors = " ".join(episode.error or "" for episode in episodes)
    assert "OSError" in errors and "KeyError" in errors and "[hidden]" in episodes[0].messages[0]["content"]
    assert not leaks("".join(capfd.readouterr()) + "".join(map(str, episodes)))


@pytest.mark.slow
def test_an_explorer_leaves_no_secret_in_its_buffer(plant, model, capfd):
    settings = small(model, env_args={"api_key": plant()}, buffer={"timeout": 5})
    assert command("train", settings, "--mode", "explore") == 0
    assert command("train", settings, "--mode", "train", "--env-args.api_key", plant()) == 0
    assert Path("out/run/buffer.sqlite").exists() and not leaks("".join(capfd.readouterr()))


MISTAKES = {
    "the agent's key": {"model": "openai:other", "api_key_env": "NAMED"},
    "the agent's extra_body": {"model": "openai:other", "extra_body": {"api_key": "SECRET"}},
    "a key as api_key_env": {"api_key_env": "sk-SECRET"},
    "base_url": {"base_url": "http://me:SECRET@ECHO/v1"},
    "the judge's key": {"reward": {"base_url": "http://ECHO/v1", "api_key_env": "NAMED"}},
    "the judge's base_url": {"reward": {"base_url": "http://me:SECRET@ECHO/v1"}},
    "a key as the judge's api_key_env": {"reward": {"base_url": "http://ECHO/v1", "api_key_env": "SECRET"}},
    "a judge's unknown option": {"reward": {"api_key": "SECRET"}},
    "env": {"env": "http://me:SECRET@ECHO/env?key=SECRET"},
    "token_env": {"env": "http://ECHO/env", "env_args": {"token_env": "NAMED"}},
    "a constructor": {"env": "game.py:Unbuilt", "env_args": {"password": "SECRET"}},
    "a mixture": {"env": [{"env": "game.py:Unbuilt", "env_args": {"api_key": "SECRET"}}]},
    "an MCP server": {
        "env": "turngym.envs:ToolEnv",
        "env_args": {"tools": [{"mcp": "http://ECHO/mcp?api_key=SECRET"}]},
    },
    "tasks": {"tasks": "https://me:SECRET@files.test/tasks.jsonl"},
    "vllm.urls": {"vllm": {"urls": ["http://me:SECRET@ECHO"]}},
    "a value of the wrong type": {"vllm": {"args": ["--api-key", "SECRET"]}},
    "buffer.source": {"steps": 1, "buffer": {"source": "postgresql://me:SECRET@db.test/buffer"}},
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_command_that_fails_shows_and_leaves_no_secret(plant, echo, capfd, monkeypatch, name):
    monkeypatch.setenv("NAMED", plant() + "\n")
    Path("tasks.jsonl").write_text('{"prompt": "?", "answer": "a"}\n')
    changes = json.loads(json.dumps(MISTAKES[name]).replace("SECRET", plant()).replace("ECHO", echo))
    settings = {"model": "openai:m", "base_url": f"http://{echo}/v1", "tasks": "tasks.jsonl", "output_dir": "out/run"}
    settings |= {"groups": 1, "group_size": 1} | changes
    if "env" not in changes:
        settings["reward"] = {"name": "judge", "model": "j"} | changes["reward"] if "reward" in changes else "exact"
    assert command("train" if "steps" in changes else "rollout", settings) in (1, 2)
    assert "error: " in (output := "".join(capfd.readouterr())) and not leaks(output)


def test_a_mistyped_flag_and_a_traceback_show_no_secret(plant, capfd):
    assert main(["rollout", "--groups", f"db://me:{plant()}@db"]) == main(["check", "--api-key", plant(), "a"]) == 2
    Path("plugin.py").write_text(
        "import os, turngym.rl\n@turngym.rl.register_trainer('telling')\n"
        "class Telling:\n    def __init__(self, config): raise KeyError(os.environ['GAME_TOKEN'])"
    )
    plant("GAME_TOKEN")
    assert command("train", small("none", plugins=["plugin.py"], trainer="telling")) == 1
    assert "KeyError: '[hidden]'" in (output := "".join(capfd.readouterr())) and not leaks(output)


def test_a_model_is_shown_no_secret_by_a_tool(plant):
    unknown, known = plant(), plant("WEATHER_API_KEY")

    def weather(fails: bool) -> dict:
        """The weather."""
        if fails:
            raise OSError(f"429 for http://api.test/?q=Oslo&apikey={unknown}, and {known}")
        return {"request": known, "sky": "clear"}

    calls = [ToolCall(str(fails), "weather", {"fails": fails}) for fails in (True, False)]
    manager = InteractionManager(
        ScriptedAgent([Action("", tool_calls=calls), "a"]), InteractionConfig(output_dir="out")
    )
    (episode,) = manager.rollout(ToolEnv, env_args={"tools": [weather]}, tasks=[{"prompt": "?", "answer": "a"}])
    assert "q=Oslo" in (seen := str(episode.messages)) and "clear" in seen and not leaks(seen)


def test_the_log_of_a_vllm_server_holds_no_secret(plant):
    Path("out").mkdir()
    (python := Path("python")).write_text('#!/bin/sh\necho "error: non-default args: $*"\n')
    python.chmod(0o755)
    server = OwnServer(str(python.resolve()), ["--api-key", plant()], None, Path("out/vllm-0.log"), 5)
    with pytest.raises(UsageError, match=r"--api-key \[hidden\]") as error:
        server.wait_until_up()
    server.close()
    assert not leaks(str(error.value))


@pytest.mark.parametrize(
    "isolation", ["thread", *(pytest.param(name, marks=pytest.mark.slow) for name in ("process", "ray"))]
)
def test_a_run_that_names_a_variable_resumes_from_its_folder(plant, model, capfd, monkeypatch, isolation):
    if isolation == "ray":
        pytest.importorskip("ray")
    plant("NAMED")
    settings = small(model, env_args={"database": "db://me:${env:NAMED}@db"}, env_isolation=isolation, eval_interval=0)
    assert command("train", settings | {"groups": 4}) == 0
    monkeypatch.delenv("NAMED")
    assert main(["train", "out/run", "--steps", "2"]) == 2
    plant("NAMED")
    assert main(["train", "out/run", "--steps", "2"]) == 0
    assert "NAMED, which is not set" in (output := "".join(capfd.readouterr())) and not leaks(output)


@pytest.mark.slow
def test_ranks_resume_a_run_that_names_a_variable(plant, model):
    Path("run.toml").write_text(tomli_w.dumps(small(model, env_args={"api_key": "${env:NAMED}"}, device="cpu")))
    for words in ["run.toml"], ["out/run", "--steps", "2"]:
        plant("NAMED")
        line = list(map(str, torchrun("-m", "turngym.cli", "train", *words)))
        done = subprocess.run(line, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
        assert done.returncode == 0 and not leaks(done.stdout + done.stderr), done.stderr
    assert "resuming after step 1" in done.stdout


def test_a_secret_that_was_written_out_is_asked_for_again(plant, model, capfd):
    arguments = {"api_key": plant(), "database": f"db://me:{plant('WORD')}@db"}
    Trainer(TrainConfig(**small(model, env_args=arguments, groups=4, eval_interval=0))).learn()
    assert main(["train", "out/run", "--steps", "2"]) == 2
    with pytest.raises(UsageError, match="held a secret"):
        TrainConfig(**read_settings("out/run"))
    again = ["train", "out/run", "--steps", "2", "--env-args.api_key", "${env:WORD}", "--env-args.database"]
    assert main([*again, "db://me:${env:WORD}@another"]) == 2
    assert main([*again, "db://me:${env:WORD}@db"]) == main(["train", "out/run", "--steps", "3"]) == 0
    output = "".join(capfd.readouterr())
    assert "api_key held a secret" in output and "a different run" in output and not leaks(output)


@pytest.mark.slow
def test_a_sweep_leaves_no_secret_in_its_own_files_or_rays(plant, model):
    pytest.importorskip("ray.tune")
    plant("NAMED")
    arguments = {"api_key": plant(), "database": "db://me:${env:NAMED}@db"}
    Path("run.toml").write_text(tomli_w.dumps(small(model, env_args=arguments, eval_interval=0)))

    def sweep(key, values):
        Path("sweep.yml").write_text(json.dumps({key: {"strategy": "grid", "values": values}}))
        done = subprocess.run(turngym("sweep", "run.toml", "sweep.yml"), capture_output=True, text=True)
        assert not leaks(done.stdout + done.stderr)
        return done.returncode

    assert sweep("env_args.api_key", [plant()]) == 2
    assert sweep("env", ["game.py:Game", "game.py:Unbuilt"]) == 0
