"""The README's snippets run, with a tiny model and fewer steps."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import tiny

from turngym.cli.main import main

README = (Path(__file__).parents[1] / "README.md").read_text()


def snippets(language, model):
    text = re.sub(r"(steps[ =])40", r"\g<1>1", README.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model))
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_game.py").write_text(snippets("python", "")[0])
    yield tiny.folder(tmp_path / "model")
    sys.modules.pop("my_game", None)


def test_the_python_snippets_play_and_train(model, capsys):
    for snippet in snippets("python", model)[1:]:
        exec(snippet, {})
    assert "Guess my number" in capsys.readouterr().out
    assert len(list(Path("runs").glob("*/model/model.safetensors"))) == 1


def test_the_commands_check_and_train(model):
    lines = "".join(snippets("sh", model)).replace("\\\n", "").splitlines()
    for line in lines:
        if line.startswith(("turngym check", "turngym train")):
            assert not main(shlex.split(line)[1:])
    assert len(list(Path("runs").glob("*/model/model.safetensors"))) == 1
