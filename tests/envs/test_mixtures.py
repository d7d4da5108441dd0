"""Several environments in one run."""

import json

import tiny
from playing import Echo

from turngym.agents import ScriptedAgent
from turngym.cli.main import main
from turngym.interactions import InteractionConfig, InteractionManager


def test_a_member_plays_its_own_rows_and_keeps_some_for_evaluation():
    rows = [{"prompt": str(number), "answer": "a"} for number in range(20)]
    mixture = [{"env": Echo, "name": "echo"}, {"tasks": rows, "reward": "exact", "name": "quiz", "weight": 4}]

    def prompts(validation):
        manager = InteractionManager(ScriptedAgent(["a"]), InteractionConfig(max_turns=1), validation)
        episodes = manager.rollout(mixture, groups=200, group_size=2, seed=0)
        assert all((a.env, a.task) == (b.env, b.task) for a, b in zip(episodes[::2], episodes[1::2], strict=True))
        return {episode.task["prompt"] for episode in episodes if episode.env == "quiz"}

    trained, held = prompts(False), prompts(True)
    assert (len(trained), len(held), trained & held) == (19, 1, set())


def test_a_run_reports_each_members_reward(tmp_path):
    (tmp_path / "quiz.csv").write_text("prompt,answer\n1 + 1?,2\n")
    (tmp_path / "mix.toml").write_text(
        "steps = 1\ngroups = 12\ngroup_size = 2\neval_interval = 0\n"
        "interaction = { max_turns = 2, max_response_length = 2 }\n"
        "[[env]]\nenv = 'Blackjack-v1'\n[[env]]\nname = 'quiz'\ntasks = 'quiz.csv'\nreward = 'number'\n"
    )
    flags = [f"--model={tiny.folder(tmp_path / 'model')}", f"--output-dir={tmp_path / 'run'}"]
    assert main(["train", str(tmp_path / "mix.toml"), *flags]) == 0
    metrics = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert {"reward/env/Blackjack-v1", "reward/env/quiz"} <= metrics.keys()
