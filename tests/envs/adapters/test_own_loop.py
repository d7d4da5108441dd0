import asyncio
import json
import random
import sys
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import tiny
import training
from speaking import chat_of, speaker, turns_of

from turngym.agents import ScriptedAgent
from turngym.agents.chat.chat import Chat
from turngym.envs import UsageError
from turngym.interactions import InteractionConfig, InteractionManager, read_episodes

EXAMPLE = f"{Path(__file__).parents[3]}/examples/own_loop.py:play"
ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
CALL = 'Let me add.\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'


def user(text):
    return {"role": "user", "content": text}


async def ask(client, *messages, **options):
    return (await client.chat.completions.create(model="any", messages=messages, **options)).choices[0].message


def rollout(play, agent=None, config=None, **options):
    manager = InteractionManager(agent or speaker(["one", "two", "three"]), InteractionConfig(**config or {}))
    return manager.rollout(play, seed=0, **options)


def played(play, agent=None, **config):
    (episode,) = rollout(play, agent, config)
    assert episode.error is None
    return episode


def test_a_growing_history_is_one_sequence_of_the_sampled_tokens():
    chat = Chat(tiny.tokenizer(merges=[("a", "b")]))
    apart = [*chat.tokenizer.convert_tokens_to_ids(["a", "b"]), chat.end_of_turn]

    async def play(client, task):
        first = await client.chat.completions.create(model="any", messages=[user("Hi")])
        assert first.usage.completion_tokens == 3 and first.choices[0].finish_reason == "stop"
        await ask(client, user("Hi"), first.choices[0].message, user([{"type": "text", "text": "More"}]))
        return 2

    episode = played(play, speaker([apart], chat))
    assert (episode.reward, episode.end, len(episode.sequences)) == (2, "terminated", 1)
    assert [message["content"] for message in episode.messages] == ["Hi", "ab", "More", "ab"]
    assert [reply for _, reply in turns_of(episode)] == [apart, apart]


@pytest.mark.parametrize("seed", range(5))
def test_each_reply_follows_exactly_its_request_however_histories_branch(seed):
    chance, asked, agent = random.Random(seed), [], speaker([f"reply {turn}" for turn in range(9)])
    sequences = 0

    async def play(client, task):
        nonlocal sequences
        histories = [[]]
        for turn in range(9):
            history = list(chance.choice([histories[-1], chance.choice(histories)]))
            if history and chance.random() < 0.2:
                history[-1] = {"role": "assistant", "content": "edited"}
            sequences += not history or history != histories[-1]
            asked.append([*history, user(f"question {turn}")])
            histories.append([*asked[-1], {"role": "assistant", "content": (await ask(client, *asked[-1])).content}])
        return 1.0

    episode = played(play, agent)
    assert [agent.chat.decode(context) for context, _ in turns_of(episode)] == [*map(agent.chat.template.render, asked)]
    assert len(episode.sequences) == sequences > 1
    assert [episode.messages[turn.message]["content"] for turn in episode.turns] == [f"reply {n}" for n in range(9)]


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_and_reasoning_reach_the_client_and_come_back_as_the_same_sequence(stream):
    async def play(client, task):
        if stream:
            options = {"tools": [ADD | {"function": ADD["function"] | {"strict": True}}]}
            async with client.chat.completions.stream(
                model="any", messages=[user("1+2?")], stream_options={"include_usage": True}, **options
            ) as events:
                completion = await events.get_final_completion()
        else:
            options = {"tools": [ADD]}
            completion = await client.chat.completions.create(model="any", messages=[user("1+2?")], **options)
        reply = completion.choices[0].message
        (call,) = reply.tool_calls
        assert (reply.content, reply.reasoning_content) == ("Let me add.", "Sums.")
        assert completion.choices[0].finish_reason == "tool_calls" and completion.usage.prompt_tokens > 100
        total = str(sum(json.loads(call.function.arguments).values()))
        result = {"role": "tool", "tool_call_id": call.id, "content": total}
        return float((await ask(client, user("1+2?"), reply, result, **options)).content == "3")

    agent = speaker([f"<think>\nSums.\n</think>\n\n{CALL}", "<think>\nSo.\n</think>\n\n3"], chat_of("qwen3"))
    episode = played(play, agent)
    assert episode.reward == 1 and len(episode.sequences) == 1
    assert "<tool_response>\n3\n</tool_response>" in agent.chat.decode(episode.sequences[0].tokens)


def test_each_request_has_its_own_tools():
    async def play(client, task):
        await ask(client, user("A"))
        await ask(client, user("B"), tools=[ADD])
        await ask(client, user("C"), tools=[ADD], tool_choice="none")
        return 0

    agent = speaker(["ok"], chat_of("qwen2_5"))
    assert ["Adds." in agent.chat.decode(seen) for seen, _ in turns_of(played(play, agent))] == [False, True, False]


def test_a_call_that_cannot_be_parsed_is_given_as_text():
    async def play(client, task):
        reply = await ask(client, user("A"), tools=[ADD])
        return float(reply.tool_calls is None and "{oops" in reply.content)

    assert played(play, speaker(["<tool_call>\n{oops\n</tool_call>"], chat_of("qwen2_5"))).reward == 1


def test_stop_and_max_tokens_end_sampling():
    async def play(client, task):
        reply = await ask(client, user("A"), stop="END", temperature=0.1)
        cut = await client.chat.completions.create(model="any", messages=[user("A"), reply, user("B")], max_tokens=2)
        return {"reward": 0, "got": [reply.content, cut.choices[0].message.content, cut.choices[0].finish_reason]}

    agent = speaker(["go END and on"])
    episode = played(play, agent)
    assert episode.turns[-1].info["got"] == ["go ", "go", "length"] and episode.temperature == 1
    assert [agent.chat.decode(reply) for _, reply in turns_of(episode)] == ["go END", "go"]
    assert "END" not in agent.chat.decode(turns_of(episode)[1][0])


def test_requests_at_once_are_each_answered_and_episodes_stay_apart():
    async def play(client, task):
        replies = await asyncio.gather(*(ask(client, user(f"{task['n']} {part}")) for part in "abc"))
        return float([reply.content for reply in replies] == [f"{task['n']} {part}" for part in "abc"])

    echo = ScriptedAgent(lambda request: request.messages[-1]["content"])
    episodes = rollout(play, echo, {"batch_size": 5}, groups=6, group_size=2, tasks=[{"n": n} for n in range(6)])
    assert [(episode.reward, len(episode.turns)) for episode in episodes] == [(1, 3)] * 12


@pytest.mark.parametrize("isolation", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_a_plain_function_gets_a_blocking_client_the_seed_and_env_args(isolation):
    def play(client, task, seed, bonus):
        with client:
            reply = client.chat.completions.create(model="any", messages=[user(str(seed))])
        return bonus * (reply.choices[0].message.content == "one")

    options = {"env_args": {"bonus": 3}, "env_isolation": isolation}
    episodes = rollout(play, None, {"batch_size": 1}, groups=2, group_size=2, **options)
    assert [(each.reward, each.messages[0]["content"]) for each in episodes] == [(3, str(e.seed)) for e in episodes]


@pytest.mark.parametrize("config, end", [({"max_turns": 2}, "max_turns"), ({"max_prompt_length": 60}, "context_full")])
@pytest.mark.parametrize("catches", [False, True])
def test_a_budget_is_an_error_that_the_loop_may_catch(config, end, catches):
    async def play(client, task):
        messages = []
        try:
            while True:
                messages += [user("on"), await ask(client, *messages, user("on"))]
        except openai.BadRequestError as error:
            if catches:
                return {"reward": -1.0, "success": True}
            raise RuntimeError("wrapped by a framework") from error

    episode = played(play, **config)
    assert (episode.end, episode.reward, episode.priced) == (end, -1 if catches else 0, catches)
    assert episode.success is (True if catches else None)


@pytest.mark.parametrize(
    "fault, cause",
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(3), "SystemExit"),
        (lambda: None, "reward of None"),
        (lambda: {"reward": float("nan")}, "reward of nan"),
    ],
)
def test_a_loop_that_fails_costs_its_episode(fault, cause):
    async def play(client, task):
        await ask(client, user("A"))
        return fault() if task["bad"] else 1.0

    episodes = sorted(rollout(play, groups=2, tasks=[{"bad": False}, {"bad": True}]), key=lambda each: each.failed)
    assert [episode.reward for episode in episodes] == [1, None] and cause in episodes[1].error


def test_a_loop_that_hangs_is_cancelled_and_its_address_closed():
    seen = []

    async def play(client, task):
        try:
            await ask(client, user("A"))
            await asyncio.sleep(1000)
        finally:
            seen.append(client.base_url.port)

    assert rollout(play, None, {"env_timeout": 0.2})[0].end == "timeout"
    assert seen[0] not in [each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"]


def test_a_loop_that_never_asks_or_has_the_wrong_signature_is_told_so():
    async def idle(client, task):
        return 1.0

    async def short(client):
        return 1.0

    assert "without a request" in rollout(idle)[0].error
    with pytest.raises(UsageError, match=r"play\(client, task"):
        rollout(short)


def test_bad_requests_are_refused_with_their_cause_and_are_no_turns():
    image = user([{"type": "image_url", "image_url": {"url": "data:,"}}])
    bad = {
        "only text": {"messages": [image]},
        "has `images`": {"messages": [user("Look.") | {"images": ["AAAA"]}]},
        "n: ": {"n": 2},
        "messages: ": {"messages": []},
        "choices: ": {"choices": []},
        "schema is not enforced": {"response_format": {"type": "json_schema"}},
    }

    async def play(client, task):
        url, good = f"{client.base_url}chat/completions", {"messages": [user("A")]}
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            for cause, change in bad.items():
                answer = await http.post(url, json=good | change)
                assert answer.status_code == 400 and cause in answer.json()["error"]["message"]
            assert (await http.post(url, content="{", headers={"content-type": "application/json"})).status_code == 400
            assert (await http.post(url, json=good, headers={"host": "example.invalid"})).status_code == 403
            assert (await http.post(url.replace("episodes/", "episodes/0"), json=good)).status_code == 410
            assert (await http.post(f"{client.base_url}responses", json=good)).status_code == 404
            return float((await http.post(url, json=good)).status_code == 200)

    episode = played(play)
    assert episode.reward == 1 and len(episode.turns) == 1


def test_a_pydantic_ai_agent_takes_a_training_step_with_ratio_one(tmp_path):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(instructions="Use the tool.")

    @agent.tool_plain
    def add(a: int, b: int) -> int:
        return a + b

    async def play(client, task):
        result = await agent.run("1+2?", model=OpenAIChatModel("policy", provider=OpenAIProvider(openai_client=client)))
        return float(result.output == "3")

    # A tiny model is first shown the call, so that it makes one. It answers 3 or 4 with equal chance.
    tokenizer = tiny.tokenizer(template=TOOL_TEMPLATE)
    tokenizer.add_tokens(["<tool_call>", '{"name": "add", "arguments": {"a": 1, "b": 2}}', "</tool_call>"])
    call = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    shown = [e for last in "34" for e in rollout(play, speaker([call, last], Chat(tokenizer)))]
    assert [episode.reward for episode in shown] == [1, 0]
    settings = {"tokenizer": tokenizer, "interaction": {"max_response_length": 6, "max_turns": 3}, "groups": 1}
    lesson = {"algorithm": "sft", "env": None, "data": shown, "group_size": 2, "optimizer": {"lr": 1e-2}}
    taught = training.trainer(tmp_path / "sft", steps=60, **lesson, **settings)
    taught.learn()

    trainer = training.trainer(tmp_path / "rl", model=taught.agent.model, env=play, steps=1, group_size=12, **settings)
    before = training.weights(trainer)
    (stats,) = trainer.learn()
    won = next(episode for episode in read_episodes(tmp_path / "rl") if episode.reward)
    assert [message["role"] for message in won.messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert len(won.sequences) == 1 and stats["groups/mixed"] == 1
    assert stats["logprob_gap"] < 1e-5 and not training.weights(trainer).equal(before)


TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_the_example_is_won_by_bisection():
    def bisect(request):
        hints = [message["content"] for message in request.messages[2::2]]
        return str(4 + sum((2 >> at) * (1 if hint == "Higher." else -1) for at, hint in enumerate(hints)))

    assert all(episode.success for episode in rollout(EXAMPLE, ScriptedAgent(bisect), groups=8))


@pytest.mark.slow
def test_the_example_learns_its_game(tmp_path):
    words = "1 2 3 4 5 6 7 Guess my number, from to 7. Higher. Lower."
    training.trainer(
        tmp_path,
        shape={"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1},
        tokenizer=tiny.tokenizer(words.split(), template=None),
        env=EXAMPLE,
        steps=30,
        groups=16,
        eval_interval=30,
        eval={"groups": 256},
        algorithm={"name": "grpo", "entropy_coef": 0.05, "epochs": 3},
    ).learn()
    before, after = (line["success/mean"] for line in training.lines(tmp_path / "evaluations.jsonl"))
    print(f"wins: {before:.1%}, then {after:.1%}")
    assert before < 0.45 and after > 0.65
