"""The package as users install it: outside the checkout, from a wheel or a git URL, on each Python that it serves."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import manual
import pytest
import tiny
from manual import ROOT

pytestmark = pytest.mark.slow
UV = sys.executable, "-m", "uv"


def run(*command, cwd, status=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def install(source, version, folder):
    """Gives the new venv's `bin`. The clone is gone by then, so nothing can be read from it."""
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    requirement = f"git+{(folder / 'clone').as_uri()}"
    if source == "wheel":
        run(*UV, "build", "--wheel", "--out-dir", ".", "clone", cwd=folder)
        (requirement,) = folder.glob("turngym-*.whl")
    run(*UV, "venv", "--python", version, "venv", cwd=folder)
    run(*UV, "pip", "install", "--python", "venv", requirement, cwd=folder)
    shutil.rmtree(folder / "clone")
    return Path(folder, "venv/bin")


@pytest.mark.parametrize("version", ["3.14", "3.15"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_turngym_trains_on_the_game_of_the_readme(source, version, tmp_path):
    turngym = install(source, version, tmp_path) / "turngym"
    game = next(text for _, text in manual.blocks(ROOT / "README.md") if text.startswith("# my_game.py"))
    (tmp_path / "my_game.py").write_text(game)
    run(turngym, "check", "my_game.py:GuessNumber", cwd=tmp_path)

    model = tiny.folder(tmp_path / "model", head_dim=64)  # a size that the kernels serve
    train = [turngym, "train", f"--model={model}", "--env=my_game.py:GuessNumber"]
    train += ["--steps=2", "--groups=2", "--interaction.max-turns=3"]
    assert "with Numba kernels" in run(*train, "--output-dir=run", cwd=tmp_path)
    assert [json.loads(line)["step"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()] == [1, 2]
    assert (tmp_path / "run/model/model.safetensors").is_file()
    run(turngym, "view", "run", "--export", "run.html", cwd=tmp_path)
    assert "Leon Sorokin" in (tmp_path / "run.html").read_text()  # the chart library's licence

    for package, flag in ("ray", "--env-isolation=ray"), ("vllm", "--backend=vllm"):
        advice = f"{package} has no build for Python 3.15" if version == "3.15" else "pip install '"
        assert advice in " ".join(run(*train, flag, cwd=tmp_path, status=2).split())
