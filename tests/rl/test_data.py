import json
import math

import pytest
import tiny
import training
from training import WORDS, Repeat, chat

from turngym.agents import ScriptedAgent
from turngym.envs import UsageError
from turngym.interactions import InteractionConfig, InteractionManager, read_episodes
from turngym.rl.data import Dataset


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
    (same,), _ = Dataset(tmp_path, "sft", 0).read(0, 1, agent, 4096)
    assert same.sequences == played.sequences
    other = tiny.agent(tokenizer=tiny.tokenizer(merges=[("r", "e")]))
    assert learned(other, tmp_path) == ["".join(f"{turn.action}|" for turn in played.turns)]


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
        ("sft", {"messages": "[]"}, "not a list"),
        ("sft", {"text": ""}, "empty"),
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
