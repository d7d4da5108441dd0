"""A sampler's recurrent states, through any order of arrivals, forks, endings and evictions."""

import random

import families
import pytest
import tiny
import torch

from turngym.agents import load_agent
from turngym.agents.sampling.scheduler import Scheduler


@pytest.fixture(scope="module")
def agent():
    return load_agent(families.model("Qwen3-Next", tiny.tokenizer()), tiny.tokenizer(), dtype="float32")


def scheduler_of(agent, slots, states, most_tokens=1024):
    """Also gives the number of tokens in each pass."""
    runner, passes = agent.kernels.runner(agent.network(frozen=True), slots), []
    runner.max_tokens, forward = most_tokens, runner.forward
    runner.forward = lambda tokens, *rest: passes.append(len(tokens)) or forward(tokens, *rest)
    return Scheduler(runner, most_states=states), passes


@pytest.mark.parametrize(
    ("slots", "states", "most_tokens"), [(500, 100, 1024), (70, 4, 1024), (500, 9, 7), (70, 100, 16)]
)
@torch.inference_mode()
def test_every_hidden_state_is_that_of_the_sequence_alone(agent, slots, states, most_tokens):
    (scheduler, _), chance = scheduler_of(agent, slots, states, most_tokens), random.Random(slots + states)
    live, checked = [], 0
    for _ in range(80):
        if len(live) < 7 and chance.random() < 0.5:
            other = chance.choice(live)[0] if live else [1, 2, 3]
            live.append(
                (other[: chance.choice([len(other), chance.randint(1, len(other))])], scheduler.cache.new_path())
            )
        some = [each for each in live if chance.random() < 0.8]
        if not some:
            continue
        hidden, ready = scheduler.read([tokens for tokens, _ in some], [path for _, path in some])
        for state, index in zip(hidden, ready, strict=True):
            tokens = some[index][0]
            if chance.random() < 0.3:
                expected = agent.model.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0, -1]
                torch.testing.assert_close(state, expected, atol=1e-4, rtol=1e-4)
                checked += 1
            tokens += chance.choices([4, 5], k=chance.choice([1, 1, 1, 6]))
        live = [each for each in live if len(each[0]) < 50 and chance.random() < 0.97]
    assert checked > 10 and scheduler.states.pool.size <= states


@torch.inference_mode()
def test_a_group_computes_each_token_once_and_holds_about_a_state_for_each_episode(agent):
    scheduler, passes = scheduler_of(agent, 5000, 1000)
    contexts = [[*range(10, 40), 50 + group] for group in range(2) for _ in range(4)]
    paths = [scheduler.cache.new_path() for _ in contexts]
    for step in range(40):
        scheduler.read(contexts, paths)
        for index, context in enumerate(contexts):
            context.append(7 if step < 20 else index)  # They agree at first, as a confident policy does.
    assert sum(passes) == 32 + 2 * 20 + 8 * 19
    assert scheduler.states.pool.size <= 12
