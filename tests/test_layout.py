"""A folder imports only those before it, nothing imports in a circle, and what needs no model loads no torch."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = ["envs", "agents", "interactions", "rl", "cli"]


def imports_of(file):
    """The full name of all that a file imports, wherever in it."""
    package = ["turngym", *file.relative_to(ROOT).parent.parts]
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from (([*base, *module, alias.name], bool(node.level)) for alias in node.names)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_those_before_it_and_relatively(folder):
    allowed, files = FOLDERS[: FOLDERS.index(folder) + 1], list((ROOT / folder).rglob("*.py"))
    wrong = [
        f"{file.relative_to(ROOT)}: {'.'.join(name)}"
        for file in files
        for name, relative in imports_of(file)
        if (name[0] == "turngym" and not (relative and name[1] in allowed))
        or name[0] in FOLDERS
        or (folder == "envs" and name[0] == "torch")
    ]
    assert files and not wrong


def module_of(name):
    """The file or folder that an imported name lies in, as parts of its path."""
    while not (ROOT.joinpath(*name).is_dir() or ROOT.joinpath(*name).with_suffix(".py").is_file()):
        name = name[:-1]
    return tuple(name)


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_two_modules_or_rooms_import_each_other(folder):
    """Imports inside functions and under TYPE_CHECKING count too. A room counts as one module for its neighbours."""
    needs = defaultdict(set)
    for file in (ROOT / folder).rglob("*.py"):
        source = file.relative_to(ROOT).with_suffix("").parts
        for name in (name for name, relative in imports_of(file) if relative and name[1] == folder):
            target = (*module_of(name[1:]), "__init__")
            depth = next((at for at, pair in enumerate(zip(source, target, strict=False)) if len({*pair}) > 1), None)
            if depth:
                needs["/".join(source[: depth + 1])].add("/".join(target[: depth + 1]))
    assert needs
    graphlib.TopologicalSorter(needs).prepare()


def test_the_reading_path_is_at_most_8000_lines():
    section = (ROOT / "docs/architecture.md").read_text().split("## A reading path")[1].split("\n## ")[0]
    files = re.findall(r"`([\w/]+\.py)`", section)
    assert len(files) > 20 and sum(len((ROOT / file).read_text().splitlines()) for file in files) <= 8000


def test_a_folder_is_short_enough_to_read_at_a_glance():
    rooms = {file.parent for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    assert not {room: count for room in rooms if (count := len([*room.glob("[!_]*.py")])) > 15}


@pytest.mark.parametrize(
    "code",
    [
        "import turngym.envs",
        "import turngym.agents, turngym.interactions as i; i.InteractionManager(turngym.agents.ScriptedAgent(['a']))",
        "from turngym.cli.main import main; sys.argv = ['turngym', '--help']; main()",
        "from turngym.cli.main import main; sys.argv = ['turngym', 'train', '--help']; main()",
    ],
)
def test_what_needs_no_model_loads_neither_torch_nor_what_is_optional(code):
    heavy = {"torch", "transformers", "ray", "vllm", "wandb"}
    report = f"import atexit, sys; atexit.register(lambda: print('loaded:', sorted(sys.modules.keys() & {heavy})))"
    done = subprocess.run([sys.executable, "-c", f"{report}; {code}"], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "loaded: []"
