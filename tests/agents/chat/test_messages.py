"""What an environment says reaches the model or is refused, and what the model says reaches the environment clean."""

import random
from enum import Enum

import pytest
from speaking import TEMPLATES, chat_of, recite, speaker, templates, turns_of

from turngym.agents import Request
from turngym.agents.chat.replies import ReplyFormat
from turngym.envs import ToolEnv, UsageError

CALL = {"id": "call00000", "function": {"name": "find", "arguments": '{"query": "needle"}'}}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def last_context(name, *steps):
    chat = chat_of(name)
    episode = recite(speaker([chat.template.preamble + "Ok"], chat), *steps, "End")
    assert episode.end == "terminated", episode.error
    return chat.decode(turns_of(episode)[-1][0])


@templates(TEMPLATES)
def test_instructions_are_shown_wherever_they_stand(name):
    opening = [said("developer", "One"), said("system", "Two"), said("user", [{"type": "text", "text": "Three"}])]
    context = last_context(name, opening, [said("system", "Four"), said("user", "Five")], [said("developer", "Six")])
    assert [context.count(word) for word in ("Two", "Three", "Four", "Five", "Six")] == [1] * 5 and "One" in context


@pytest.mark.parametrize("turn", [0, 1])
def test_a_role_that_the_template_drops_is_refused_by_name(turn):
    with pytest.raises(UsageError, match=r"leaves out message .*, whose role is 'observation'"):
        last_context("qwen3", *["Go"] * turn, [said("observation", "1"), said("user", "1")])


def test_calls_in_a_prompt_are_shown_or_refused():
    shots = [said("user", "Go"), said("assistant", None, tool_calls=[CALL]), said("tool", "Found")]
    assert '<tool_call>\n{"name": "find", "arguments": {"query": "needle"}}' in last_context("smollm3", shots)
    with pytest.raises(UsageError, match="leaves out tool call 1 of message 2"):
        last_context("smollm2", shots)


@pytest.mark.parametrize(
    "message",
    [
        said("user", [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": "data:,"}}]),
        said("user", [{"type": "image", "text": "a caption"}]),
        said("user", [{"image": b"bytes"}]),
        said("user", "Look", images=["cat.png"]),
    ],
)
def test_an_image_in_a_message_is_refused(message):
    with pytest.raises(UsageError, match=r"image.*reads only text"):
        last_context("qwen3_vl", [message])


NEXT = "<|end|><|start|>assistant"
THOUGHT, REMARK = "<|channel|>analysis<|message|>Hm.", "<|channel|>commentary<|message|>Wait."
FINAL = "<|channel|>final<|message|>42"


@pytest.mark.parametrize(
    ("name", "text", "action", "reasoning"),
    [
        ("gptoss", NEXT.join([THOUGHT, THOUGHT, FINAL]), "42", "Hm.\n\nHm."),
        ("gptoss", NEXT.join([THOUGHT, REMARK, FINAL]), "42", "Hm.\n\nWait."),
        ("gptoss", NEXT.join([THOUGHT, REMARK]), "Wait.", "Hm."),
        ("gptoss", "<|channel|>final <|constrain|>json<|message|>42<|end|>", "42", ""),
        ("gptoss", f"{THOUGHT}<|end|>{FINAL}", "42", "Hm."),
        ("gptoss", THOUGHT + FINAL, "42", "Hm."),
        ("gptoss", f"{FINAL}<|end|><|start|>user<|message|>More", "42", "More"),
        (
            "muse_spark",
            "<|eom|><|start|>assistant".join([" to=self<|message|>Hm."] * 2 + [" to=user<|message|>42"]),
            "42",
            "Hm.\n\nHm.",
        ),
        (
            "inkling",
            "<|end_message|><|message_model|>".join(
                ["<|content_thinking|>Hm."] * 2 + ["<|content_text|>42<|end_message|>"]
            ),
            "42",
            "Hm.\n\nHm.",
        ),
    ],
)
def test_the_action_is_the_text_of_the_final_channel(name, text, action, reasoning):
    turn = recite(speaker([text], chat_of(name)), "Go", "Again", "End").turns[0]
    assert (turn.action, turn.reasoning) == (action, reasoning)


def test_an_answer_that_only_spells_a_header_keeps_it():
    chat = chat_of("gptoss")
    tokens = chat.tokenizer.encode(FINAL) + chat.tokenizer.encode(NEXT + FINAL, split_special_tokens=True)
    assert recite(speaker([[*tokens, chat.end_of_turn]], chat), "Go", "End").turns[0].action == "42" + NEXT + FINAL


def test_no_header_reaches_the_action_wherever_a_reply_is_cut():
    chat, chance = chat_of("gptoss"), random.Random(0)
    parts = [
        THOUGHT,
        REMARK,
        FINAL,
        " to=python<|channel|>analysis code<|message|>1",
        "<|channel|>final json<|message|>7",
    ]
    for _ in range(60):
        tokens = chat.tokenizer.encode(NEXT.join(chance.choices(parts, k=3)))
        turn = recite(
            speaker([[*tokens, chat.end_of_turn]], chat),
            "Go",
            "End",
            max_response_length=chance.randint(1, len(tokens)),
        ).turns[0]
        assert set(turn.action + turn.reasoning) <= set("Hm.Wait4217\n "), chat.decode(tokens)


def test_commentary_before_a_call_is_what_was_said():
    call = '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"query":"a"}'
    request = Request([said("user", "Go")], tools=[{"type": "function", "function": {"name": "find"}}])
    action, _ = ReplyFormat(chat_of("gptoss")).parse(NEXT.join([THOUGHT, REMARK, call]), "eos", request, "")
    assert (action.said, action.reasoning, action.tool_calls[0].arguments) == ("Wait.", "Hm.", {"query": "a"})


class Release(Enum):
    NEWER = "1.10"
    ODD = "true"


def install(release: Release | None, name: str, others: list[str], price: float) -> str:
    return "Installed."


PAIRS = {"release": "1.10", "name": "2.50", "others": "[3.10]", "price": "4.50"}
OBJECT = "{" + ", ".join(f'"{key}": {value}' for key, value in PAIRS.items()) + "}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3_coder",
            "<function=install>" + "".join(f"<parameter={k}>{v}</parameter>" for k, v in PAIRS.items()) + "</function>",
        ),
        ("qwen2_5", f'<tool_call>{{"name": "install", "arguments": {OBJECT}}}</tool_call>'),
        ("mistral_medium_3_5", f"[TOOL_CALLS]install[ARGS]{OBJECT}"),
        ("gemma4_v7", "<|tool_call>call:install" + OBJECT.replace('"', "") + "<tool_call|>"),
        ("lfm2_2_5", "<|tool_call_start|>[install(" + ",\n".join(map("=".join, PAIRS.items())) + ")]<|tool_call_end|>"),
    ],
)
def test_a_text_argument_that_looks_like_a_number_keeps_its_spelling(name, text):
    tools = ToolEnv([install]).reset(options={"task": "Go"})[1]["tools"]
    (call,) = ReplyFormat(chat_of(name)).calls.parse(text, tools)[1]
    assert call.arguments == {"release": "1.10", "name": "2.50", "others": ["3.10"], "price": 4.5}
    assert type(call.arguments["price"]) is float
