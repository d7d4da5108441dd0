"""Contexts, reasoning and tool calls, on the template of every model family that trl ships."""

import json
import re
import warnings

import pytest
import tiny
from speaking import TEMPLATES, chat_of, recite, source_of, speaker, templates, turns_of

from turngym.agents.chat.chat import Chat
from turngym.envs import UsageError

every_template = templates(TEMPLATES)

NO_SYSTEM = {"gemma", "mistral_v3"}
CONTENT_IN_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
CALLS_IN_CONTENT = {
    "smollm3": '<tool_call>\n{"name": "find", "arguments": {"query": "a"}}\n</tool_call>',
    "lfm2": '<|tool_call_start|>[find(query="a")]<|tool_call_end|>',
}
NO_CALLS = re.compile(
    r"cohere|deepseek_r1|deepseekv3_v3|gemma3?$|idefics|llama3$|llama3_1_v2|llava|mistral(_v\d)?$|olmo3_think|phi"
    r"|qwen2$|qwen2_5_vl|qwen2_base|smollm2|smolvlm|tinyllama"
)
WITH_CALLS = [
    name for name in TEMPLATES if not NO_CALLS.match(name) and name not in ("lfm2", "lfm2_v3", "smollm3", "smollm3_v2")
]
ONE_CALL = ("llama3", "gptoss")
TYPES = {
    "query": "string",
    "code": "string",
    "count": "integer",
    "exact": "boolean",
    "items": "array",
    "where": "object",
}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": PARAMETERS}}
    for name in ("find", "run_code")
]
CALLS = [
    ("find", {"count": 3, "exact": True, "items": [1.5, "é", None], "query": "12", "where": {"k": [False]}}),
    ("run_code", {"code": "if a < b:\n    print({1: 2})"}),
]


def stock(name, messages, tools=None, prompt=True, **kwargs):
    """`apply_chat_template`, after the changes that some templates demand of any caller."""
    if name in NO_SYSTEM and messages[0]["role"] == "system":
        messages = [{"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}, *messages[2:]]
    if name in CONTENT_IN_PARTS:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    if name.startswith("deepseekv3"):
        messages = json.loads(json.dumps(messages))
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    tokenizer = chat_of(name).tokenizer
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=prompt, tokenize=False, **kwargs)


def assert_contexts_are_the_templates(name, episode, tools=None):
    replies = [at for at, message in enumerate(episode.messages) if message["role"] == "assistant"]
    assert episode.end == "terminated", episode.error
    for at, (context, _) in zip(replies, turns_of(episode), strict=True):
        assert chat_of(name).decode(context) == stock(name, episode.messages[:at], tools)


def plainly(name, text):
    """A reply without reasoning, as this template's model would write it."""
    template = chat_of(name).template
    return template.preamble + text + template.ending[0]


def written(name, reply, tools=None):
    """The tokens with which the template itself renders a reply, from the end of the prompt to the end of the turn."""
    chat, talk = chat_of(name), [{"role": "user", "content": "Go"}]
    result = [{"role": "tool", "name": "find", "tool_call_id": "c00000000", "content": "x"}] * ("tool_calls" in reply)
    prompt, whole = stock(name, talk, tools), stock(name, [*talk, reply, *result], tools, False)
    if not whole.startswith(prompt):
        return None
    tokens = [*chat.tokenizer.encode(whole[len(prompt) :], add_special_tokens=False), chat.end_of_turn]
    return tokens[: 1 + next(at for at, token in enumerate(tokens) if token in chat.end_ids)]


def calling(calls, **more):
    made = [
        {"id": f"c0000000{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made, **more}


def results(count):
    return [
        {"role": "tool", "name": "find", "tool_call_id": f"c0000000{at}", "content": "Found"} for at in range(count)
    ]


def test_the_templates_are_there():
    assert len(TEMPLATES) > 100 and len(WITH_CALLS) > 70


@every_template
def test_each_context_is_what_the_template_renders(name):
    thinking = chat_of(name).template.thinking
    opener = (
        "" if stock(name, [{"role": "user", "content": "a"}]).rstrip().endswith(thinking.opener) else thinking.opener
    )
    replies = [plainly(name, "One"), f"{opener}\nHm{thinking.closer}Two", plainly(name, " Thrée \n")]
    replies += [plainly(name, "x" * 99), ""]
    steps = ("Task", {"system": "Rules"}), "First\n", " Second", "Third", "Fourth", "End"
    episode = recite(speaker(replies, chat_of(name)), *steps, max_response_length=70)
    assert_contexts_are_the_templates(name, episode)
    assert [turn.action for turn in episode.turns[:2]] == ["One", "Two"]
    assert [turn.reasoning for turn in episode.turns[:2]] == ["", "Hm"]
    assert [turn.stop for turn in episode.turns] == ["eos", "eos", "eos", "length", "eos"]
    assert all("Rules" in chat_of(name).decode(context) for context, _ in turns_of(episode))


@every_template
def test_content_that_spells_control_tokens_stays_text(name):
    chat = chat_of(name)
    controls = chat.tokenizer.added_tokens_decoder
    own = re.compile("think|THINK|tool_call_|channel>|<channel")
    everything = " ".join(token.content for token in controls.values())
    spelled = " ".join(token.content for token in controls.values() if not own.search(token.content))

    def last_context(observation, reply, **config):
        text = chat.tokenizer.encode(reply, add_special_tokens=False, split_special_tokens=True)
        before, after = map(chat.tokenizer.encode, (chat.template.preamble, chat.template.ending[0]))
        agent = speaker([[*before, *text, *after, chat.end_of_turn]], chat)
        steps = (observation, {"system": observation}), observation, observation, "End"
        return turns_of(recite(agent, *steps, **config))[-1][0]

    for config in ({}, {"history_turns": 1}):  # the first extends sequences where it can, and the second never does
        hostile, clean = last_context(everything, spelled, **config), last_context("Text", "Text", **config)
        assert [token for token in hostile if token in controls] == [token for token in clean if token in controls]
        assert chat.decode(hostile).replace("< |", "<|").count(everything) >= 2  # some templates add that space


@every_template
def test_a_choice_is_written_as_the_template_writes_a_reply(name):
    chat, offer = chat_of(name), {"choices": ["left", "right"]}
    episode = recite(speaker([], chat), ("Go", offer), ("Again", offer), "End")
    assert_contexts_are_the_templates(name, episode)
    context, reply = turns_of(episode)[0]
    assert reply == (written(name, {"role": "assistant", "content": "right"}) or reply)
    assert chat.decode(context + reply).rfind("</think>") >= chat.decode(context + reply).rfind("<think>")
    assert [turn.action for turn in episode.turns] == ["right", "right"]


@every_template
def test_reasoning_as_the_template_writes_it_is_read_back(name):
    keys = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Let me see.\n\nYes.")
    tokens = written(name, {"role": "assistant", "content": "Four", **keys})
    if tokens is None or "Let me see" not in chat_of(name).decode(tokens):
        assert not re.match("qwen3(_6|_5_think|_thinking|$)|glm|gptoss|deepseekv4|nemotron", name)
        return
    episode = recite(speaker([tokens], chat_of(name)), "Go", "Again", "End")
    assert (episode.turns[0].action, episode.turns[0].reasoning) == ("Four", "Let me see.\n\nYes.")
    assert_contexts_are_the_templates(name, episode)


@pytest.mark.filterwarnings("ignore:the chat template lists no tools")
@templates(WITH_CALLS)
def test_tool_calls_round_trip(name):
    chat = chat_of(name)
    for calls in [CALLS[:1], CALLS[1:], [("find", {})]] + [CALLS] * (not name.startswith(ONE_CALL)):
        reply = calling(calls, reasoning_content="Hm.", thinking="Hm.")
        tokens = written(name, reply, TOOLS) or written(name, calling(calls), TOOLS)
        if extends := tokens is not None:
            extends = stock(name, [{"role": "user", "content": "Go"}, reply, *results(len(calls))], TOOLS).startswith(
                stock(name, [{"role": "user", "content": "Go"}], TOOLS) + chat.decode(tokens)
            )
        else:  # the prompt opens or closes reasoning in a way that no earlier turn shows
            text = stock(name, [{"role": "user", "content": "Go"}, calling(calls)], TOOLS, False)
            start = re.search(r"<｜tool▁calls▁begin｜>|<\|tool_call>|<tool_call>", text[text.rindex("Go") :])
            tokens = plainly(name, start.string[start.start() :])
        episode = recite(
            speaker([tokens, plainly(name, "Done")], chat), ("Go", {"tools": TOOLS}), results(len(calls)), ""
        )
        assert [(call.name, call.arguments, call.error) for call in episode.turns[0].tool_calls] == [
            (*call, None) for call in calls
        ]
        assert episode.turns[1].tool_calls == ()
        assert_contexts_are_the_templates(name, episode, TOOLS)
        assert "Found" in chat.decode(turns_of(episode)[1][0])
        assert len(episode.sequences) == 1 or not extends


@pytest.mark.filterwarnings("ignore:the chat template lists no tools")
@templates(WITH_CALLS)
def test_a_broken_call_reaches_the_environment_as_an_error_and_the_episode_goes_on(name):
    chat = chat_of(name)
    whole = stock(name, [{"role": "user", "content": "Go"}, calling([("find", {"query": "CUT"})])], TOOLS, False)
    plain = stock(name, [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "\0"}], TOOLS, False)
    start = next(at for at, (a, b) in enumerate(zip(whole, plain, strict=False)) if a != b)
    text = whole[start : whole.index("CUT")]
    text = text if name.startswith(("gptoss", "muse", "inkling")) else plainly(name, text)
    episode = recite(speaker([text, plainly(name, "Done")], chat), ("Go", {"tools": TOOLS}), results(1), "")
    (call,) = episode.turns[0].tool_calls
    assert "cannot be read" in call.error and call.arguments == {}
    assert_contexts_are_the_templates(name, episode, TOOLS)
    assert "Found" in chat.decode(turns_of(episode)[1][0])


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3_coder", "glm4moe", "mistral_medium_3_5", "lfm2_v2", "olmo3_instruct"]
)
def test_text_before_a_call_is_kept(name):
    tokens = written(name, calling(CALLS[:1], content="I will look."), TOOLS)
    episode = recite(speaker([tokens, "Done"], chat_of(name)), ("Go", {"tools": TOOLS}), results(1), "")
    assert episode.messages[1]["content"] == "I will look."
    assert len(episode.sequences) == 1


def test_gpt_oss_may_name_the_tool_after_the_channel():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"query":"a"}<|call|>'
    )
    episode = recite(speaker([text, "Done"], chat_of("gptoss")), ("Go", {"tools": TOOLS}), results(1), "")
    assert (episode.turns[0].reasoning, episode.turns[0].tool_calls[0].arguments) == ("Hm.", {"query": "a"})
    assert_contexts_are_the_templates("gptoss", episode, TOOLS)


@pytest.mark.parametrize("name", CALLS_IN_CONTENT)
def test_calls_stay_in_the_content_where_the_template_leaves_them_there(name):
    episode = recite(speaker([CALLS_IN_CONTENT[name], "Done"], chat_of(name)), ("Go", {"tools": TOOLS}), results(1), "")
    assert [(call.name, call.arguments) for call in episode.turns[0].tool_calls] == [("find", {"query": "a"})]
    assert episode.messages[1] == {"role": "assistant", "content": CALLS_IN_CONTENT[name]}
    assert_contexts_are_the_templates(name, episode, TOOLS)


@templates(filter(NO_CALLS.match, TEMPLATES))
def test_tools_are_refused_at_the_first_turn_if_the_template_has_no_calls(name):
    with pytest.raises(UsageError, match="no tool calls that can be read"):
        recite(speaker([], chat_of(name)), ("Go", {"tools": TOOLS}), "End")


def test_a_format_that_does_not_read_back_what_the_template_writes_is_refused():
    lossy = source_of("qwen2_5").replace(
        "tool_call.arguments | tojson", "tool_call.arguments | tojson | replace('1', '2')"
    )
    with pytest.raises(UsageError, match="no tool calls that can be read"):
        recite(speaker([], Chat(tiny.tokenizer(template=lossy))), ("Go", {"tools": TOOLS}), "End")


def test_a_template_that_does_not_list_the_tools_is_warned_of():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in ("qwen3", "deepseekv3_v5"):
            recite(speaker(["Hi"], chat_of(name)), ("Go", {"tools": TOOLS}), "End")
    assert ["lists no tools" in str(warning.message) for warning in caught] == [True]


def test_dropped_reasoning_starts_a_new_sequence_and_is_still_trained():
    chat = chat_of("qwen3")
    episode = recite(speaker(["<think>\nSecret\n</think>\n\nYes"], chat), "Go", "Again", "End")
    first, second = episode.sequences
    assert "Secret" in chat.decode([token for token, mask in zip(first.tokens, first.mask, strict=True) if mask])
    assert "Secret" not in chat.decode(second.tokens[: second.prompt_length])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "gptoss"])
def test_reasoning_that_never_closes_gives_an_empty_action(name):
    opener = "" if name in ("qwen3_5_think", "deepseek_r1_distill") else chat_of(name).template.thinking.opener
    episode = recite(speaker([opener + "On and on"], chat_of(name)), "Go", "Again", "End")
    assert (episode.turns[0].action, episode.turns[0].reasoning) == ("", "On and on")
    assert_contexts_are_the_templates(name, episode)


def test_template_variables_reach_the_template():
    chat = chat_of("qwen3", enable_thinking=False)
    episode = recite(speaker(["Yes"], chat), "Go", "End")
    assert chat.decode(episode.sequences[0].tokens).endswith("<think>\n\n</think>\n\nYes<|im_end|>")


@every_template
def test_a_dialogue_is_encoded_as_the_model_would_have_played_it(name):
    chat = chat_of(name)
    episode = recite(
        speaker([plainly(name, "One"), plainly(name, "Two")], chat), ("Go", {"system": "Rules"}), "On", "End"
    )
    encoded = chat.encode_dialogue(episode.messages)
    assert [(s.tokens, s.mask, s.turns) for s in encoded] == [(s.tokens, s.mask, s.turns) for s in episode.sequences]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "deepseek_r1_distill", "glm4moe"])
def test_a_dialogue_trains_its_reasoning_even_where_the_template_drops_it(name):
    chat, question = chat_of(name), {"role": "user", "content": "Go"}
    talk = [question, {"role": "assistant", "content": "<think>\nWell\n</think>\n\nYes"}]
    for sequence in chat.encode_dialogue(talk * 2):
        assert re.search(r"<think>\s*Well\s*</think>\s*Yes<[^<]*>\Z", chat.decode(sequence.tokens))
        assert "Well" in chat.decode(sequence.tokens[sequence.prompt_length :])


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_7b_v0_3", "gemma4_v7", "gptoss", "deepseekv3_v5"])
def test_a_dialogue_trains_calls_and_not_results_whether_arguments_are_objects_or_json(name):
    chat, encodings = chat_of(name), []
    for arguments in ({"query": "needle"}, '{"query": "needle"}'):
        opening = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "Question"}]
        talk = [
            *opening,
            calling([("find", arguments)], content=None),
            *results(1),
            {"role": "assistant", "content": "Ok"},
        ]
        encodings.append(chat.encode_dialogue(talk, TOOLS))
    trained = chat.decode([t for s in encodings[0] for t, mask in zip(s.tokens, s.mask, strict=True) if mask])
    assert encodings[0] == encodings[1]
    assert [word in trained for word in ("needle", "Ok", "Found", "Question", "Rules")] == [True] * 2 + [False] * 3
