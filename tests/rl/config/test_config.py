import re
from pathlib import Path

import pytest

from turngym.agents.settings import keys_with, options
from turngym.envs import UsageError
from turngym.envs.support.redaction import ROW_KEYS
from turngym.rl import Algorithm, TrainConfig, Trainer, read_settings, register_algorithm
from turngym.rl.algorithms.config import AlgorithmConfig, RowSource
from turngym.rl.algorithms.records import BUILT_IN
from turngym.rl.config.files import merged
from turngym.rl.registry import ALGORITHMS
from turngym.rl.run.folder import RunFolder

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": 3}, "unknown key 'step'; did you mean 'steps'?"),
        ({"lr": 3}, "did you mean 'optimizer.lr'?"),
        ({"algorithm": {"entropy_coeff": 1}}, "[algorithm] unknown key 'entropy_coeff'; did you mean 'entropy_coef'?"),
        ({"interaction": {"max_turn": 1}}, "did you mean 'max_turns'?"),
        ({"algorithm": "gpro"}, "unknown algorithm 'gpro'; did you mean"),
        ({"algorithm": {"loss": "pppo"}}, "unknown loss 'pppo'; did you mean 'ppo'?"),
        ({"steps": "many"}, "steps: must be a valid integer"),
        ({"optimizer": {"lr": float("nan")}}, "optimizer.lr: must be a finite number"),
        ({"group_size": 1}, "group_size must be at least 2"),
        ({"data": "x.jsonl"}, "would ignore `data`"),
        ({"algorithm": "mix"}, "mix needs `data`"),
        ({"algorithm": {"sft_warmup_steps": 2}}, "needs algorithm.sft_warmup_dataset"),
        ({"algorithm": {"advantage": "gae"}}, "needs a value head"),
        ({"algorithm": {"beta": 0.04}}, "grpo would ignore algorithm.beta; the weight of a KL term is kl_coef"),
        ({"algorithm": {"gamma": 0.9}}, "would ignore algorithm.gamma"),
        ({"algorithm": {"epsilon": 0.2}}, "clip_range_low"),
        ({"algorithm": {"kl_coef": 0.1, "kl_loss_fn": "none"}}, "would ignore algorithm.kl_coef"),
        ({"algorithm": {"name": "sft", "kl_penalty_fn": "k1"}}, "would ignore algorithm.kl_penalty_fn"),
        ({"algorithm": {"name": "sft", "advantage": "grpo"}}, "no advantages"),
        ({"algorithm": {"advantage": "remax"}}, "needs the sample strategy remax"),
        ({"algorithm": {"advantage": "none"}}, "the loss ppo needs an advantage"),
        ({"algorithm": {"loss": "sft"}}, "would ignore an advantage"),
        ({"algorithm": {"name": "sft", "loss": "dpo"}}, "needs pairs"),
        ({"algorithm": {"sample_strategy": "mix"}, "data": "x.jsonl"}, "need each other"),
        ({"algorithm": "remax", "buffer": {"replay": 1}}, "no use for buffer.replay"),
        ({"algorithm": "dpo", "group_size": 8}, "one pair"),
        ({"extra_body": {"seed": ""}}, "extra_body is for a model named openai:NAME"),
        ({"algorithm": {"vf_coef": 0.5}}, "would ignore algorithm.vf_coef"),
        ({"algorithm": {"name": "opmd", "clip_range_low": 0.1}}, "would ignore algorithm.clip_range_low"),
        ({"algorithm": {"name": "ppo", "advantage": "ppo", "mu": 0.5}}, "would ignore algorithm.mu"),
        ({"algorithm": {"max_rounds": 2}}, "would ignore algorithm.max_rounds"),
        ({"env": "E", "reward": "exact"}, "set one of the two"),
    ],
)
def test_a_mistake_is_named_in_one_line(settings, message):
    with pytest.raises(UsageError) as caught:
        TrainConfig(model="m", **settings)
    assert message in str(caught.value) and "\n" not in str(caught.value)


def test_defaults_follow_the_algorithm_and_the_users_values_win():
    def resolved(**settings):
        config = TrainConfig(model="m", **settings)
        return config.group_size, config.algorithm.clip_range_high, config.optimizer.lr

    assert resolved() == (8, 0.2, 1e-6)
    assert resolved(algorithm="ppo", lora={}) == (1, 0.2, 1e-5)
    assert resolved(algorithm="dapo") == (16, 0.28, 1e-6)
    assert resolved(algorithm={"name": "dapo", "clip_range_high": 0.5}, group_size=4, optimizer={"lr": 1}) == (
        4,
        0.5,
        1,
    )


@pytest.mark.parametrize(
    ("given", "terms"),
    [
        ({}, ("none", "none")),
        ({"kl_coef": 0.1}, ("k2", "none")),
        ({"kl_penalty_fn": "k3", "kl_coef": 0.1}, ("none", "k3")),
        ({"name": "ppo", "kl_coef": 0.1}, ("none", "k1")),
        ({"name": "ppo", "kl_coef": 0}, ("none", "none")),
    ],
)
def test_a_kl_setting_turns_on_exactly_one_term(given, terms):
    algorithm = TrainConfig(model="m", algorithm=given).algorithm
    assert (algorithm.kl_loss_fn, algorithm.kl_penalty_fn) == terms


def test_a_runs_own_settings_yield_to_another_algorithm_or_a_kl_term(tmp_path):
    RunFolder(TrainConfig(model="m", algorithm={"entropy_coef": 0.1}, output_dir=tmp_path)).claim()
    dapo, held = (
        TrainConfig(**merged(read_settings(tmp_path), {"algorithm": change})).algorithm
        for change in ({"name": "dapo"}, {"kl_coef": 0.1})
    )
    assert (dapo.sample_strategy, dapo.clip_range_high, dapo.entropy_coef) == ("dapo", 0.28, 0.1)
    assert held.use_reference


def test_a_setting_that_is_assigned_later_is_checked_too():
    config = TrainConfig(model="./absent")
    with pytest.raises(ValueError, match="frozen"):
        config.algorithm.name = "dapo"
    config.interaction.top_p = 0.9
    with pytest.raises(UsageError, match="top_p"):
        Trainer(config)
    config.interaction.top_p, config.buffer.source = 1.0, "episodes"
    with pytest.raises(UsageError, match=r"would ignore buffer\.source"):
        Trainer(config)


def test_an_option_is_declared_for_parts_that_exist():
    """A misspelt part would make the algorithms that read the option refuse it."""
    parts = [part.partition(":") for each in keys_with("only_for", AlgorithmConfig).values() for part in each.split()]
    named = {(kind, name) for kind, _, names in parts if names for name in names.split(",")}
    assert named and named <= {part for record in BUILT_IN for part in record.default_config().items()}


def test_every_option_that_holds_rows_is_known_as_one_to_the_search_for_secrets():
    """That search lies below the settings, so it cannot read their declarations."""
    holding = [name for name, field in options(TrainConfig) if field.metadata == [*RowSource.__metadata__]]
    assert {name.rpartition(".")[2] for name in holding} == ROW_KEYS - {"eval_tasks"}


def test_an_algorithm_may_add_an_option_of_its_own():
    record = Algorithm("with-option", "grpo", defaults={"sharpness": 2.0})
    try:
        register_algorithm(record)
        assert TrainConfig(model="m", algorithm={"name": "with-option", "sharpness": 3}).algorithm.sharpness == 3
    finally:
        del ALGORITHMS.parts[record.name]
    with pytest.raises(UsageError, match="sharpness"):
        TrainConfig(model="m", algorithm={"sharpness": 3})


def test_paths_in_a_file_are_found_beside_it_and_other_names_are_left_alone(tmp_path):
    for name in "game.py", "rows.jsonl", "exact":
        (tmp_path / name).touch()
    text = """model = "org/name"
    reward = "exact"
    output_dir = "runs/x"
    env = [{env = "game.py:Game", tasks = "rows.jsonl", env_args = {tasks = "rows.jsonl"}}]"""
    (tmp_path / "run.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    member = {"env": f"{tmp_path}/game.py:Game", "tasks": f"{tmp_path}/rows.jsonl", "env_args": {"tasks": "rows.jsonl"}}
    expected = {"model": "org/name", "reward": "exact", "output_dir": "runs/x", "env": [member]}
    assert read_settings(tmp_path / "run.toml") == expected


def test_every_example_is_a_valid_config_whose_code_is_there(subtests):
    files = sorted(ROOT.glob("examples/**/*.toml"))
    assert files
    for file in files:
        with subtests.test(file.name):
            TrainConfig(**(settings := read_settings(file)))
            code = re.findall(r"""'([^']*\.py)(?::\w+)?'""", str(settings))
            assert all(Path(each).is_absolute() for each in code)  # Only a file that is found gets its full path.
