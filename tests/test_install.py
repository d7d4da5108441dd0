"""The package as users install it: outside the checkout, from a wheel or from a git URL."""

import json
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_turngym_trains_on_a_users_own_file(source, tmp_path):
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    requirement = f"git+{(tmp_path / 'clone').as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=tmp_path)
        (requirement,) = tmp_path.glob("turngym-*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=tmp_path)
    shutil.rmtree(tmp_path / "clone")
    # The dependencies are borrowed. A folder named in a .pth file does not bring along its editable installs.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    assert run(python, "-c", "import turngym.rl; print(turngym.rl.__file__)", cwd=tmp_path).startswith(str(packages))

    shutil.copy(ROOT / "examples/guess_number.py", tmp_path / "mine.py")
    flags = [
        "--env",
        "mine.py:GuessNumber",
        "--steps",
        "2",
        "--groups",
        "2",
        "--interaction.max-turns",
        "3",
        "--output-dir",
        "run",
    ]
    run(tmp_path / "venv/bin/turngym", "train", "--model", tiny.folder(tmp_path / "model"), *flags, cwd=tmp_path)
    assert [json.loads(line)["step"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()] == [1, 2]
    assert (tmp_path / "run/model/model.safetensors").is_file()
    run(tmp_path / "venv/bin/turngym", "view", "run", "--export", "run.html", cwd=tmp_path)
    assert "Leon Sorokin" in (tmp_path / "run.html").read_text()  # the chart library's licence
