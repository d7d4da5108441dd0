"""Follows a page of the manual as a reader would: each code block in order, in one folder.

Folders with the hub's names hold a tiny model, and every run is cut to a few episodes once its settings have been
checked in full. What needs a GPU, a cluster or someone's API is stopped right after that check.
"""

import contextlib
import io
import json
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import tomli_w

from turngym.cli.main import app, main
from turngym.rl import RolloutConfig, TrainConfig, sweeps
from turngym.rl.config.files import merged, read_settings

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDS_MORE = re.compile(r"torchrun|vllm|postgresql:|openai:|base_url =|--mode explore|--data teacher|Proxy\(")
PORTS = {"view": "8600", "serve-env": "8700", "proxy": "8800"}
_check_settings = RolloutConfig.__init__


class Checked(BaseException):
    """The settings are valid, and the rest cannot be run here."""


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def shrunk(only_check=False):
    def construct(config, **values):
        _check_settings(config, **values)
        if only_check:
            raise Checked
        config.groups, config.group_size, config.eval.groups = 2, min(config.group_size, 2), 2
        config.interaction.max_turns, config.interaction.max_response_length = 3, 4
        if isinstance(config, TrainConfig):
            config.steps = min(config.steps, 1)

    return mock.patch.object(RolloutConfig, "__init__", construct)


@contextlib.contextmanager
def as_far_as_possible(text):
    with shrunk(only_check=bool(NEEDS_MORE.search(text))), contextlib.suppress(Checked):
        yield


class Reader(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.names = {"__name__": "reader", "MODEL": MODEL}
        self.ports = {port: _free_port() for port in PORTS.values()}

    def follow(self, language, text):
        text = re.sub(r"\b8[678]00\b", lambda port: self.ports[port[0]], text)
        if file := re.match(r"# (\w+\.(?:py|toml))\n", text):
            Path(file[1]).write_text(text)
        getattr(self, f"_{language}")(text, file)

    def _python(self, text, file):
        if file:  # It runs when a later block names it.
            compile(text, file[1], "exec")
        else:
            with as_far_as_possible(text):
                exec(re.sub(r"port=\d+", "port=0", text), self.names)  # An earlier block's server may hold it.

    def _toml(self, text, _):
        """A part of a settings file is completed with a model and a game."""
        values = tomllib.loads(text)
        game = {"tasks": "sums.jsonl"} if "reward" in values else {"env": "my_game.py:GuessNumber"}
        game = {} if values.keys() & {"env", "tasks", "data"} else game
        Path("block.toml").write_text(tomli_w.dumps(merged({"model": MODEL, **game}, values)))
        with as_far_as_possible(text):
            assert main(["train", "block.toml"]) == 0

    def _yaml(self, text, _):
        Path("sweep.yml").write_text(text)
        sweeps._any_trial(read_settings("run.toml"), sweeps._read(Path("sweep.yml"))[1])

    def _json(self, text, _):
        json.loads(text)

    def _text(self, text, _):
        """A sample of output, with nothing to run."""

    def _console(self, text, _):
        line, _, shown = text.removeprefix("$ ").partition("\n")
        with contextlib.redirect_stdout(io.StringIO()) as out:
            self._sh(line, None)
        assert shown in out.getvalue()

    def _sh(self, text, _):
        for line in text.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            match words[next((at for at, word in enumerate(words) if "=" not in word), 0) :]:
                case [] | ["vllm", "serve", *_]:
                    pass
                case ["turngym", *arguments]:
                    self._turngym(arguments, line)
                case ["torchrun", *arguments]:
                    self._turngym(arguments[arguments.index("turngym.cli") + 1 :], line)
                case ["pip", "install", *_]:
                    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
                    assert {name for each in re.findall(r"\[(.*?)]", line) for name in each.split(",")} <= extras.keys()
                case ["make", *arguments]:
                    subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
                case ["python", *arguments]:
                    subprocess.run([sys.executable, *arguments], check=True, timeout=300)
                case ["echo" | "printf", *_]:
                    subprocess.run(line, shell=True, check=True)
                case _:
                    raise AssertionError(f"this test does not know how to run: {line}")

    def _turngym(self, arguments, line):
        arguments = [str(path) for word in arguments for path in (Path().glob(word) if "*" in word else [word])]
        if arguments[0] == "sweep":
            app.parse_args(arguments, exit_on_error=False)
        elif arguments[0] in PORTS and "--export" not in arguments:
            self._serve(arguments)
        else:
            with as_far_as_possible(line), mock.patch("sys.stdin", io.StringIO()):
                assert main(arguments) == 0, line

    def _serve(self, arguments):
        """As in another terminal, until the page ends."""
        port = "0" if arguments[0] == "view" else self.ports[PORTS[arguments[0]]]
        command = [sys.executable, __file__, *arguments, *([] if "--port" in arguments else ["--port", port])]
        server = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(server.kill)
        assert any("http://127.0.0.1:" in line for line in server.stdout), arguments


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


if __name__ == "__main__":
    with shrunk():
        sys.exit(main())
