"""The adapters, on the real packages."""

import json
import logging
import multiprocessing
import re

import datasets
import pytest
import tiny
from playing import play_all

from turngym.cli.main import main
from turngym.envs import Action, EnvError, EnvPool, UsageError
from turngym.envs.adapters.suites import Gem, ReasoningGym, TextArena


def first_free_cell(observation):
    return re.findall(r"\[\d\]", observation.rpartition("Available Moves")[2])[0]


@pytest.mark.parametrize(
    ("env", "actions"),
    [
        ("gem:game:Game2048-v0-easy", ["\\boxed{left}", "\\boxed{up}", "\\boxed{right}"]),
        ("gem:game:GuessTheNumber-v0-random", ["\\boxed{9}"]),
        ("gem:rg:leg_counting", ["\\boxed{4}"]),
        ("textarena:2048-v0", ["[left]", "up", "[right]"]),
        ("reasoning-gym:basic_arithmetic", ["4"]),
    ],
)
def test_a_group_shares_its_game_whatever_else_is_played(env, actions):
    handlers, seeds = list(logging.root.handlers), [2, 4, 6] * 6
    with EnvPool(env, max_envs=8) as pool:
        episodes = play_all(pool, [actions] * len(seeds), seeds=seeds)
    games = {(seed, *(step.observation for step in steps)) for seed, steps in zip(seeds, episodes, strict=True)}
    assert len(games) == len({game[1:] for game in games}) == 3
    assert logging.root.handlers == handlers


def test_gem_shows_its_suffix_and_pays_for_a_win():
    env = Gem("game:GuessTheNumber-v0-easy", max_turns=9)
    text, _ = env.reset(seed=0)
    assert "within 9 turns" in text and text.endswith("Enter your next guess.")
    assert env.step(f"\\boxed{{{env.game.game_number}}}")[1:3] == (1, True)


def test_gem_math_is_graded_without_a_fork_of_the_player():
    rows = datasets.Dataset.from_list([{"problem": "Half of one?", "answer": "\\frac{1}{2}"}])
    env = Gem("math:GSM8K", dataset=rows)
    assert env.reset(seed=0)[0] == "Half of one?" and not multiprocessing.active_children()
    assert [env.step(reply)[1] for reply in ("So \\boxed{0.5}.", "\\boxed{2}", "0.5")] == [1, 0, 0]


def test_gem_pays_for_neither_a_hedge_nor_a_reply_that_was_cut_off():
    sums = Gem("math:GSM8K", dataset=datasets.Dataset.from_list([{"problem": "?", "answer": "42"}]))
    quiz = Gem("qa:HotpotQA", dataset=datasets.Dataset.from_list([{"problem": "?", "answer": "42"}]))
    for env, mark in (sums, "\\boxed{%s}"), (quiz, "<answer>%s</answer>"), (Gem("rg:leg_counting"), "\\boxed{%s}"):
        env.reset(seed=0)
        right = mark % (env.game.data["answer"] if env.name.startswith("rg:") else 42)
        replies = [right, f"{mark % 1} or {right}", Action(right, stop="length"), "no mark"]
        assert [env.step(reply)[1] for reply in replies] == [1, 0, 0, 0]


def test_a_gem_row_without_an_answer_is_not_played():
    env = Gem("math:GSM8K", dataset=datasets.Dataset.from_list([{"problem": "?", "answer": ""}]))
    with pytest.raises(EnvError, match="no 'answer'"):
        env.reset(seed=0)


def test_textarena_shows_only_what_is_new():
    env = TextArena("GuessTheNumber-v0")
    assert "Guess The Number" in env.reset(seed=0)[0]
    secret = env.bare.state.game_state["game_number"]
    text = env.step(f"My own words [{secret % 20 + 1}]")[0]
    assert re.search("higher|lower", text) and "own words" not in text and "Guess The Number" not in text
    _, reward, terminated, _, info = env.step(f"[{secret}]")
    assert (reward, terminated, info["success"]) == (1, True, True)


@pytest.mark.parametrize(("player", "moves", "reward"), [(0, "6 7 8", 1), (1, "4 8", -1), (1, "4 2 6", 1)])
def test_textarena_plays_against_a_given_opponent_from_either_seat(player, moves, reward):
    env = TextArena("TicTacToe-v0", opponent=first_free_cell, player=player)
    env.reset(seed=0)
    results = [env.step(f"[{move}]") for move in moves.split()]
    assert [result[1:3] for result in results] == [(0, False)] * (len(results) - 1) + [(reward, True)]
    assert f"[Player {1 - player}] [" in results[0][0]


def test_textarena_seats_the_agent_by_seed_and_asks_for_a_missing_opponent():
    env = TextArena("TicTacToe-v0", opponent=first_free_cell)
    assert {env.reset(seed=seed)[1]["player"] for seed in range(0, 20, 2)} == {0, 1}
    with pytest.raises(UsageError, match="Set opponent"):
        TextArena("TicTacToe-v0").reset(seed=0)


@pytest.mark.parametrize("name", ["leg_counting", "countdown", "simple_integration", "n_queens", "spiral_matrix"])
def test_reasoning_gym_pays_for_the_right_answer(name):
    env = ReasoningGym(name)
    for seed in range(3):
        env.reset(seed=seed)
        assert env.step(f"Let me think. <answer>{env.entry['answer']}</answer>")[1:3] == (1, True)
        assert env.step("<answer>no</answer>")[1] < 0.5


@pytest.mark.parametrize(
    "name", ["leg_counting", "caesar_cipher", "gsm_symbolic", "game_of_life_halting", "prime_factorization"]
)
def test_reasoning_gym_gives_no_credit_for_a_hedge_or_a_fragment(name):
    env = ReasoningGym(name)
    env.reset(seed=0)
    right = env.entry["answer"]
    replies = [f"<answer>{right} or 7</answer>", f"<answer>{right[:-1]}</answer>", Action(right, stop="length")]
    assert [env.step(reply)[1] for reply in replies] == [0, 0, 0]


def test_reasoning_gym_pays_for_all_the_digits_that_it_asks_for():
    env = ReasoningGym("decimal_arithmetic")
    env.reset(seed=0)
    env.entry |= {"question": "To 12 digits.\n1.0/3.0*2.0+1.0/3.0/5.0 = ?", "answer": "0.733333333334"}
    replies = "0.733333333333", "0.733333333334", "0.73333333333", "0.733"
    assert [env.step(reply)[1] for reply in replies] == [1, 1, 0, 0]


def test_reasoning_gym_pays_nothing_for_an_answer_that_is_denied():
    env = ReasoningGym("knights_knaves")
    env.reset(seed=0)
    assert [env.step(f"<answer>{lead}{env.entry['answer']}</answer>")[1] for lead in ("", "Not ")] == [1, 0]


def test_reasoning_gym_pays_for_the_value_of_a_number():
    env = ReasoningGym("leg_counting")
    env.reset(seed=0)
    assert [env.step(form.format(env.entry["answer"]))[1] for form in ("{}.0", "1{}")] == [1, 0]


@pytest.mark.parametrize("name", ["countdown", "puzzle24", "polynomial_multiplication", "n_queens", "binary_matrix"])
def test_an_answer_is_never_run_as_code(name, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for env in ReasoningGym(name), Gem(f"rg:{name}"):
        env.reset(seed=0)
        assert env.step(f"\\boxed{{{code}}}")[1] == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("env", "env_args", "message"),
    [
        ("gem:game:Sudoku-v0-esy", {}, "did you mean 'game:Sudoku-v0-easy'"),
        ("gem:code:CodeContest", {}, "runs the model's code"),
        ("textarena:Sudoko-v0", {}, "did you mean 'Sudoku-v0'"),
        ("reasoning-gym:leg_countin", {}, "did you mean 'leg_counting'"),
        ("reasoning-gym:leg_counting", {"legs": 3}, "unexpected keyword argument 'legs'"),
    ],
)
def test_a_mistake_is_named_before_the_run(env, env_args, message):
    with pytest.raises(UsageError, match=message):
        EnvPool(env, env_args)


@pytest.mark.parametrize(
    "env",
    [
        "gem:game:GuessTheNumber-v0-easy",
        "textarena:GuessTheNumber-v0",
        "reasoning-gym:leg_counting",
    ],
)
def test_each_suite_plays_from_the_command_line_and_takes_a_training_step(env, tmp_path):
    flags = [f"--model={tiny.folder(tmp_path / 'model')}", f"--env={env}", "--groups=1", "--group-size=2"]
    flags += ["--interaction.max-turns=3", "--interaction.max-response-length=4"]
    assert main(["rollout", *flags, f"--output-dir={tmp_path / 'rollout'}"]) == 0
    training = ["--steps=1", "--eval-interval=0", "--algorithm.entropy-coef=0.1"]
    assert main(["train", *flags, *training, f"--output-dir={tmp_path / 'train'}"]) == 0
    episodes = [json.loads(line) for path in tmp_path.glob("*/episodes/*") for line in path.read_text().splitlines()]
    assert len(episodes) == 4 and all(episode["turns"] and episode["error"] is None for episode in episodes)
    assert json.loads((tmp_path / "train/metrics.jsonl").read_text())["grad_norm"] > 0
