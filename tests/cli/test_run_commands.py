import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tiny
import training
from training import lines

from turngym.cli.flags import reference
from turngym.cli.main import main
from turngym.interactions import read_episodes

ROOT = Path(__file__).parents[2]
GAMES = """
class Game:
    def __init__(self, says="Pick.", pays=1):
        self.says, self.pays = says, pays
    def reset(self, *, seed=None, options=None):
        return self.says, {"choices": ["a", "b"]}
    def step(self, action):
        return "Done.", self.pays * (action == "a"), True, False, {"success": action == "a"}
class Old(Game):
    def step(self, action):
        return "", 0, True, {}
class Numeric(Game):
    def reset(self, *, seed=None, options=None):
        return 7, {}
class Broken(Game):
    def step(self, action):
        raise KeyError("no such square")
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.folder(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(tmp_path, model, monkeypatch, capsys):
    """Runs a command line in a folder that has project/game.py and project/run.toml."""
    monkeypatch.chdir(tmp_path)
    Path("project").mkdir()
    Path("project/game.py").write_text(GAMES)
    settings = f'model = "{model}"\nenv = "game.py:Game"\nsteps = 2\ngroups = 2\noutput_dir = "out"\n[eval]\ngroups = 4'
    Path("project/run.toml").write_text(settings)

    def run(line, *more):
        capsys.readouterr()
        return main([*line.split(), *more]), *capsys.readouterr()

    return run


def test_train_says_what_it_does_and_leaves_a_run(run):
    code, out, err = run("train project/run.toml --optimizer.lr 1e-3 --env-args.pays 5")
    assert (code, err) == (0, "")
    assert "fast path" in "".join(out.splitlines()[:3])
    for text in "step 1/2  reward", "step 2/2", "eval at step 2", "A game from step 1", "A game from step 2":
        assert text in out
    assert "32 episodes ended: 32 terminated" in out
    assert {"config.toml", "metrics.jsonl", "episodes", "checkpoints", "model"} <= {
        p.name for p in Path("out").iterdir()
    }
    for step, line in enumerate(lines("out/metrics.jsonl"), 1):
        assert line["step"] == step and {"reward/mean", "logprob_gap", "time/rollout", "time/update"} <= line.keys()
    assert {episode.reward for episode in read_episodes("out")} == {0, 5}


def test_a_finished_run_says_so_and_its_recorded_settings_go_on_or_repeat_it_from_anywhere(run, monkeypatch):
    run("train project/run.toml --algorithm.name ppo --dtype float32")
    code, out, _ = run("train project/run.toml --algorithm.name ppo --dtype float32")
    assert code == 0 and "has finished" in out
    monkeypatch.chdir("project")
    assert "resuming after step 2" in run("train ../out/config.toml --steps 3")[1]
    assert run("train ../out/config.toml --output-dir again")[0] == 0
    first, second = ([line["loss"] for line in lines(f"{folder}/metrics.jsonl")] for folder in ("../out", "again"))
    assert len(first) == 3 and first == pytest.approx(second, abs=1e-5)


def test_a_run_resumes_after_its_project_or_its_folder_has_moved(run, monkeypatch):
    monkeypatch.chdir("project")
    run("train run.toml")
    monkeypatch.chdir(shutil.copytree(".", "../moved"))
    assert "resuming after step 2" in run("train run.toml --steps 3")[1]
    shutil.move("out", "../elsewhere")
    assert "resuming after step 3" in run("train run.toml --steps 4 --output-dir ../elsewhere")[1]


def test_flags_take_lists_tables_and_switches(run):
    flags = "--lora.target-modules q_proj v_proj --eval.temperature 0 0.5 --eval.top-k 3 --algorithm.mask-truncated"
    assert run(f"train project/run.toml --steps 1 {flags} --env-args.says", "two words")[0] == 0
    saved = tomllib.loads(Path("out/config.toml").read_text())
    assert saved["lora"]["target_modules"] == ["q_proj", "v_proj"] and saved["algorithm"]["mask_truncated"]
    assert (saved["eval"]["temperature"], saved["eval"]["top_k"], saved["eval"]["groups"]) == ([0, 0.5], 3, 4)
    assert saved["env_args"] == {"says": "two words"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train project/run.toml --stepz 3", "--steps"),
        ("train project/run.toml --groups 0", "groups: must be greater than or equal to 1"),
        ("train project/game.py", "not valid TOML"),
        ("train nothing.toml", "no settings file nothing.toml"),
        ("train --env project/game.py:Game", "model is not set"),
        ("train --model m", "nothing to play"),
        ("train --model m --algorithm.name dpo", "set data"),
        ("train --model m --algorithm.name sft --data none.jsonl", "no data file none.jsonl"),
        ("train project/run.toml --model ./none", "no model folder ./none"),
        ("train project/run.toml --env none.py:Game", "no file none.py"),
        ("train project/run.toml --env project/game.py:Gam", "did you mean 'Game'"),
        ("train project/run.toml --tasks none.jsonl", "none.jsonl"),
        ("train project/run.toml --output-dir project/game.py", "cannot make the folder"),
        ("train project/run.toml --env project/game.py:Old", "terminated, truncated"),
        ("train project/run.toml --env project/game.py:Numeric", "observation"),
        ("rollout project/run.toml --env project/game.py:Old", "terminated, truncated"),
        ("rollout project/run.toml --env-args.pay 1", "pay"),
        ("eval --model m", "nothing to play"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_code_2(run, line, cause):
    code, _, err = run(line)
    assert code == 2 and err.count("error: ") == 1 and cause in err and "Traceback" not in err


@pytest.mark.parametrize("command", ["train", "rollout", "eval"])
def test_a_broken_environment_fails_the_command_with_its_traceback(run, command):
    code, out, err = run(f"{command} project/run.toml --env project/game.py:Broken")
    assert code == 1 and "episodes failed" in err and "no such square" in out + err


def test_rollout_and_eval_never_write_into_a_runs_folder(run):
    run("train project/run.toml")
    code, out, _ = run("rollout project/run.toml --groups 3")
    assert code == 0 and "24 episodes ended" in out and len(list(read_episodes(*Path("runs").glob("*-rollout")))) == 24
    code, out, _ = run("eval project/run.toml --model out/model --groups 5 --group-size 2")
    assert code == 0 and "pass@2" in out and "10 episodes ended" in out
    assert run("rollout project/run.toml --output-dir out")[0] == 2
    assert len(list(read_episodes("out"))) == 32


def test_an_environments_text_cannot_steer_the_terminal(run):
    _, out, _ = run("rollout project/run.toml --env-args.says", "\x1b[2J[bold]hi[/oops]")
    assert "\x1b" not in out and "[bold]hi[/oops]" in out


def test_an_algorithm_in_a_users_file_trains_from_the_command_line(run):
    plugin = ROOT / "examples/own_algorithm.py"
    code, _, _ = run(f"train project/run.toml --algorithm ranked --lr 0.01 --steps 8 --plugins {plugin}")
    assert code == 0 and lines("out/metrics.jsonl")[-1]["reward/mean"] > 0.9
    assert len(plugin.read_text().splitlines()) <= 15


def test_settings_recorded_from_python_ask_for_their_objects_again(run):
    training.trainer("python", steps=1).learn()
    code, _, err = run("train python/config.toml")
    assert code == 2 and "LlamaForCausalLM" in err and "pass it again" in err


def test_help_and_mistakes_in_settings_load_no_torch():
    lines = ["--help", "train --help", "train --model m --algorithm.name gpro", "train --model m --env none.py:X"]
    script = f"import sys; from turngym.cli.main import main; [main(x.split()) for x in {lines}]; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--interaction.max-turns" in done.stdout and not {"torch", "transformers"} & set(done.stdout.split())


def test_the_reference_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == reference(), "python -m turngym.cli.flags > docs/settings.md"
