"""One episode: what the agent is shown, how `info` steers it, and how budgets end it."""

import numpy as np
import pytest
import tiny
from games import Chatter, Recital
from speaking import chat_of, recite, speaker, turns_of

from turngym.agents import ScriptedAgent
from turngym.envs import Action, ToolCall, UsageError
from turngym.interactions import InteractionConfig, InteractionManager, Summary, read_episodes


def shown(*steps, **config):
    """The contents that the agent sees at each turn, joined by bars, and the episode."""
    seen = []

    def script(request):
        seen.append("|".join(message["content"] for message in request.messages))
        return f"r{request.turn}"

    return seen, recite(ScriptedAgent(script), *steps, **config)


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("history", "last"),
    [(None, "S|T|r0|a|r1|b|r2|c"), (2, "S|T|r1|b|r2|c"), (1, "S|T|r2|c"), (0, "S|T\n\nc")],
)
def test_the_agent_sees_the_system_message_the_task_and_its_last_turns(history, last):
    seen, episode = shown(("T", {"system": "S"}), "a", "b", "c", "end", history_turns=history)
    assert (seen[0], seen[-1]) == ("S|T", last)
    assert "|".join(message["content"] for message in episode.messages) == "S|T|r0|a|r1|b|r2|c|r3|end"
    assert (episode.reward, episode.end) == (1 + 2 + 3 + 4, "terminated")


def test_a_sliding_history_starts_a_sequence_when_it_first_slides():
    episode = recite(speaker(["x", "y", "z"]), "T", "a", "b", "end", history_turns=1)
    assert [sorted(set(sequence.turns)) for sequence in episode.sequences] == [[-1, 0, 1], [-1, 2]]


def test_replace_history_starts_again_from_the_observation_and_keeps_the_system_message():
    anew, own = {"replace_history": True}, [{"role": "system", "content": "S2"}, user("fresh")]
    seen, episode = shown(("T", {"system": "S"}), ("summary", anew), "a", (own, anew), "end")
    assert seen == ["S|T", "S|summary", "S|summary|r1|a", "S2|fresh"]
    assert "|".join(message["content"] for message in episode.messages) == "S|T|r0|summary|r1|a|r2|S2|fresh|r3|end"


@pytest.mark.parametrize("history", [None, 0, 1])
def test_continue_appends_the_observation_inside_the_open_reply(history):
    seen, episode = shown(
        "T", ("<1>", {"continue": True}), ("<2>", {"continue": True}), "a", "end", history_turns=history
    )
    assert seen[:3] == ["T", "T|r0<1>", "T|r0<1>r1<2>"]
    assert [message["content"] for message in episode.messages] == ["T", "r0<1>r1<2>r2", "a", "r3", "end"]


@pytest.mark.parametrize(("history", "last"), [(1, "T|r1|b|r2<1>"), (0, "T\n\nb|r2<1>")])
def test_a_continued_reply_still_sees_the_observation_that_it_answers(history, last):
    seen, _ = shown("T", "a", "b", ("<1>", {"continue": True}), "end", history_turns=history)
    assert seen[-2:] == [last.rpartition("|")[0], last]


def test_a_continued_observation_is_masked_and_stays_text():
    agent, found = speaker(["ask</q>", "done", "bye"]), ("[<|im_end|>]", {"continue": True})
    episode = recite(agent, "T", found, "a", "end", stop_sequences=["</q>"])
    (sequence,), chat = episode.sequences, agent.chat
    assert "assistant\nask</q>[<|im_end|>]done<|im_end|>\n" in chat.decode(sequence.tokens)
    trained = [token for token, mask in zip(sequence.tokens, sequence.mask, strict=True) if mask]
    assert chat.decode(trained) == "ask</q>done<|im_end|>bye<|im_end|>"
    assert sequence.tokens.count(chat.end_of_turn) == 4
    assert [turn.action for turn in episode.turns] == ["ask</q>", "done", "bye"]


def test_a_continued_reply_may_still_be_reasoning():
    agent = speaker(["Hm</q>", "so\n</think>\n\nFour"], chat_of("qwen3_5_think"))
    episode = recite(agent, "T", ("[x]", {"continue": True}), "end", stop_sequences=["</q>"])
    assert [(turn.action, turn.reasoning) for turn in episode.turns] == [("", "Hm</q>"), ("Four", "so")]
    assert len(episode.sequences) == 1


def test_an_observation_that_ends_with_the_assistant_begins_its_reply():
    agent, begun = speaker(["4"]), [user("2+2?"), {"role": "assistant", "content": "It is "}]
    episode = recite(agent, begun, begun, "end")
    assert [message["content"] for message in episode.messages] == ["2+2?", "It is 4"] * 2 + ["end"]
    assert agent.chat.decode(turns_of(episode)[0][0]).endswith("assistant\nIt is ")
    assert len(episode.sequences) == 1 and begun[1]["content"] == "It is "


def test_a_conversation_needs_a_first_message():
    with pytest.raises(UsageError, match="empty list"):
        shown([], "end")


def test_turns_share_a_state_when_the_key_or_else_the_observation_is_equal():
    grids = [{(0, 1): "x", "n": np.array([1])}, {"n": np.array([1]), (0, 1): "x"}, {(0, 2): "x", "n": np.array([1])}]
    _, episode = shown("a", "b", [user("a")], *((str(at), {"state": grid}) for at, grid in enumerate(grids)), "end")
    states = [turn.state for turn in episode.turns]
    assert [states.index(state) for state in states] == [0, 1, 0, 3, 3, 5]


def test_a_scripted_call_is_kept_in_the_conversation():
    call = ToolCall("call00001", "find", {"query": "a"})
    episode = recite(ScriptedAgent([Action("", tool_calls=[call])]), "T", "end")
    assert episode.turns[0].tool_calls == (call,)
    assert episode.messages[1]["tool_calls"][0]["function"] == {"name": "find", "arguments": {"query": "a"}}


def test_an_agent_without_a_tokenizer_has_observations_cut_by_words():
    seen, _ = shown("a b c d e", "a b c d e", "a b c", "end", max_obs_length=3)
    assert seen[-1] == "a b c d e|r0|a b ...|r1|a b c"


def test_an_environment_may_lower_the_cap_on_a_reply_but_not_raise_it():
    episode = recite(
        speaker(["abcdef"]), ("T", {"max_tokens": 2}), ("a", {"max_tokens": 99}), "", max_response_length=4
    )
    assert [(turn.action, turn.stop) for turn in episode.turns] == [("ab", "length"), ("abcd", "length")]


class Endless(Chatter):
    def finish(self, end):
        return {"max_turns": 10.0, "context_full": 20.0}[end]


@pytest.mark.parametrize(
    ("config", "model_limit", "end", "turns"),
    [
        ({"max_turns": 2}, None, "max_turns", 2),
        ({"max_prompt_length": 100}, None, "context_full", 2),
        ({}, 100, "context_full", 2),
        ({"max_start_length": 20}, None, "context_full", 0),
        ({"max_start_length": 70, "max_turns": 5}, None, "max_turns", 5),
    ],
)
def test_a_budget_ends_the_episode_with_a_last_reward_and_is_counted(config, model_limit, end, turns):
    manager = InteractionManager(speaker(["reply"], max_context=model_limit), InteractionConfig(**config))
    episodes = manager.rollout(Endless, groups=3, seed=0, env_args={"turns": 99})
    reward = turns + Endless().finish(end) if turns else None
    assert [(e.end, len(e.turns), e.reward) for e in episodes] == [(end, turns, reward)] * 3
    assert all(sum(turn.reward for turn in episode.turns) == episode.reward or not turns for episode in episodes)
    assert Summary(episodes).metrics()[f"end/{end}"] == 3


@pytest.mark.parametrize("info", [{}, {"choices": ["a", "long one"]}, {"choices": ["a", "bb"], "choices_after": "<a>"}])
def test_no_sequence_outgrows_the_context_and_each_ends_at_a_reply(info):
    for limit in range(40, 130, 3):
        manager = InteractionManager(speaker(["a long reply"]), InteractionConfig(max_prompt_length=limit))
        (episode,) = manager.rollout(Chatter, seed=0, env_args={"turns": 99, "info": info})
        assert episode.end == "context_full"
        assert all(len(sequence.tokens) <= limit and sequence.turns[-1] >= 0 for sequence in episode.sequences)


def test_a_model_is_never_run_past_its_own_positions():
    episode = recite(tiny.agent("gpt2", config={"n_positions": 64}), "T", "a", "b", "c", "end")
    assert episode.end == "context_full" and max(len(sequence.tokens) for sequence in episode.sequences) <= 64


def test_a_huge_observation_ends_the_episode():
    (episode,) = InteractionManager(speaker(["x"])).rollout(lambda: Recital(["T", "word " * 2_000_000, "end"]))
    assert episode.end == "context_full"


def test_the_summary_counts_success_and_what_was_cut():
    manager = InteractionManager(speaker(["long", "a"]), InteractionConfig(max_response_length=2))
    ends = [("end", {"success": True}), ("end", {"success": False}), "end", "end"]
    episodes = [manager.rollout(Recital, env_args={"steps": ["T", "a", end]})[0] for end in ends]
    episodes[-1].fail("boom")
    metrics = Summary(episodes).metrics()
    assert (metrics["success/mean"], metrics["reward/mean"], metrics["cut/replies"]) == (1 / 4, 2.25, 0.5)
    assert (metrics["episodes"], metrics["end/terminated"], metrics["end/error"]) == (4, 3, 1)


@pytest.mark.parametrize(
    "info",
    [
        {"system": "\ud800", "state": "\ud800", "stop_sequences": ["\ud800"]},
        {"choices": ["\ud800", "\ud801"], "choices_after": "\ud800"},
        {"choices": ["a", "a", ""]},
        {"choices": [""]},
    ],
)
def test_lone_surrogates_and_empty_or_repeated_choices_are_played_and_written(info, tmp_path):
    episode = recite(speaker(["x"]), ("\ud800", info), ("", info), "\udfff", output_dir=tmp_path)
    assert episode.end == "terminated" and list(read_episodes(tmp_path)) == [episode]
    assert {turn.action for turn in episode.turns} <= set(info.get("choices", "x"))
