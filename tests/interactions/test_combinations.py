"""The keys of `info` and the budgets, combined at random: what holds for each of them holds for any mix."""

import json
import random

import pytest
import tiny
import torch
from games import Recital
from speaking import Reciter, chat_of

from turngym.agents.chat.chat import Chat
from turngym.agents.chat.template import unmarked
from turngym.agents.token_agent import TokenAgent
from turngym.interactions import InteractionConfig, InteractionManager, token_rewards
from turngym.interactions.files import from_record, to_line
from turngym.rl import score

TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
WORDS = ["go", " on", "\n", "é", "<a>", "</q>", "<think>\nhm\n</think>\n\n", CALL, "<tool_call>{"]
STEERING = {
    "choices": ["a", "ab", "", "<|im_end|>"],
    "choices_after": "<a>",
    "continue": True,
    "replace_history": True,
    "max_tokens": 7,
    "stop_sequences": ["</q>"],
}


def random_game(chance, has_tools):
    """The steps of a `Recital`, and the settings to play it with."""

    def step():
        text = chance.choice(["Look.", "", " a <|im_end|> b", "word " * 9])
        seen = chance.choice([text, text, [{"role": "tool" if has_tools else "user", "content": text}]])
        return seen, {key: value for key, value in STEERING.items() if chance.random() < 0.3}

    first = step()[1] | {"system": chance.choice(["Be brief.", None]), "tools": TOOLS if has_tools else None}
    return [("Task", first), *(step() for _ in range(5))], InteractionConfig(
        history_turns=chance.choice([None, None, 0, 1, 2]),
        max_obs_length=chance.choice([None, 8]),
        max_prompt_length=chance.choice([2000, 2000, 150 + 550 * has_tools]),
        max_response_length=chance.choice([5, 80]),
        max_turns=chance.choice([3, 9]),
        temperature=chance.choice([0.7, 1.0]),
    )


class Watching(Reciter):
    """Holds each context to the template, before it says its reply."""

    async def complete(self, generation):
        request, turns = generation.request, generation.sequence.turns
        start = turns.index(request.turn) if request.turn in turns else len(turns)
        seen = self.chat.decode(generation.tokens[:start]).removeprefix("<|im_end|>")  # it stands for an empty context
        assert seen == unmarked(self.chat.template.render(request.messages, request.tools)).removeprefix("<|im_end|>")
        await super().complete(generation)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "gemma3", "llama3_2", None])
def test_every_context_is_the_templates_and_every_reward_lands_on_a_sampled_token(template):
    chat = chat_of(template) if template else Chat(tiny.tokenizer(template=None))
    for seed in range(25):
        chance = random.Random(f"{template} {seed}")
        steps, config = random_game(chance, template in ("qwen2_5", "qwen3") and chance.random() < 0.5)
        replies = ["".join(chance.choices(WORDS, k=chance.randrange(4))) for _ in steps]
        agent = TokenAgent(chat, Watching(chat, replies))
        (episode,) = InteractionManager(agent, config).rollout(Recital, env_args={"steps": steps})
        assert not episode.failed, (seed, episode.error)
        for turn, (_, info) in zip(episode.turns, steps, strict=False):
            assert turn.action in info.get("choices", [turn.action])
            assert episode.messages[turn.message]["role"] == "assistant"
        for sequence in episode.sequences:
            assert len(sequence.tokens) <= config.max_prompt_length and sequence.turns[-1] >= 0
        assert sum(map(sum, token_rewards(episode))) == episode.reward
        assert from_record(json.loads(to_line(episode))) == episode


def test_the_scorer_agrees_with_the_sampler():
    agent = tiny.agent("gpt2", chat_of("qwen3").tokenizer, {"n_positions": 2048})
    for seed in range(8):
        steps, config = random_game(random.Random(seed), has_tools=seed % 4 == 0)
        manager = InteractionManager(agent, config.model_copy(update={"max_response_length": 5}))
        data = manager.collate(manager.rollout(Recital, group_size=2, seed=seed, env_args={"steps": steps}))
        with torch.no_grad():
            assert torch.allclose(score(agent, data), data.batch["rollout_logprobs"], atol=1e-4)
