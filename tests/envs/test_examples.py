"""Each environment example takes a training step from its own settings, and its game is what it claims to be."""

import copy
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny

from turngym.agents import ScriptedAgent
from turngym.cli.main import main
from turngym.envs import Action, EnvPool, ToolCall, load_object
from turngym.envs.checker import check_env
from turngym.interactions import InteractionManager
from turngym.interactions.schedule import task_seed
from turngym.rl.config.files import read_settings

EXAMPLES = Path(__file__).parents[2] / "examples"
QWEN = Path(find_spec("trl").origin).with_name("chat_templates") / "qwen2_5.jinja"
SQUAD = [
    {"title": "Sea_otter", "context": "They eat urchins.", "question": "Otters eat?", "answers": {"text": ["urchins"]}},
    {"title": "Granite", "context": "It is a rock.", "question": "What is granite?", "answers": {"text": ["a rock"]}},
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_object(f"{EXAMPLES}/search_qa.py:write_files")(SQUAD)
    Path("gsm8k_train.jsonl").write_text(json.dumps({"question": "6 times 200?", "answer": "6*200\n#### 1,200"}))


@pytest.mark.parametrize("name", ["frozen_lake", "sokoban", "search_qa", "gsm8k_python"])
def test_an_example_takes_a_training_step_on_a_tiny_model(name, tmp_path, request):
    if name == "gsm8k_python":
        request.getfixturevalue("bubblewrap")
    model = tiny.folder(tmp_path / "model", tokenizer=tiny.tokenizer(template=QWEN.read_text()))
    flags = [f"--model={model}", "--output-dir=run", "--steps=1", "--groups=2", "--group-size=2", "--eval-interval=0"]
    flags += ["--interaction.max-turns=2", "--interaction.max-response-length=24", "--algorithm.entropy-coef=0.1"]
    assert main(["train", f"{EXAMPLES / name}.toml", *flags]) == 0
    episodes = [json.loads(line) for path in Path("run/episodes").iterdir() for line in path.read_text().splitlines()]
    assert len(episodes) == 4 and all(episode["turns"] and episode["error"] is None for episode in episodes)
    assert json.loads(Path("run/metrics.jsonl").read_text())["grad_norm"] > 0


def scripted(name, replies, **options):
    settings = read_settings(EXAMPLES / f"{name}.toml")
    options = {"tasks": settings["tasks"], "env_args": settings["env_args"]} | options
    return InteractionManager(ScriptedAgent(replies)).rollout(settings["env"], **options)[0]


def test_search_results_are_written_into_the_open_reply():
    task = {"question": "Otters eat?", "answer": ["urchins"]}
    episode = scripted("search_qa", ["<search>sea otter</search>", "<answer>Urchins</answer>"], tasks=[task])
    assert episode.reward == 1
    assert episode.messages[1]["content"] == (
        "<search>sea otter</search>\n<information>[1] Sea otter: They eat urchins.</information>\n"
        "<answer>Urchins</answer>"
    )


def test_gsm8k_is_solved_with_the_python_tool(bubblewrap):
    call = Action(tool_calls=[ToolCall("0", "python", {"code": "6 * 200"})])
    episode = scripted("gsm8k_python", [call, "\\boxed{1200}"])
    assert episode.reward == 1 and [m["content"] for m in episode.messages if m["role"] == "tool"] == ["1200"]


@pytest.mark.parametrize("boxes", [1, 2])
def test_every_sokoban_board_can_be_solved(boxes):
    def solvable(start):
        games, seen = [start], set()
        for game in games:
            for move in ("up", "down", "left", "right"):
                after = copy.copy(game)
                after.boxes = set(game.boxes)
                board, reward, *_ = after.step(move)
                if reward:
                    return True
                if board not in seen:
                    seen.add(board)
                    games.append(after)
        return False

    env = load_object(f"{EXAMPLES}/sokoban.py:Sokoban")(boxes=boxes)
    assert all("B" in env.reset(seed=seed)[0] and solvable(env) for seed in range(30))


def test_random_lakes_for_evaluation_are_never_trained_on():
    env = load_object(f"{EXAMPLES}/frozen_lake.py:RandomLake")()
    run_seeds = [[task_seed(0, number, validation) for number in range(150)] for validation in (False, True)]
    trained, unseen = ({env.reset(seed=seed)[0] for seed in seeds} for seeds in run_seeds)
    assert len(trained) > 50 and len(unseen) > 50 and not trained & unseen


@pytest.mark.parametrize("env", ["frozen_lake.py:RandomLake", "sokoban.py:Sokoban"])
def test_the_example_games_pass_the_check(env):
    with EnvPool(f"{EXAMPLES}/{env}") as pool:
        assert check_env(pool, max_turns=10).problems == []
