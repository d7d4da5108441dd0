"""Episode files: what is written is read back, and what is not an episode is named."""

import json
import random
from dataclasses import make_dataclass

import numpy as np
import pytest
from games import Chatter
from speaking import chat_of, recite, speaker

from turngym.agents import ScriptedAgent
from turngym.envs import UsageError
from turngym.interactions import EpisodeWriter, InteractionConfig, InteractionManager, collate, read_episodes
from turngym.interactions.files import from_record, to_line


@pytest.fixture(scope="module")
def episode():
    tools = [{"type": "function", "function": {"name": "f"}}]
    call = '<think>Hm</think><tool_call>{"name": "f", "arguments": {"a": [1]}}</tool_call>'
    steps = ("T é\u2028\ud800", {"tools": tools}), ("On", {"choices": ["ab", "ac", "d"]}), ("End", {"success": True})
    return recite(speaker([call], chat_of("qwen3")), *steps)


def read(tmp_path, content):
    (tmp_path / "a.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_episodes(tmp_path / "a.jsonl"))


def test_an_episode_is_read_back_as_it_was_played(episode, tmp_path):
    assert episode.turns[0].tool_calls and episode.sequences[-1].legal
    assert read(tmp_path, to_line(episode) + "\n") == [episode]


def test_a_manager_writes_each_rollout_to_a_file_of_its_own_and_overwrites_none(tmp_path):
    config = InteractionConfig(output_dir=tmp_path)
    played = [InteractionManager(ScriptedAgent(["a"]), config).rollout(Chatter)[0] for _ in range(2)]
    assert [file.name for file in sorted(tmp_path.glob("episodes/*.jsonl"))] == [
        "step-000000.jsonl",
        "step-000001.jsonl",
    ]
    assert list(read_episodes(tmp_path)) == list(read_episodes(tmp_path / "episodes")) == played


def test_info_that_is_not_json_is_written_as_its_nearest(tmp_path):
    info = {"array": np.eye(2), "number": np.int8(3), "set": {1}, "cells": {(0, 1): {np.int64(2): "x"}}, "no": None}
    (back,) = read(tmp_path, to_line(recite(ScriptedAgent(["a"]), "T", ("End", info))))
    expected = {"array": [[1, 0], [0, 1]], "number": 3, "set": [1], "cells": {"(0, 1)": {"2": "x"}}, "no": None}
    assert back.turns[0].info == expected


def test_info_that_has_no_spelling_costs_only_its_own_value(tmp_path):
    ring, deep = make_dataclass("Ring", ["left", "right"])(None, None), ()
    ring.left = ring.right = ring
    for _ in range(5000):
        deep = (deep,)
    info = {"state": ring, "deep": deep, "huge": 10**5000, "wide": np.longdouble(1), "kept": [np.int8(1)]}
    recite(ScriptedAgent(["a"]), "T", ("On", info), "End", output_dir=tmp_path)
    (back,) = read_episodes(tmp_path)
    assert back.end == "terminated" and back.turns[0].info["kept"] == [1]
    assert [back.turns[0].info[key] for key in ("state", "deep", "huge")] == ["<Ring>", "<tuple>", "<int>"]


def test_a_long_list_of_choices_is_written_once_while_it_stays_the_same(tmp_path):
    many, other = ({"choices": ["a", *(f"{word}{n}" for n in range(99))]} for word in ("needle", "other"))
    episode = recite(ScriptedAgent(["a"]), *[("T", many)] * 3, *[("T", other)] * 2, "T", ("End", other))
    line = to_line(episode)
    assert (line.count("needle98"), line.count("other98")) == (1, 2)
    assert read(tmp_path, line) == [episode]


def test_a_line_needs_only_tokens_mask_and_logprobs_to_be_trained_on(tmp_path):
    sequence = {"tokens": [1, 9, 36, 2, 5, 2], "mask": [0, 0, 1, 1, 0, 1], "logprobs": [0, 0, -1.9, -0.1, 0, -1]}
    turns = [{"action": "4", "reward": 1.0}, {"action": "", "reward": 2.0}]
    data = collate(read(tmp_path, json.dumps({"format": 1, "reward": 3, "turns": turns, "sequences": [sequence]})))
    assert data.batch["token_rewards"].tolist() == [[0, 0, 0, 1, 0, 2]]


@pytest.mark.parametrize("form", ["\ufeff{0}\n{0}\n", "{0}\r\n{0}\r\n", "\n{0}\n \n{0}"])
def test_a_file_as_an_editor_saves_it_is_read(episode, tmp_path, form):
    assert read(tmp_path, form.format(to_line(episode))) == [episode] * 2


@pytest.mark.parametrize("kept", [1, 10, 200, -1])
def test_a_line_that_a_killed_writer_left_is_passed_over_and_then_replaced(episode, tmp_path, kept):
    line = to_line(episode)
    assert read(tmp_path, f"{line}\n{line[:kept]}") == [episode]
    with EpisodeWriter(tmp_path / "a.jsonl") as writer:
        writer.write(episode)
    assert list(read_episodes(tmp_path)) == [episode] * 2


def test_a_writer_drops_no_last_line_but_an_unfinished_one_of_its_own(episode, tmp_path):
    for last in ("my notes", to_line(episode)):
        (tmp_path / "a.jsonl").write_text(last)
        with EpisodeWriter(tmp_path / "a.jsonl") as writer:
            writer.write(episode)
        assert (tmp_path / "a.jsonl").read_text().splitlines() == [last, to_line(episode)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda line: line.replace('"format":2', '"format":3'), "its format is 3"),
        (lambda line: line.replace('"reward":3.0', '"reward":"high"'), "reward"),
        (lambda line: line.replace('"reward":3.0', '"reward":NaN'), "reward"),
        (lambda line: line.replace('"end":"terminated"', '"end":"over"'), "end"),
        (lambda line: line.replace('"mask":[0,', '"mask":['), "differ in length"),
        (lambda line: line.replace('"sequences"', '"other"'), "no 'sequences'"),
        (lambda line: f"{line}\r{line}", "Extra data"),
        (lambda line: line[:50] + "\n", "column"),
        (lambda line: "a,b", "Expecting value"),
        (lambda line: "[" * 100_000, "nested too deeply"),
    ],
)
def test_what_is_not_an_episode_is_refused_with_its_line_and_cause(episode, tmp_path, change, cause):
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 2, .*{cause}"):
        read(tmp_path, f"{to_line(episode)}\n{change(to_line(episode))}")


def test_a_path_without_episodes_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "nothing.jsonl"):
        with pytest.raises(UsageError, match="no episode files"):
            list(read_episodes(path))


def test_a_mangled_record_is_refused_or_can_be_collated(episode):
    chance, line, refused = random.Random(0), to_line(episode), 0
    for _ in range(1000):
        parent = record = json.loads(line)
        while True:
            key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], dict | list) and parent[key]) or chance.random() < 0.15:
                break
            parent = parent[key]
        parent[key] = chance.choice([None, -1, 10**30, 0.5, "x", [], {}, [[]], True])
        if chance.random() < 0.2:
            del parent[key]
        try:
            read_back = from_record(record)
        except ValueError:
            refused += 1
        else:
            assert len(collate([read_back])) == len(read_back.sequences) * (not read_back.failed)
    assert 300 < refused < 900
