import io
import re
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
from turngym.envs import UsageError
from turngym.interactions import read_episodes
from turngym.rl import TrainConfig, evaluate, read_settings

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
    Path("project/sums.csv").write_text("Question,Result\n" + "".join(f"{n} + 1,{n + 1}\n" for n in range(20)))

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
    flags += " --shard=false"
    assert run(f"train project/run.toml --steps 1 {flags} --env-args.says", "two words")[0] == 0
    saved = tomllib.loads(Path("out/config.toml").read_text())
    assert saved["lora"]["target_modules"] == ["q_proj", "v_proj"] and saved["algorithm"]["mask_truncated"]
    assert (saved["eval"]["temperature"], saved["eval"]["top_k"], saved["eval"]["groups"]) == ([0, 0.5], 3, 4)
    assert saved["env_args"] == {"says": "two words"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train project/run.toml --stepz 3", "--steps"),
        ("train project/run.toml --max-turns 3", "did you mean --interaction.max-turns?"),
        ("train project/run.toml --learning_rate=3", "did you mean --optimizer.lr?"),
        ("train project/run.toml --num-generations 3", "did you mean --group-size?"),
        ("train project/run.toml --algorithm.lr 3", "did you mean --optimizer.lr?"),
        ("train project/run.toml --interaction.max-turn 3", "did you mean --interaction.max-turns?"),
        ("train project/run.toml --temperature 1", "--interaction.temperature or --eval.temperature"),
        ("train project/run.toml --lora", "--lora.r"),
        ("train project/run.toml --resume", "`turngym train RUN` resumes"),
        ("train project/run.toml --env-args.pays --steps 1", "--env-args.pays needs a value"),
        ("train project/run.toml --env-args {pays:1}", "--env-args.KEY VALUE"),
        ("train project/run.toml optimizer.lr=3", "--optimizer.lr VALUE"),
        ("train project/run.toml project/run.toml", "only one settings file"),
        ("train --model m project/game.py:Game", "--env FILE.py:CLASS"),
        ("train project/run.toml --shard true", "--shard=true"),
        ("train project", "nor the folder of a training run"),
        ("eval project/run.toml --steps 3", "--steps is not an option of this command"),
        ("train project/run.toml --groups 0", "groups: must be greater than or equal to 1"),
        ("train project/sums.csv", "not valid TOML"),
        ("train nothing.toml", "no settings file nothing.toml"),
        ("train --env project/game.py:Game", "model is not set"),
        ("train --model m", "nothing to play"),
        ("train --model m --algorithm.name dpo", "set data"),
        ("train --model m --algorithm.name sft --data none.jsonl", "no data file none.jsonl"),
        ("train project/run.toml --model ./none", "no model folder ./none"),
        ("train project/run.toml --env none.py:Game", "no file none.py"),
        ("train project/run.toml --env project/game.py:Gam", "did you mean 'Game'"),
        ("train project/run.toml --tasks none.jsonl", "none.jsonl"),
        ("train project/run.toml --output-dir project/game.py", "cannot write to"),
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


def test_a_run_stands_for_its_trained_weights_wherever_it_is_named(run, model):
    def success(line):
        code, out, err = run(f"eval {line} --groups 32 --eval.temperature 1")
        assert (code, err) == (0, "")
        return float(re.search(r"success ([\d.]+)%", out)[1]), "before training" in out

    before = success("project/run.toml")
    run("train project/run.toml --lr 0.02 --steps 6")
    assert before[0] < 80 and before[1] and success(f"out --model {model}") == (before[0], False)
    for line in "out", "out/config.toml", "project/run.toml", "--model out", "--model out --env project/game.py:Game":
        rate, untrained = success(line)
        assert rate > 85 and not untrained
    assert "out/model" in run("rollout out")[1]
    assert evaluate(TrainConfig(**read_settings("project/run.toml")))["success/mean"] > 0.85


def test_a_stopped_run_stands_for_its_newest_checkpoint_and_never_for_the_first_model(run):
    run("train project/run.toml --env project/game.py:Broken")
    assert "has saved no weights yet" in run("eval out")[2]
    run("train project/run.toml")
    shutil.copytree("out/checkpoints/step-000002", "out/checkpoints/step-000003")
    assert "out/checkpoints/step-000003" in run("eval out")[1]
    Path("other.toml").write_text('model = "gpt2"\nenv = "project/game.py:Game"\noutput_dir = "out"')
    assert "not of gpt2; say which" in run("eval other.toml")[2]


def test_a_copied_run_goes_on_in_the_copy(run):
    run("train project/run.toml")
    shutil.copytree("out", "copy")
    assert "resuming after step 2" in run("train copy --steps 3")[1]
    assert [len(lines(f"{folder}/metrics.jsonl")) for folder in ("out", "copy")] == [2, 3]
    run("train out --algorithm rloo --output-dir new")
    assert tomllib.loads(Path("new/config.toml").read_text())["algorithm"]["advantage"] == "rloo"


def test_a_flag_for_one_key_keeps_the_name_that_the_file_gave(run, model):
    settings = f'model = "{model}"\ntasks = "sums.csv"\nreward = "number"\nalgorithm = "rloo"\noutput_dir = "out"'
    Path("project/sums.toml").write_text(settings)
    flags = "--reward.key Result --eval.top-k 1 2 --env-args.prompt=Question --algorithm.entropy-coef 0.1"
    assert run(f"train project/sums.toml {flags} --steps 1 --groups 1 --interaction.max-response-length 2")[0] == 0
    saved = tomllib.loads(Path("out/config.toml").read_text())
    assert saved["reward"] == {"name": "number", "key": "Result"} and saved["algorithm"]["advantage"] == "rloo"


def test_view_takes_a_folder_of_runs_and_passes_over_what_holds_none(run):
    run("rollout project/run.toml --output-dir runs/first")
    run("rollout project/run.toml --output-dir runs/sweep/second")
    Path("runs/empty").mkdir()
    Path("runs/notes.txt").write_text("Try a higher rate.")
    for runs in "", "runs", " ".join(map(str, Path("runs").iterdir())):
        code, out, _ = run(f"view {runs} --export page.html")
        assert code == 0 and all(f'"{name}"' in Path("page.html").read_text() for name in ("first", "second"))
    assert "runs/empty holds no run" in out
    assert run("view runs/empty --export page.html")[0] == run("view runs/first runs/frist --export page.html")[0] == 2


def test_code_that_a_file_names_in_a_table_is_found_beside_it_and_recorded_in_full(run, model, monkeypatch):
    Path("project/marks.py").write_text("def length(reply, task, scale): return scale * len(reply)")
    game = (
        'env = "turngym.envs:TaskEnv"\ntasks = "sums.csv"\n[env_args]\nprompt = "Question"\nsystem = "marks.py:length"'
    )
    Path("project/sums.toml").write_text(f'model = "{model}"\n{game}\nreward = {{name = "marks.py:length", scale = 2}}')
    assert (
        run("train project/sums.toml --steps 1 --groups 1 --interaction.max-response-length 2 --output-dir out")[0] == 0
    )
    monkeypatch.chdir("out")
    monkeypatch.setattr("sys.stdin", io.StringIO("abc\n"))
    out = run("play .")[1]
    assert "total reward 6" in out and "[system] marks.py:length" in out


def test_check_and_play_take_the_game_from_the_same_settings_as_training(run, monkeypatch):
    Path("project/sums.toml").write_text('model = "m"\ntasks = "sums.csv"\nreward = {name = "number", key = "Result"}')
    assert "passed" in run("check project/run.toml")[1]
    assert "has no 'prompt'" in run("check --tasks project/sums.csv --reward number")[2]
    assert "nothing to play" in run("check")[2]
    tool_env = (
        "--env turngym.envs:ToolEnv --env-args.tools [] --env-args.reward.name number --env-args.reward.key Result"
    )
    for game in "project/sums.toml", f"--tasks project/sums.csv {tool_env}":
        monkeypatch.setattr("sys.stdin", io.StringIO("4\n"))
        out = run(f"play {game} --env-args.prompt Question --seed 3")[1]
        assert "3 + 1" in out and "total reward 1" in out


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
    assert "env was recorded from Python" in run("eval python")[2]
    assert "python/model" in run("rollout python --env project/game.py:Game --groups 1")[1]


@pytest.mark.parametrize(
    ("settings", "meant"),
    [
        ({"learning_rate": 1}, "optimizer.lr"),
        ({"algorithm": {"lr": 1}}, "optimizer.lr"),
        ({"interaction": {"max_new_tokens": 1}}, "interaction.max_response_length"),
    ],
)
def test_a_key_from_another_section_or_library_is_pointed_to_its_setting(settings, meant):
    with pytest.raises(UsageError, match=f"did you mean '{meant}'"):
        TrainConfig(model="m", **settings)
    with pytest.raises(UsageError, match="belongs at the top level"):
        TrainConfig(model="m", optimizer={"seed": 1})


def test_help_and_mistakes_in_settings_load_no_torch():
    lines = ["--help", "train --help", "train --model m --algorithm.name gpro", "train --model m --env none.py:X"]
    script = f"import sys; from turngym.cli.main import main; [main(x.split()) for x in {lines}]; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "--interaction.max-turns" in done.stdout and not {"torch", "transformers"} & set(done.stdout.split())


def test_the_reference_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == reference(), "python -m turngym.cli.flags > docs/settings.md"
