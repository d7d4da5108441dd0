"""The tool-call parsers on what a model might really write, broken text included."""

import functools
import json
import random

import pytest
from speaking import chat_of

from turngym.agents.chat.replies import ReplyFormat

pytestmark = pytest.mark.filterwarnings("ignore:the chat template lists no tools", "ignore:.*invalid")

SCHEMAS = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"properties": SCHEMAS | {"any": {"anyOf": [True]}}}}}
]
GOOD = {
    "qwen2_5": '<tool_call>\n{"name": "f", "arguments": {"s": "a", "n": 1}}\n</tool_call>',
    "llama3_2": '{"name": "f", "parameters": {"s": "a", "n": 1}}',
    "mistral_medium_3_5": '[TOOL_CALLS]f[ARGS]{"s": "a", "n": 1}',
    "qwen3_coder": "<tool_call><function=f>\n<parameter=s>\na\n</parameter><parameter=n>\n1\n</parameter></function>",
    "glm4moe": "<tool_call>f<arg_key>s</arg_key><arg_value>a</arg_value><arg_key>n</arg_key><arg_value>1</arg_value>"
    "</tool_call>",
    "lfm2_2_5": "<|tool_call_start|>[f(s='a', n=1)]<|tool_call_end|>",
    "gemma4_v7": '<|tool_call>call:f{s:<|"|>a<|"|>,n:1}<tool_call|>',
}


strict = functools.partial(json.dumps, allow_nan=False, ensure_ascii=False)


def parser(name):
    calls = ReplyFormat(chat_of(name)).calls
    return lambda text: calls.parse(text, TOOLS)[1]


@pytest.mark.parametrize("name", GOOD)
def test_a_call_that_is_cut_short_is_never_read_as_another_call(name):
    parse, outcomes = parser(name), set()
    for end in range(len(GOOD[name]) + 1):
        calls = parse(GOOD[name][:end])
        outcomes.add("none" if not calls else "error" if calls[0].error else json.dumps(calls[0].arguments))
    assert outcomes == {"none", "error", '{"s": "a", "n": 1}'}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen2_5", '<tool_call>{"name":"f","arguments":{"s":"<tool_call>\n"}}', [{"s": "<tool_call>\n"}]),
        ("qwen2_5", '<tool_call>{"name":"f","arguments":"{\\"n\\": 1}"}</tool_call>', [{"n": 1}]),
        ("qwen2_5", '<tool_call>{"name":"f"}</tool_call><tool_call>{"name":</tool_call>', [{}, "error"]),
        ("qwen2_5", '<tool_call>{"name":"f","n":1}</tool_call>', ["error"]),
        ("qwen2_5", '<tool_call>{"name":"f","arguments":[]}</tool_call>', ["error"]),
        ("qwen2_5", '<tool_call>{"name":"f","arguments":{"n":NaN}}</tool_call>', ["error"]),
        ("qwen2_5", '<tool_call>{"name":"f","arguments":{"n":1e999}}</tool_call>', ["error"]),
        ("qwen2_5", '<tool_call>{"name":"f","arguments":{"s":"\\ud800"}}</tool_call>', ["error"]),
        ("qwen2_5", '{"name":"f","arguments":{}}', []),
        ("llama3_2", '{"name": "Ada", "age": 36}', []),
        ("llama3_2", '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', [{}]),
        ("mistral_medium_3_5", '[TOOL_CALLS]f[TOOL_CALLS]g[ARGS]{"n": 1}', ["error"]),
        ("qwen3_coder", "<function=f><parameter=s>\n 1\n\n</parameter></function>", [{"s": " 1\n"}]),
        (
            "qwen3_coder",
            "<function=f><parameter=o>1</parameter><parameter=any>1</parameter></function>",
            [{"o": "1", "any": 1}],
        ),
        ("qwen3_coder", "<function=f><parameter=o>None</parameter></function>", [{"o": None}]),
        ("qwen3_coder", "<function=f>n=1</function>", ["error"]),
        ("lfm2_2_5", "<|tool_call_start|>[f(s='true', n=[true])]<|tool_call_end|>", [{"s": "true", "n": [True]}]),
        ("lfm2_2_5", "<|tool_call_start|>[f(n=print(1))]<|tool_call_end|>", ["error"]),
        ("lfm2_2_5", "<|tool_call_start|>[f(1)]<|tool_call_end|>", ["error"]),
        ("gemma4_v7", '<|tool_call>call:f{s:<|"|>a:"None"<|"|>}<tool_call|>', [{"s": 'a:"None"'}]),
    ],
)
def test_what_is_read(name, text, expected):
    assert ["error" if call.error else call.arguments for call in parser(name)(text)] == expected


@pytest.mark.parametrize("name", GOOD)
def test_mangled_calls_never_raise_and_give_plain_json(name):
    parse, chance, good = parser(name), random.Random(name), GOOD[name]
    bits = [*"{}[]()<>\"',:=\\\n\0*-é", "\ud800", "9" * 5000, "[" * 3000, "null", "{1}", "b''", "1j", "e999"]
    bits += ["\\udc00", *GOOD.values()]
    broken = 0
    for _ in range(1500):
        text = good
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice([*bits, "", good[at // 2 : at]]) + text[at + chance.randrange(4) :]
        calls = parse(text)
        broken += any(call.error for call in calls)
        assert len({call.id for call in calls}) == len(calls)
        for call in calls:
            assert isinstance(call.name, str) and json.loads(strict(call.arguments).encode()) == call.arguments
            assert isinstance(call.arguments, dict)
    assert broken > 300


@pytest.mark.parametrize("name", GOOD)
def test_a_long_reply_that_repeats_itself_gives_at_most_one_error(name):
    """It takes under a second, and with quadratic work on any of these a minute."""
    parse, good = parser(name), GOOD[name]
    for cut in range(0, len(good), 5):
        for loop in (good[:cut], good[cut : cut + 12], " ", "a", "\\'", "[", '{"a":'):
            calls = parse(good[:cut] + loop * (100_000 // max(1, len(loop))) + good[-18:])
            assert sum(call.error is not None for call in calls) <= 1
