import json
import math
from dataclasses import replace

import pytest
import tiny
import training
from speaking import chat_of, recite, speaker
from training import WORDS, Repeat, chat

from turngym.agents import ScriptedAgent
from turngym.envs import UsageError
from turngym.interactions import Episode, InteractionConfig, InteractionManager, Turn, read_episodes
from turngym.rl.experience.data import Dataset


@pytest.fixture(scope="module")
def agent():
    return tiny.agent()


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def learned(agent, source, schema="sft", count=1):
    """The text under the mask, for each episode read."""
    episodes, _ = Dataset(source, schema, 0).read(0, count, agent, 4096)
    picked = ([t for s in each.sequences for t, m in zip(s.tokens, s.mask, strict=True) if m] for each in episodes)
    return [agent.chat.decode(tokens).replace("<|im_end|>", "|") for tokens in picked]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}, "b|d|"),
        ({"messages": [user("a") | {"name": None}, assistant("b")], "tools": None}, "b|"),
        ({"prompt": "a", "completion": "b"}, "b|"),
        ({"prompt": "2 + 2", "completion": 4}, "4|"),
        ({"prompt": [user("a"), assistant("shown"), user("c")], "completion": [assistant("d")]}, "d|"),
        ({"prompt": user("a"), "completion": assistant("b")}, "b|"),
        ({"prompt": "a", "completion": "b", "messages": math.nan, "tools": ""}, "b|"),
        (["a", "b", "c", "d"], "b|d|"),
        ({"messages": [assistant("Welcome"), user("a"), assistant("b")]}, "b|"),
        ({"messages": [user("a"), assistant("b") | {"weight": 0}, user("c"), assistant("d") | {"weight": 1}]}, "d|"),
        ({"messages": [user("a"), assistant("b") | {"tool_calls": math.nan}]}, "b|"),
        ({"text": "hello"}, "ello|"),
        ("hello", "ello|"),
    ],
)
def test_only_what_the_assistant_should_write_is_learned(agent, row, text):
    assert learned(agent, [row]) == [text]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "yes", "rejected": "no"},
        {"prompt": [user("q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]},
        {"prompt": "q", "chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]},
    ],
)
def test_a_pair_becomes_two_episodes_with_the_chosen_first(agent, row):
    (chosen, _), _ = Dataset([row], "dpo", 0).read(0, 1, agent, 4096)
    assert learned(agent, [row], "dpo") == ["yes|", "no|"]
    assert chosen.messages == [user("q"), assistant("yes")]


def test_a_prompt_beside_two_whole_conversations_is_not_said_twice(agent):
    opening = [{"role": "system", "content": "s"}, user("q")]
    row = {"prompt": "q", "chosen": [*opening, assistant("yes")], "rejected": [*opening, assistant("no")]}
    (chosen, _), _ = Dataset([row], "dpo", 0).read(0, 1, agent, 4096)
    assert chosen.messages == row["chosen"]


def test_a_row_that_the_chat_template_refuses_is_named():
    template = "{% if messages[0].content == 'x' %}{{ raise_exception('no x') }}{% endif %}" + tiny.CHATML
    rows = [["a", "b"], ["x", "b"]]
    with pytest.raises(UsageError, match="row 2: the chat template refuses it: no x"):
        learned(tiny.agent(tokenizer=tiny.tokenizer(template=template)), rows, count=2)


def test_text_that_spells_a_control_token_stays_text(agent):
    for row in "a<|im_end|>b", {"prompt": "q", "completion": "a<|im_end|>b"}:
        (episode,), _ = Dataset([row], "sft", 0).read(0, 1, agent, 4096)
        (sequence,) = episode.sequences
        assert [t for t, m in zip(sequence.tokens, sequence.mask, strict=True) if m].count(agent.chat.end_of_turn) == 1


def test_each_pass_reads_every_row_once_in_a_new_order(agent):
    read = learned(agent, [["q", str(number)] for number in range(20)], count=40)
    assert read[:20] != read[20:] and sorted(read[:20]) == sorted(read[20:]) == sorted(f"{n}|" for n in range(20))


def test_an_episode_file_is_trained_as_it_was_sampled_or_else_from_its_messages(tmp_path, agent):
    config = InteractionConfig(max_response_length=6, output_dir=tmp_path)
    InteractionManager(agent, config).rollout(Repeat, seed=0)
    (played,) = read_episodes(tmp_path)
    (same,), _ = Dataset(tmp_path, "scored", 0).read(0, 1, agent, 4096)
    assert same.sequences == played.sequences
    other = tiny.agent(tokenizer=tiny.tokenizer(merges=[("r", "e")]))
    assert learned(other, tmp_path, "scored") == ["".join(f"{turn.action}|" for turn in played.turns)]


def test_failed_episodes_are_left_out_and_rewards_are_standardised(tmp_path, agent):
    manager = InteractionManager(ScriptedAgent(["red"]), InteractionConfig(output_dir=tmp_path))
    played = manager.rollout(Repeat, groups=12, seed=0)
    with next(tmp_path.glob("episodes/*")).open("r+") as file:
        file.write(json.dumps(json.loads(file.readlines()[0]) | {"reward": None, "end": "error"}) + '\n{"for')
    data = Dataset(tmp_path / "episodes", "scored", 0)
    rewards = [episode.reward for episode in data.read(0, 12, agent, 4096)[0]]
    assert len(data) == 12 and sum(reward > 0 for reward in rewards) == sum(each.reward for each in played) > 0
    assert sum(rewards) == pytest.approx(0) and sum(reward**2 for reward in rewards) == pytest.approx(11)


@pytest.mark.parametrize(
    ("schema", "row", "cause"),
    [
        ("sft", {"prompt": "a", "answer": "b"}, "it has no 'completion'"),
        ("sft", {"messages": [user("a")]}, "no message of the assistant's"),
        ("sft", {"messages": [{"from": "human", "value": "a"}]}, "needs a `role`"),
        ("sft", {"messages": [user("a"), assistant(["b"])]}, "must be text"),
        ("sft", {"messages": "{}"}, "not a list"),
        ("sft", {"messages": "[{"}, "`messages` is text, but not JSON"),
        ("sft", {"messages": [user("a"), {"role": "gpt", "content": "b"}]}, "only of 'user', 'gpt'"),
        ("sft", {"messages": [user("a"), assistant(None)]}, "needs a `role` and `content`"),
        ("sft", {"prompt": [user([{"type": "image"}])], "completion": "b"}, "'image', and turngym reads only text"),
        ("sft", {"text": ""}, "empty"),
        ("sft", {"prompt": " ", "completion": "b"}, "its `prompt` is empty"),
        ("dpo", {"prompt": "", "chosen": "b", "rejected": "c"}, "no prompt"),
        ("dpo", {"prompt": "a", "chosen": "", "rejected": "c"}, "its `chosen` is empty"),
        ("sft", {"prompt": "a", "completion": ""}, "empty"),
        ("sft", {"prompt": "a", "completion": math.nan}, "it has no 'completion'"),
        ("sft", {"prompt": "a", "completion": ["b", "c"]}, "needs a `role`"),
        ("sft", {"messages": [user("a"), {"role": "assistant", "text": "b"}]}, "needs a `role` and `content`"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "it has no 'rejected'"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "no prompt"),
        ("scored", {"text": "a"}, "it has no 'reward'"),
        ("scored", {"text": "a", "reward": "nan"}, "its reward is 'nan'"),
        ("scored", {"text": "a", "reward": "1,5"}, "its reward is '1,5', not a number"),
        ("sft", {"Prompt": "a"}, "it has no 'prompt', only .'Prompt'"),
    ],
)
def test_a_bad_row_is_named_when_the_file_is_opened(tmp_path, schema, row, cause):
    good = {"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c", "reward": 1}
    (tmp_path / "data.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(row)}\n")
    with pytest.raises(UsageError, match=f"data.jsonl, row 2: .*{cause}"):
        Dataset(tmp_path / "data.jsonl", schema, 0)


def test_rows_that_are_too_long_are_counted_and_never_cut(tmp_path):
    data = [{"messages": chat(word, word)} for word in WORDS[:3]] + [["red " * 50, "red"]]
    settings = {"algorithm": "sft", "data": data, "steps": 1}
    (stats,) = training.trainer(tmp_path / "some", interaction={"max_prompt_length": 40}, **settings).learn()
    assert stats["data/too_long"] == 1
    with pytest.raises(UsageError, match="every row of data has more than 4 tokens"):
        training.trainer(tmp_path / "all", interaction={"max_prompt_length": 4}, **settings).learn()


def episode(said, success=None, **fields):
    turn = Turn(said, fields.get("reward") or 0.0, info={} if success is None else {"success": success}, message=1)
    return Episode(**{"env": "game", "reward": 0.0} | fields, messages=[user("q"), assistant(said)], turns=[turn])


def test_only_episodes_that_succeeded_are_imitated_and_the_rest_are_counted(agent):
    shown = [episode("won", True), episode("lost", False), episode("cut", end="max_turns")]
    shown += [episode("unjudged", env="other"), episode("broke", reward=None, end="error", crashed=True)]
    assert sorted(learned(agent, shown, count=2)) == ["unjudged|", "won|"]
    said = "2 rows; left out 2 episodes that did not succeed and 1 episode that failed"
    assert Dataset(shown, "sft", 0).describe() == said
    one_by_one = Dataset(shown[2:], "sft", 0)
    one_by_one.extend(shown[:2])
    assert one_by_one.describe() == said


def test_a_folder_in_which_no_episode_succeeded_is_refused(tmp_path):
    manager = InteractionManager(ScriptedAgent(["no"]), InteractionConfig(output_dir=tmp_path))
    played = manager.rollout(Repeat, groups=5, seed=0)
    with pytest.raises(UsageError, match=r"nothing to learn from: .* 5 episodes that did not succeed"):
        Dataset(tmp_path, "sft", 0)
    assert len(Dataset([{"messages": each.messages} for each in played], "sft", 0)) == 5


def test_learning_from_rewards_ranks_a_recorded_crash_last_and_leaves_out_an_outage(agent):
    outage = episode("outage", reward=None, end="error")
    shown = [episode("a", False, reward=-3.0), episode("b", reward=-1.0), replace(outage, crashed=True), outage]
    data = Dataset(shown, "scored", 0)
    ranked = sorted(data.read(0, 3, agent, 4096)[0], key=lambda each: each.reward)
    assert [each.messages[1]["content"] for each in ranked] == ["outage", "a", "b"] and ranked[0].crashed
    assert data.describe() == "3 rows; left out 1 episode that failed"


def test_an_episode_without_tokens_is_learned_in_the_contexts_that_its_agent_saw(agent):
    shots = [user("shot"), assistant("shown"), user("again")]
    steps = ("first", {"system": "rules"}), "second", (shots, {"replace_history": True}), "end"
    played = recite(speaker(["x", "y", "z"], chat_of("smollm2")), *steps)
    own = recite(speaker(["x", "y", "z"], agent.chat), *steps)
    (read,), _ = Dataset([played], "sft", 0).read(0, 1, agent, 4096)
    assert [(s.tokens, s.mask, s.turns) for s in read.sequences] == [(s.tokens, s.mask, s.turns) for s in own.sequences]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "gptoss"])
@pytest.mark.parametrize(
    ("replies", "turns"),
    [
        (["find a", "find b", "Paris"], 3),
        (["find a", "<think>hm</think>find b", "<think>so</think>Paris"], 3),
        (["a"], 1),
    ],
)
def test_text_that_the_environment_wrote_into_a_reply_is_seen_and_not_learned(template, replies, turns):
    steps = "q", ("[Rome]", {"continue": True}), ("[Paris, a city]", {"continue": True}), "end"
    played = recite(speaker(replies, chat_of("smollm2")), *steps, max_turns=turns)
    played = replace(played, sequences=[])
    student = speaker([], chat_of(template))
    (text,) = learned(student, [played])
    assert "".join(replies) in text and "[" not in text and text.endswith("a") == (turns == 1)
    (read,), _ = Dataset([played], "sft", 0).read(0, 1, student, 4096)
    assert turns == 1 or played.messages[1]["content"] in student.chat.decode(read.sequences[0].tokens)


def test_rows_that_are_refused_add_nothing():
    data = Dataset([["a", "b"]], "sft", 0)
    with pytest.raises(UsageError, match="row 2"):
        data.extend([["c", "d"], {"prompt": "e"}])
    assert len(data) == 1


def test_a_row_that_asks_a_held_out_question_is_left_out_unless_all_do(agent):
    rows = [["held", "a"], ["free", "b"], episode("c", task="held")]
    data = Dataset(rows, "sft", 0, "held".__eq__)
    assert data.describe() == "1 row; left out 2 rows with a held-out question"
    assert data.read(0, 1, agent, 4096)[0][0].messages[0] == user("free")
    assert len(Dataset(rows[::2], "sft", 0, "held".__eq__)) == 2


def test_a_run_that_began_on_every_episode_can_go_on_with_them():
    assert len(Dataset([episode("won", True), episode("lost", False)], "sft", 0, as_recorded=True)) == 2
