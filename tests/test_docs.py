"""Every code block of the manual runs, and all that its text names exists."""

import json
import os
import re
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import manual
import pytest
import tiny
from manual import MODEL, ROOT

from turngym.agents.settings import options, sections
from turngym.cli.main import app, main
from turngym.rl import TrainConfig, registry

PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
ROWS = [{"prompt": f"{n} + 1", "question": f"{n} + 1", "answer": str(n + 1), "text": "A fact."} for n in range(20)]
FILES = {
    "run.toml": f'model = "{MODEL}"\nenv = "my_game.py:GuessNumber"',
    "my_game.py": (ROOT / "examples/guess_number.py").read_text() + "MyGame = GuessNumber",
    "my_bot.py": "def move(observation): return '[4]'",
    "my_server.py": "import mcp.server\napp = mcp.server.MCPServer()\napp.tool('one')(lambda: 1)\napp.run()",
    **{f"{name}.jsonl": "\n".join(map(json.dumps, ROWS)) for name in ("sums", "questions", "test", "corpus")},
}
"""What pages take the reader to have."""


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = Path(find_spec("trl").origin).with_name("chat_templates") / "qwen2_5.jinja"
    return tiny.folder(tmp_path_factory.mktemp("model"), tokenizer=tiny.tokenizer(template=template.read_text()))


@pytest.fixture
def project(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for parts in vars(registry).values():
        if isinstance(parts, registry.Registry):  # What a page registers is forgotten after it.
            monkeypatch.setattr(parts, "_parts", dict(parts.parts))
    for name in MODEL, "gpt2", "MODEL", "Qwen/Qwen3-8B":
        shutil.copytree(model, name)
    shutil.copytree(ROOT / "examples", "examples")
    for name, text in FILES.items():
        Path(name).write_text(text)
    yield
    sys.modules.pop("my_game", None)


@pytest.mark.usefixtures("project")
@each_page(
    [pytest.param(page, marks=[pytest.mark.slow] * (page.parent != ROOT)) for page in PAGES if manual.blocks(page)]
)
def test_a_reader_can_follow_the_page(page):
    text = page.read_text()
    if '"python",' in text and not shutil.which("bwrap"):
        pytest.skip("the page's Python tool needs the system package bubblewrap")
    if "train.parquet" in text:
        import pandas

        rows = [{"prompt": [{"role": "user", "content": "1 + 1"}], "reward_model": {"ground_truth": "2"}}]
        pandas.DataFrame(rows).to_parquet("train.parquet")
    if "runs/guess" in text and "--output-dir runs/guess" not in text:
        with manual.shrunk():
            assert main(["train", "run.toml", "--output-dir", "runs/guess"]) == 0
    with manual.Reader() as reader:
        for language, block in manual.blocks(page):
            print(block)
            reader.follow(language, block)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@each_page(PAGES)
def test_links_lead_to_files_and_headings(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [link.partition("#") for link in re.findall(r"]\((?!https?:)(.*?)\)", prose(page))]
    targets = [(page.parent / file if file else page, anchor) for file, _, anchor in links]
    assert not [
        (file, anchor) for file, anchor in targets if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@each_page(PAGES)
def test_the_files_settings_and_flags_that_the_text_names_exist(page, capsys):
    code = re.findall(r"`([^`\n]+)`", prose(page))
    folders = "envs|agents|interactions|rl|cli|tests|examples|benchmarks|docs"
    commands = [block for language, block in manual.blocks(page) if language == "sh"]
    path = rf"(?<![\w/.])(?:{folders})/[a-z0-9_/]+(?:\.\w+|(?!\w))"
    files = {file for text in code + commands for file in re.findall(path, text)}
    assert not {file for file in files if not (ROOT / file).exists()}

    settings = dict(options(TrainConfig))
    named = {
        key[0] for text in code if (key := re.match(rf"(?:{'|'.join(sections(TrainConfig))})\.[a-z_]+(?= =|$)", text))
    }
    others = {"buffer.batch_size"} if page.name == "migrating.md" else set()
    assert not {key for key in named - others if key not in settings and not key.endswith(("json", "safetensors"))}

    for words in (shlex.split(text) for text in code if text.startswith("turngym ")):
        assert words[1] in app
        if flags := [word for word in words if word.startswith("--")]:
            main([words[1], "--help"])
            offered = capsys.readouterr().out
            assert not [flag for flag in flags if flag not in offered]


@each_page(PAGES)
def test_no_install_line_looks_for_turngym_on_pypi(page):
    assert not re.findall(r"pip install ['\"]?turngym(?![^@\n]*@)", page.read_text())


def test_the_readme_trains_with_the_settings_of_the_demo(project):
    def settings(*arguments):
        stopped = mock.patch("turngym.rl.trainer.Trainer.__init__", side_effect=manual.Checked)
        with stopped as construct, pytest.raises(manual.Checked):
            main(["train", *arguments])
        return construct.call_args.args[0].model_dump(exclude={"env", "output_dir"})

    [line] = re.findall(r"^turngym train (.*)", (ROOT / "README.md").read_text().replace("\\\n", " "), re.MULTILINE)
    assert settings(*shlex.split(line)) == settings("examples/guess_number.toml")


def test_the_readme_lists_every_page():
    assert not [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in prose(ROOT / "README.md")]
