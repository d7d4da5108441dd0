"""Each folder imports only from those below it, and what needs no model loads no torch."""

import ast
import subprocess
import sys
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
def test_a_folder_imports_only_those_below_it_and_relatively(folder):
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
