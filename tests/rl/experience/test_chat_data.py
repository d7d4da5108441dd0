"""Chat data teaches what it says, under the templates that trl ships and however it was stored."""

import json
import random
import re
from functools import partial

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from speaking import ALL_TEMPLATES, TEMPLATES, chat_of, recite, source_of, speaker, templates

from turngym.agents.chat.chat import Chat
from turngym.envs import UsageError
from turngym.rl.experience.data import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:the chat template lists no tools")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


user, assistant, system = (partial(said, role) for role in ("user", "assistant", "system"))


def tool(name, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


def call(name, number=0, **arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, content, number=0):
    return said("tool", content, name=name, tool_call_id=f"call0000{number}")


TOOLS = [tool("find", query="string", count="integer"), tool("pay", sums="array", exact="boolean")]
FIND, PAY = call("find", query="needle", count=3), call("pay", 1, sums=[5, 70], exact=True)
TALK = [
    system("Rules"),
    user("Question"),
    assistant("", tool_calls=[FIND]),
    result("find", "Found"),
    assistant("", tool_calls=[PAY]),
    result("pay", "Paid", 1),
    assistant("Finished"),
]


def read(chat, source, count=1, schema="sft"):
    """The tokens and masks of each sequence, for each episode."""
    episodes, _ = Dataset(source, schema, 0).read(0, count, speaker([], chat), 10**6)
    return [[(each.tokens, each.mask) for each in episode.sequences] for episode in episodes]


def texts(chat, row):
    """All that the model sees of a row, and what of that it learns."""
    (sequences,) = read(chat, [row])
    pairs = [pair for sequence in sequences for pair in zip(*sequence, strict=True)]
    return chat.decode([token for token, _ in pairs]), chat.decode([token for token, mask in pairs if mask])


@templates(ALL_TEMPLATES)
def test_a_conversation_with_tools_trains_the_same_tokens_from_any_format_or_is_refused(name, tmp_path):
    chat = chat_of(name)
    rows = [{"messages": TALK, "tools": TOOLS}, {"messages": [user("Hi"), assistant("Hello")]}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    table = datasets.Dataset.from_list(rows)
    sources = [tmp_path / "rows.jsonl", tmp_path / "rows.parquet", table, pd.DataFrame(rows), table.to_pandas()]
    sources += [pd.read_parquet(tmp_path / "rows.parquet"), list(table), table.to_pandas().to_dict("records")]
    try:
        seen, learned = texts(chat, rows[0])
    except UsageError:
        with pytest.raises(
            UsageError, match="no tool calls that can be read"
        ):  # so it could not play with tools either
            recite(speaker([], chat), ("Go", {"tools": TOOLS}), "End")
        for source in sources:
            with pytest.raises(UsageError, match="row 1: the chat template refuses it"):
                read(chat, source, 2)
        return
    assert all(word in learned for word in ("find", "needle", "pay", "70", "Finished"))
    assert all(word in seen and word not in learned for word in ("Rules", "Question", "Found", "Paid"))
    expected = read(chat, rows, 2)
    assert [read(chat, source, 2) == expected for source in sources] == [True] * len(sources)


@templates(TEMPLATES)
def test_each_part_of_a_random_conversation_is_shown_and_learned_or_the_row_is_refused(name):
    chat, chance = chat_of(name), random.Random(name)
    for _ in range(12):
        words = (f"word{number}x" for number in range(99))
        messages = [said(chance.choice(["system", "developer"]), next(words)) for _ in range(chance.randrange(3))]
        messages.append(user(next(words)))
        for _ in range(chance.randint(1, 3)):
            calls = [call("find", number, query=next(words)) for number in range(chance.choice([0, 0, 1, 1, 2]))]
            reply = assistant(next(words) if not calls or chance.random() < 0.3 else None, tool_calls=calls)
            if chance.random() < 0.3:
                reply[chance.choice(["reasoning_content", "thinking", "reasoning"])] = next(words)
            roles = chance.choice([["user"]] * 6 + [["system", "user"], ["user", "system"], ["tool"], ["human"], []])
            results = [result("find", next(words), number) for number in range(len(calls))]
            messages += [reply, *(results or [said(role, next(words)) for role in roles])]
        messages.append(assistant(next(words)))
        try:
            seen, learned = texts(chat, {"messages": messages, "tools": TOOLS[:1]})
        except UsageError as error:
            assert "row 1: the chat template" in str(error)
            continue
        for message in messages:
            for word in re.findall(r"word\d+x", str(message)):
                assert word in seen and (word in learned) == (message["role"] == "assistant"), (word, messages)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gptoss", "deepseekv3_v5", "smollm3"])
@pytest.mark.parametrize(
    "changes",
    [
        {2: assistant(None, tool_calls=json.dumps([FIND]))},
        {2: {"role": "assistant", "tool_calls": [json.dumps(FIND)]}},
        {2: assistant("", tool_calls=FIND["function"])},
        {2: assistant("", tool_calls=[{"function": {"name": "find", "arguments": '{"query":"needle","count":3.0}'}}])},
        {2: assistant("", function_call=FIND["function"]), 3: said("function", "Found", name="find")},
        {6: assistant("Finished", tool_calls=[])},
        {6: assistant("Finished", tool_calls="[]", reasoning_content="")},
        {0: said("developer", parts("Rules")), 3: result("find", parts("Found")), 6: assistant(parts("Finished"))},
    ],
)
def test_other_spellings_of_a_conversation_train_the_same_tokens(name, changes):
    messages = [changes.get(at, message) for at, message in enumerate(TALK)]
    rows = [
        {"messages": TALK, "tools": TOOLS},
        {"messages": messages, "tools": [json.dumps(each) for each in TOOLS]},
        {"messages": json.dumps(messages[1:]), "tools": json.dumps(TOOLS), "system": "Rules"},
    ]
    first, *others = (read(chat_of(name), [row]) for row in rows)
    assert others == [first, first]


@pytest.mark.parametrize(
    ("value", "text"), [(21, "21"), ({"city": "Köln"}, '{"city": "Köln"}'), ([{"n": 1}], '[{"n": 1}]'), (None, "")]
)
def test_a_result_that_is_a_value_is_shown_as_json(value, text):
    rows = [{"messages": [*TALK[:3], result("find", each), TALK[-1]], "tools": TOOLS} for each in (value, text)]
    assert read(chat_of("qwen2_5"), rows[:1]) == read(chat_of("qwen2_5"), rows[1:])


def test_functions_are_tools():
    rows = [{"messages": TALK, "tools": TOOLS}, {"messages": TALK, "functions": [each["function"] for each in TOOLS]}]
    assert read(chat_of("qwen2_5"), rows[:1]) == read(chat_of("qwen2_5"), rows[1:])


@pytest.mark.parametrize(
    ("name", "messages", "cause"),
    [
        ("qwen2_5", [said("human", "a"), assistant("b")], "message 2, whose role is 'human'"),
        ("phi3", [assistant("a"), said("tool", "b"), assistant("c")], "message 3, whose role is 'tool'"),
        ("smollm2", [assistant("", tool_calls=[FIND])], "tool call 1 of message 2"),
        ("gptoss", [assistant("", tool_calls=[FIND, PAY])], "tool call 2 of message 2"),
        ("llama3_1", [assistant("Looking.", tool_calls=[FIND])], "the text beside the tool calls of message 2"),
    ],
)
def test_a_row_that_the_template_would_shorten_is_refused_before_any_row_is_used(name, messages, cause):
    rows = [["a", "b"]] * 200 + [{"messages": [user("Go"), *messages]}]
    with pytest.raises(UsageError, match=f"row 201: .* leaves out {cause}"):
        read(chat_of(name), rows)


@pytest.mark.parametrize("name", ["smollm3", "lfm2"])
def test_calls_are_learned_in_the_content_where_the_template_leaves_them_there(name):
    chat, odd = chat_of(name), call("pay", sums=[None, "true", {"é": "<|im_end|>\n'"}], exact=False)
    learned = texts(chat, {"messages": [user("Go"), assistant("", tool_calls=[FIND, odd])], "tools": TOOLS})[1]
    calls = speaker([], chat).format.calls.parse(learned, TOOLS)[1]
    assert [{"name": each.name, "arguments": each.arguments} for each in calls] == [FIND["function"], odd["function"]]


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("glm4moe", "<|observation|>"),
        ("glm5", "<|observation|>"),
        ("gptoss", "<|call|>"),
        ("gemma4", "<|tool_response>"),
    ],
)
def test_a_call_ends_with_the_token_that_hands_over_to_the_tool_even_in_a_base_model(name, end):
    chat = Chat(chat_of(name).tokenizer)
    assert texts(chat, {"messages": TALK[:3], "tools": TOOLS})[1].endswith(end)
    assert chat.tokenizer.convert_tokens_to_ids(end) in chat.end_ids
    assert texts(chat, {"messages": TALK, "tools": TOOLS})[1].endswith("Finished" + chat.template.ending[1])


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "mistral_7b_v0_3", "phi3"])
def test_text_that_is_already_templated_is_learned_with_its_control_tokens(name):
    chat, talk = chat_of(name), [user("Go"), assistant("Yes")]
    ((tokens, mask),) = read(chat, [{"messages": talk}])[0]
    render = partial(chat.tokenizer.apply_chat_template, tokenize=False)
    whole, prompt = chat.decode(tokens), render(talk[:1], add_generation_prompt=True)
    for text in whole, whole + "\n", whole.removeprefix("<s>"), chat.decode(tokens[:-1]):
        assert read(chat, [{"text": text}]) == [[(tokens, [0] + [1] * (len(tokens) - 1))]]
    for completion in whole.removeprefix(prompt), chat.decode(tokens[:-1]).removeprefix(prompt):
        assert read(chat, [{"prompt": prompt, "completion": completion}]) == [[(tokens, mask)]]


def test_an_end_token_that_was_written_after_a_text_or_a_reply_is_learned_once():
    chat = Chat(tiny.tokenizer(template=source_of("qwen2_5")))
    assert read(chat, ["Yes<|im_end|>"]) == read(chat, ["Yes"])
    assert read(chat, [["Go", "Yes<|im_end|>\n"]]) == read(chat, [["Go", "Yes"]])
    assert "assistant\nYes" in texts(chat, {"prompt": "<|im_start|> is what?", "completion": "Yes"})[0]


def test_a_completion_goes_on_with_a_reply_that_its_prompt_began():
    row = {"prompt": [user("Go"), assistant("I will ")], "completion": [assistant("look.", tool_calls=[FIND])]}
    seen, learned = texts(chat_of("qwen2_5"), row)
    assert "I will look." in seen and re.fullmatch(r"look\.\s*<tool_call>.*needle.*<\|im_end\|>", learned, re.DOTALL)
