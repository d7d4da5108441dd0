"""Restricted replies, and what is drawn: `choices`, `choices_after`, `logit_mask`, temperature, top-p and top-k."""

from collections import Counter

import pytest
import tiny
import torch
from games import Recital
from speaking import chat_of, recite, speaker, turns_of

from turngym.agents import ScriptedAgent
from turngym.interactions import InteractionConfig, InteractionManager, token_rewards
from turngym.rl.learner.scoring import score

WORDS = list("abcdef")


@pytest.fixture(scope="module")
def agent():
    return tiny.agent("gpt2", config={"initializer_range": 0.1})


@pytest.fixture
def wordy():
    return tiny.agent("gpt2", tiny.tokenizer(WORDS), {"initializer_range": 0.2})


def play(agent, count, *steps, **config):
    manager = InteractionManager(agent, InteractionConfig(**config))
    return manager.rollout(Recital, group_size=count, seed=0, env_args={"steps": steps}, max_envs=64)


def assert_scores_as_sampled(agent, episodes):
    data = InteractionManager(agent).collate(episodes)
    torch.testing.assert_close(score(agent, data), data.batch["rollout_logprobs"], atol=1e-4, rtol=0)


def assert_drawn_from(counts, probabilities):
    total = sum(counts.values())
    assert counts.keys() <= {key for key, p in probabilities.items() if p}
    for key, p in probabilities.items():
        assert abs(counts[key] - total * p) <= 4.5 * (total * p * (1 - p)) ** 0.5 + 1, key


def test_choices_may_be_prefixes_repeated_or_empty_and_their_probabilities_sum_to_one(agent):
    choices = ["go", "go left", "go", "get", "", "<|im_end|>"]
    episodes = play(agent, 400, ("Task", {"choices": choices}), "End")
    chance = {e.turns[0].action: torch.tensor(sum(e.sequences[0].logprobs)).exp().item() for e in episodes}
    assert chance.keys() == set(choices) and sum(chance.values()) == pytest.approx(1, abs=1e-4)
    assert_drawn_from(Counter(episode.turns[0].action for episode in episodes), chance)
    assert {episode.turns[0].stop for episode in episodes} == {"choice"}
    assert all(episode.sequences[0].tokens.count(agent.chat.end_of_turn) == 2 for episode in episodes)


def test_forced_tokens_are_fed_and_not_trained_and_choices_are_not_shown():
    agent = speaker([])
    episode = recite(agent, ("Task", {"choices": ["go left", "go right"]}), "End", max_response_length=1)
    (sequence,), ((context, reply),) = episode.sequences, turns_of(episode)
    assert agent.chat.decode(reply) == "go right<|im_end|>" and "left" not in agent.chat.decode(context)
    assert sequence.mask[len(context) :] == [0, 0, 0, 1, 0, 0, 0, 0, 0]
    assert sequence.legal == {len(context) + 3: tuple(agent.chat.encode("lr"))}


def test_a_turn_without_a_sampled_token_pays_the_one_before_it_or_else_the_next():
    one, two = {"choices": ["only"]}, {"choices": ["a", "b"]}
    episode = recite(speaker([]), ("Task", one), ("On", two), ("On", one), ("On", two), "End")
    assert [reward for reward in token_rewards(episode)[0] if reward] == [1 + 2 + 3, 4]


def test_each_turn_has_its_own_choices_among_thousands(agent):
    first, second = ([f"{word} {number}" for number in range(5000)] for word in ("take", "drop"))
    episodes = play(agent, 8, ("Task", {"choices": first}), ("On", {"choices": second}), ("On", {"choices": ["x"]}), "")
    assert all(
        e.turns[0].action in first and e.turns[1].action in second and e.turns[2].action == "x" for e in episodes
    )
    assert len({episode.turns[0].action for episode in episodes}) > 4
    assert_scores_as_sampled(agent, episodes)


def test_an_agent_that_ignores_the_choices_fails_its_episode():
    episode = recite(ScriptedAgent(["a", "c"]), ("Task", {"choices": ["a"]}), ("On", {"choices": ["a", "b"]}), "End")
    assert episode.failed and "'c' is not one of the choices" in episode.error


@pytest.mark.parametrize(
    ("free", "config", "lead", "trained"),
    [
        ("Hm <a> more", {}, "Hm", "Hm <a>y"),
        ("Hm", {}, "Hm", "Hm<|im_end|>y"),
        ("Hmmmm", {"max_response_length": 2}, "Hm", "Hmy"),
    ],
)
def test_after_free_text_the_marker_is_written_or_fed_and_then_comes_the_pick(free, config, lead, trained):
    agent, offer = speaker([free]), {"choices": ["x", "y"], "choices_after": "<a>"}
    episode = recite(agent, ("Task", offer), ("On", offer), "End", **config)
    assert [(turn.action, turn.reasoning, turn.stop) for turn in episode.turns] == [("y", lead, "choice")] * 2
    assert episode.messages[1]["content"].replace(" ", "") == "Hm<a>y"
    tokens = [t for s in episode.sequences for t, mask in zip(s.tokens, s.mask, strict=True) if mask]
    assert agent.chat.decode(tokens) == trained * 2


@pytest.mark.parametrize("free", ["Hm\n</think>\n\nSo <a>", "Hm <a>"])
def test_a_pick_stays_in_the_history_of_a_model_that_reasons(free):
    chat, offer = chat_of("qwen3_5_think"), {"choices": ["x", "y"], "choices_after": "<a>"}
    episode = recite(speaker([free], chat), ("Task", offer), ("On", offer), "End")
    assert episode.turns[0].action == "y" and episode.turns[0].reasoning.startswith("Hm")
    assert "<a>y<|im_end|>" in chat.decode(turns_of(episode)[1][0])


def test_free_text_and_picks_score_as_they_were_sampled(wordy):
    offer = {"choices": ["a", "b c", "b d"], "choices_after": "f"}
    episodes = play(wordy, 24, ("a", offer), ("b", offer), "c", max_response_length=5)
    assert any(len(episode.sequences) > 1 for episode in episodes)  # some ended their turn before the marker
    assert_scores_as_sampled(wordy, episodes)


def test_a_logit_mask_forbids_pairs_in_sampling_and_in_scoring(wordy):
    size = len(wordy.tokenizer)
    wordy.logit_mask = torch.rand(size, size, generator=torch.Generator().manual_seed(0)) < 0.7
    wordy.logit_mask[:, wordy.chat.end_of_turn] = False
    episodes = play(wordy, 32, "a", "b", max_response_length=6)
    pairs = [
        (s.tokens[at - 1], s.tokens[at])
        for e in episodes
        for s in e.sequences
        for at in range(s.prompt_length, len(s.tokens))
    ]
    assert len(set(pairs)) > 5 and not any(wordy.logit_mask[pair] for pair in pairs)
    assert_scores_as_sampled(wordy, episodes)


@pytest.mark.parametrize("config", [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.6}, {"temperature": 0}])
def test_first_tokens_follow_the_distribution_whose_logprobs_are_recorded(wordy, config):
    wordy.model.generation_config.top_k = 1  # the model's own settings add only its end ids
    sequences = [episode.sequences[0] for episode in play(wordy, 600, "a b", "", max_response_length=1, **config)]
    logits = wordy.model.eval()(torch.tensor([sequences[0].tokens[:-1]])).logits[0, -1].detach()
    ranked, order = (logits / (config.get("temperature") or 1)).softmax(0).sort(descending=True)
    kept = config.get("top_k") or int((ranked.cumsum(0) < config.get("top_p", 2)).sum()) + 1
    expected = dict(zip(order.tolist(), (ranked[:kept] / ranked[:kept].sum()).tolist(), strict=False))
    greedy = config.get("temperature") == 0
    assert_drawn_from(Counter(s.tokens[-1] for s in sequences), {order[0].item(): 1} if greedy else expected)
    for sequence in sequences[:50]:
        assert torch.tensor(sequence.logprobs[-1]).exp().item() == pytest.approx(
            expected[sequence.tokens[-1]], abs=1e-4
        )
