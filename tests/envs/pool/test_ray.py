"""Real Ray, in a process whose network is loopback alone."""

import json
import sys
import tomllib

import pytest
import scaling
from scaling import running, turngym

from turngym.cli.main import main
from turngym.interactions import read_episodes

GAME = """
import os, time
import gymnasium
from neighbour import GREETING

class Game(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        self.fate = options["task"]["fate"]
        return GREETING, {"pid": os.getpid(), "choices": ["a", "b"]}

    def step(self, action):
        if self.fate == "raise":
            raise KeyError("broken")
        if self.fate == "die":
            os._exit(1)
        time.sleep(1000 if self.fate == "hang" else 0)
        return "", float(action.stop == "choice"), True, False, {}
"""

SWEEP = """
tune_config:
  mode: "max"
  metric: "reward/mean"
  search_alg: "{search}"
  scheduler: "{scheduler}"
  num_samples: {samples}
  max_concurrent_trials: 1
optimizer.kwargs.lr:
  strategy: "loguniform"
  values: [1e-4, 1e-2]
train.save_best:
  strategy: "choice"
  values: [false]
"""


def offline(*command, log):
    sealed = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc", "--die-with-parent"]
    with running(*sealed, *command, log=log, RAY_ADDRESS="", HOME=str(log.parent)) as process:
        assert process.wait(900) == 0, log.read_text()
    return log.read_text()


@pytest.mark.slow
def test_an_actor_that_fails_hangs_or_dies_costs_one_episode(tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    (tmp_path / "neighbour.py").write_text("GREETING = 'hello'")
    script = f"""
from turngym.agents import ScriptedAgent
from turngym.interactions import InteractionConfig, InteractionManager
config = InteractionConfig(env_timeout=10, output_dir="{tmp_path}/out")
tasks = [{{"fate": fate}} for fate in ("raise", "die", "hang", "win", "win", "win")]
manager = InteractionManager(ScriptedAgent(lambda request: "a"), config)
manager.rollout("{tmp_path}/game.py:Game", groups=6, tasks=tasks, env_isolation="ray", max_envs=2)
"""
    offline(sys.executable, "-c", script, log=tmp_path / "log")
    episodes = list(read_episodes(tmp_path / "out"))
    ends = {each.task["fate"]: each for each in episodes}
    assert "KeyError: 'broken'" in ends["raise"].error
    assert "its Ray actor died" in ends["die"].error
    assert ends["hang"].end == "timeout"
    assert [each.reward for each in episodes if each.task["fate"] == "win"] == [1.0] * 3
    assert ends["win"].messages[0]["content"] == "hello"
    assert 3 <= len({each.info["pid"] for each in episodes}) < 6


def run_sweep(tmp_path, text, **changes):
    values = scaling.settings(scaling.model_folder(tmp_path / "model"), tmp_path / "out", steps=4, groups=4)
    values |= {"algorithm": {"name": "grpo"}, "group_size": 8} | changes
    (tmp_path / "sweep.yml").write_text(text)
    command = turngym("sweep", scaling.config_file(tmp_path / "run.toml", values), tmp_path / "sweep.yml")
    output = offline(*command, log=tmp_path / "log")
    return json.loads((tmp_path / "out/sweep.json").read_text())["trials"], output


@pytest.mark.slow
def test_a_sweep_ranks_its_trials_and_outlives_one_that_fails(tmp_path):
    sizes = "group_size:\n  strategy: grid\n  values: [4, 1, 6, 8]\n"
    trials, output = run_sweep(tmp_path, SWEEP.format(search="random", scheduler="fifo", samples=1) + sizes)
    *finished, failed = trials
    assert failed["values"]["group_size"] == 1
    assert "group_size must be at least 2" in failed["error"]
    assert [trial["score"] for trial in finished] == sorted((trial["score"] for trial in finished), reverse=True)
    for trial in finished:
        episodes = [each for each in read_episodes(trial["folder"]) if each.step == 4]
        assert trial["score"] == sum(each.reward for each in episodes) / (4 * trial["values"]["group_size"])
        assert trial["folder"].rpartition("/")[2] in output
    best = tomllib.loads((tmp_path / "out/best.toml").read_text())
    assert best["optimizer"]["lr"] == trials[0]["values"]["optimizer.kwargs.lr"]
    assert main(["train", str(tmp_path / "out/best.toml"), "--output-dir", str(tmp_path / "again")]) == 0


@pytest.mark.slow
def test_a_trial_without_the_metric_fails_in_its_first_step(tmp_path):
    text = "tune_config: {metric: kl, mode: min}\nalgorithm.kl_coef: {strategy: grid, values: [0, 0.1]}"
    (scored, failed), _ = run_sweep(tmp_path, text)
    assert (scored["step"], scored["values"]) == (4, {"algorithm.kl_coef": 0.1})
    assert "no metric 'kl'" in failed["error"]
    assert {episode.step for episode in read_episodes(failed["folder"])} == {1}


@pytest.mark.slow
def test_hyperband_stops_the_trials_that_fall_behind(tmp_path):
    """The run's own interval would evaluate them only at the end."""
    plan = "tune_config: {scheduler: hyperband, max_concurrent_trials: 1}\n"
    turns = "interaction.max_turns: {strategy: grid, values: [7, 1, 2]}"
    trials, output = run_sweep(tmp_path, plan + turns, steps=6, eval_interval=100, eval={"groups": 128})
    ends = [(trial["values"]["interaction.max_turns"], trial["step"], trial["stopped"]) for trial in trials]
    assert ends == [(7, 6, False), (2, 2, True), (1, 2, True)]
    assert output.count("2, stopped") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("search", "scheduler"), [("bohb", "hyperbandforbohb"), ("bayesopt", "fifo")])
def test_the_searches_that_trlx_names_run_with_their_schedulers(tmp_path, search, scheduler):
    trials, _ = run_sweep(tmp_path, SWEEP.format(search=search, scheduler=scheduler, samples=3))
    assert [trial["error"] for trial in trials] == [None] * 3
    rates = {trial["values"]["optimizer.kwargs.lr"] for trial in trials}
    assert len(rates) == 3
    assert 1e-4 <= min(rates) < max(rates) <= 1e-2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must map keys"),
        ("a: [", "not valid YAML"),
        ("optimizer.lr: 3", "must have a `strategy`"),
        ("optimizer.lr: {strategy: normal, values: [1, 2]}", "must be one of"),
        ("optimizer.lr: {strategy: quniform, values: [1, 2]}", "takes 3 numbers"),
        ("optimizer.kwargs.rl: {strategy: choice, values: [1]}", "unknown key 'rl'"),
        ("tune_config: {num_sample: 2}\nseed: {strategy: grid, values: [1]}", "did you mean 'num_samples'"),
        ("tune_config: {scheduler: pbt}\nseed: {strategy: grid, values: [1]}", "'hyperband'"),
        ("tune_config: {search_alg: bohb}\nseed: {strategy: grid, values: [1]}", "needs search_alg random"),
    ],
)
def test_a_mistake_in_a_sweep_file_is_named_before_ray_starts(tmp_path, capsys, text, cause):
    (tmp_path / "sweep.yml").write_text(text)
    config = scaling.config_file(tmp_path / "run.toml", scaling.settings("model", tmp_path / "out"))
    assert main(["sweep", config, str(tmp_path / "sweep.yml")]) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
