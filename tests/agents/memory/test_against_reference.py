"""Sampler and scorer against memory written the slow, obvious way: stock forward passes, one for each insertion."""

import asyncio
import copy

import games
import pytest
import tiny
import torch

from turngym.agents import Request, load_agent
from turngym.agents.sampling.runner import PoolRunner
from turngym.interactions import InteractionConfig, InteractionManager
from turngym.rl import score
from turngym.rl.learner.scoring import Scorer

WORDS = ["Task", "more", "a", "b,", "c.", "d", "e,", "f"]
SIZES = {"prompt_latents_len": 3, "inference_latents_len": 2, "max_inference_aug_num": 2, "r": 4}


def remembering(family="llama", config=None, memory=None, **options):
    """An agent whose memory is far from its first weights, so that every one of them matters."""
    config = {"initializer_range": 0.2} | (config or {})
    agent = tiny.agent(family, tiny.tokenizer(WORDS), config, memory=SIZES | (memory or {}), **options)
    generator = torch.Generator().manual_seed(0)
    for weight in agent.memory.own().values():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return agent


def play(agent, info=None, groups=2, group_size=3, turns=3, **settings):
    manager = InteractionManager(agent, InteractionConfig(**{"max_response_length": 6} | settings))
    options = {"env_args": {"turns": turns, "info": info, "observation": "more"}, "seed": 0}
    return manager, manager.rollout(games.Chatter, groups=groups, group_size=group_size, **options)


def sequences_of(episodes):
    return [sequence for episode in episodes for sequence in episode.sequences]


def last_states(model, **inputs):
    return model(**inputs, output_hidden_states=True).hidden_states[-1][0]


def slow_logprobs(agent, sequence, temperature=1.0):
    weaver, table = agent.memory.weaver, agent.model.get_input_embeddings()
    inserted = {decision.at: decision.latents for decision in sequence.decisions if decision.inserted}
    inputs, before = table(torch.zeros(0, dtype=torch.long)), []
    for at, token in enumerate(sequence.tokens):
        if at in inserted:
            part = weaver.queries[inserted[at]]
            queries = part.scale * part.norm(part.vectors)
            states = last_states(weaver.lm.eval(), inputs_embeds=torch.cat([weaver.inward(inputs), queries])[None])
            inputs = torch.cat([inputs, weaver.outward(states[-len(queries) :])])
        before.append(len(inputs) - 1)
        inputs = torch.cat([inputs, table(torch.tensor([token]))])
    logits, picked = agent.model.eval()(inputs_embeds=inputs[None]).logits[0] / temperature, []
    for at in (at for at, sampled in enumerate(sequence.mask) if sampled):
        legal = list(sequence.legal.get(at, range(logits.shape[1])))
        picked.append(logits[before[at], sequence.tokens[at]] - logits[before[at], legal].logsumexp(0))
    return torch.stack(picked) if picked else torch.zeros(0)


def slow_decisions(agent, sequence, temperature):
    trigger = agent.memory.trigger
    states = last_states(trigger.lm.eval(), input_ids=torch.tensor([sequence.tokens]))
    logprobs = (trigger.head(states) / temperature).log_softmax(1)
    return torch.stack([logprobs[each.at - 1, int(each.inserted)] for each in sequence.decisions])


def recorded(sequences):
    return torch.tensor(
        [p for each in sequences for p, sampled in zip(each.logprobs, each.mask, strict=True) if sampled]
    )


def assert_same_gradients(agent, ours, slow):
    weights = [weight for weight in agent.memory.parameters() if weight.requires_grad]
    mix = torch.randn(len(ours), generator=torch.Generator().manual_seed(1))
    for got, expected in zip(*(torch.autograd.grad(side @ mix, weights) for side in (ours, slow)), strict=True):
        assert expected.norm() > 0 and (got - expected).norm() <= 1e-4 * expected.norm()


def assert_all_agree(agent, episodes, temperature=1.0, gradients=False, budget=None):
    sequences = sequences_of(episodes)
    ours = Scorer(agent, budget)(sequences, temperature).logprobs
    slow = torch.cat([slow_logprobs(agent, sequence, temperature) for sequence in sequences])
    for first, second in (ours, slow), (recorded(sequences), slow), (recorded(sequences), ours):
        torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    if gradients:
        assert_same_gradients(agent, ours, slow)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "granite"])
def test_sampler_and_scorer_match_the_slow_way_gradients_included(family):
    agent = remembering(family, {"attn_implementation": "eager"})
    _, episodes = play(agent, temperature=0.8, group_size=2)
    assert {each.latents for sequence in sequences_of(episodes) for each in sequence.decisions} == {
        "prompt",
        "inference",
    }
    assert_all_agree(agent, episodes, 0.8, gradients=True)


def test_a_sequence_over_the_token_budget_gets_the_same_gradients():
    agent = remembering()
    assert_all_agree(agent, play(agent, groups=1, group_size=2)[1], gradients=True, budget=4)


def test_a_weaver_and_a_trigger_may_be_other_models():
    words = tiny.tokenizer(WORDS)
    others = {"weaver_model": tiny.model("gpt2", words, n_embd=48), "trigger_model": tiny.model("qwen3", words)}
    agent = remembering(memory=others | {"trigger": True})
    assert_all_agree(agent, play(agent, trigger_do_sample=True, group_size=2)[1], gradients=True)


def test_the_triggers_decisions_match_the_slow_way_gradients_included():
    agent = remembering(memory={"train": "trigger"})
    _, episodes = play(agent, temperature=0.7, weaver_do_sample=True)
    assert {each.inserted for sequence in sequences_of(episodes) for each in sequence.decisions} == {False, True}
    actions = [*map(agent.trained_policy.actions, sequences_of(episodes))]
    ours = Scorer(agent, policy=agent.trained_policy)(actions, 0.7).logprobs
    slow = torch.cat([slow_decisions(agent, sequence, 0.7) for sequence in sequences_of(episodes)])
    torch.testing.assert_close(ours, slow, atol=1e-4, rtol=0)
    torch.testing.assert_close(recorded(actions), slow, atol=1e-4, rtol=0)
    assert_same_gradients(agent, ours, slow)
    assert_all_agree(agent, episodes, 0.7)


@pytest.mark.parametrize(
    ("info", "settings"),
    [
        ({"choices": ["a b, d", "a b, f c.", "a e, a"]}, {}),
        ({"choices": ["a", "d"], "choices_after": "f"}, {"max_response_length": 12}),
        ({"continue": True}, {}),
        (None, {"history_turns": 1}),
    ],
    ids=["forced tokens", "choices after a marker", "open replies", "sliding history"],
)
@pytest.mark.parametrize("trigger", [False, True])
def test_every_kind_of_turn_is_replayed_as_it_was_sampled(info, settings, trigger):
    agent = remembering(memory={"trigger": trigger})
    _, episodes = play(agent, info, group_size=2, trigger_do_sample=trigger, **settings)
    assert_all_agree(agent, episodes)
    for episode in episodes:  # one decision starts each reply, even where the reply goes on in a copy
        started = {(s.turns[d.at], d.at) for s in episode.sequences for d in s.decisions if d.latents == "prompt"}
        assert sorted(turn for turn, _ in started if turn >= 0) == [0, 1, 2]
        assert all(sequence.decisions for sequence in episode.sequences)
    if "choices_after" in (info or {}) and trigger:
        assert any(each.logprob is None for sequence in sequences_of(episodes) for each in sequence.decisions)


def test_a_small_pool_and_short_passes_change_no_reply(monkeypatch):
    def tokens(**options):
        agent = remembering(memory={"trigger": True}, **options)
        return [
            (s.tokens, [d.inserted for d in s.decisions]) for s in sequences_of(play(agent, trigger_do_sample=True)[1])
        ]

    expected = tokens()
    monkeypatch.setattr(PoolRunner, "max_tokens", 5)
    assert tokens(pool_tokens=90) == expected


def test_points_are_the_start_of_a_reply_and_its_first_delimiters():
    agent = remembering()
    manager, episodes = play(agent, max_response_length=12)
    data = manager.collate(episodes)
    width = data.batch["responses"].shape[1]
    delimiters = agent.tokenizer.convert_tokens_to_ids(["b,", "c.", "e,"])
    expected = torch.full((len(data), width), -100)
    for row, (tokens, turns) in enumerate(
        zip(data.batch["responses"], data.batch["turn_index"][:, -width:], strict=True)
    ):
        for turn in turns[turns >= 0].unique():
            first, *rest = (turns == turn).nonzero()[:, 0].tolist()
            expected[row, [first, *[at for at in rest if tokens[at - 1] in delimiters][:2]]] = 1
    assert torch.equal(data.batch["augmentation_mask"], expected)
    assert (expected == 1).sum() > 4 * len(episodes)
    torch.testing.assert_close(score(agent, data[[4, 1]]), data.batch["rollout_logprobs"][[4, 1]], atol=1e-4, rtol=0)


def test_data_without_decisions_gets_those_that_the_sampler_would_make():
    agent = remembering()
    sequences = sequences_of(play(agent)[1])
    bare = copy.deepcopy(sequences)
    for sequence in bare:
        sequence.decisions = []
    torch.testing.assert_close(Scorer(agent)(bare).logprobs, recorded(sequences), atol=1e-4, rtol=0)


def test_no_part_reads_a_token_twice(monkeypatch):
    agent, fed, forward = remembering(memory={"trigger": True}), {}, PoolRunner.forward

    def counting(runner, tokens, *rest):
        fed[runner] = fed.get(runner, 0) + len(tokens)
        return forward(runner, tokens, *rest)

    monkeypatch.setattr(PoolRunner, "forward", counting)
    agent.logit_mask = (torch.arange(len(agent.tokenizer)) < 4).expand(len(agent.tokenizer), -1)  # no control tokens
    episodes = play(agent, groups=1, group_size=1, turns=4, trigger_do_sample=True)[1]
    (sequence,) = sequences_of(episodes)
    inserted = [each for each in sequence.decisions if each.inserted]
    latents = [SIZES[f"{each.latents}_latents_len"] for each in inserted]
    assert len(inserted) > 2
    trigger, weaver, reasoner = fed.values()
    assert trigger == sequence.decisions[-1].at
    assert weaver == inserted[-1].at + sum(latents[:-1]) + sum(latents)
    assert reasoner == len(sequence.tokens) - 1 + sum(latents)


def test_one_episodes_insertion_holds_up_no_other(monkeypatch):
    agent, passes, forward = remembering(memory={"max_inference_aug_num": 0}), [], PoolRunner.forward
    monkeypatch.setattr(PoolRunner, "max_tokens", 8)
    monkeypatch.setattr(PoolRunner, "forward", lambda runner, *rest: passes.append(runner) or forward(runner, *rest))
    agent.logit_mask = (torch.arange(len(agent.tokenizer)) < 4).expand(len(agent.tokenizer), -1)
    short, long = (Request([{"role": "user", "content": "a " * count}], max_tokens=10) for count in (1, 200))

    async def both():
        await asyncio.gather(agent.reply(short), agent.reply(long))

    with agent:
        asyncio.run(both())
    weaver = passes[0]
    until_woven = passes[: len(passes) - passes[::-1].index(weaver)]
    # The short reply was written whole while the weaver read the long prompt.
    assert len(until_woven) - until_woven.count(weaver) >= 10


def test_the_three_parts_share_their_base_weights_and_leave_the_users_model_alone():
    words = tiny.tokenizer(WORDS)
    model = tiny.model("llama", words, hidden_size=128, intermediate_size=128, num_key_value_heads=4)
    names = [name for name, _ in model.named_modules()]
    agent = load_agent(model, words, dtype="float32", memory=SIZES | {"trigger": True})
    own, storage = set(agent.memory.own().values()), {weight.data_ptr() for weight in model.parameters()}
    for part in agent.model, agent.memory.weaver.lm, agent.memory.trigger.lm:
        assert {weight.data_ptr() for weight in part.parameters() if weight not in own} == storage
    assert all(weight.requires_grad for weight in model.parameters())
    assert [name for name, _ in model.named_modules()] == names
    for weight in own:
        weight.data += 0.02 * torch.randn_like(weight)
    assert_all_agree(agent, play(agent, groups=1, group_size=2)[1])  # wide enough for the sampler to pack its layers


def test_latents_count_against_the_models_positions():
    agent = remembering("gpt2", {"n_positions": 64})
    _, episodes = play(agent, turns=20, max_response_length=4)
    assert all(episode.end == "context_full" and len(episode.turns) > 1 for episode in episodes)
    assert_all_agree(agent, episodes)
