"""What a turn leaves in tokens: sampled ids stay, masks record origin, and every turn says why it stopped."""

import random
from functools import cache

import pytest
import tiny
from speaking import recite, source_of, speaker, turns_of
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from turngym.agents.chat.chat import Chat
from turngym.envs import UsageError


def sentencepiece(legacy, template=None):
    """Llama 2's kind: a space is put before the text, and if `legacy` after each special token too."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    merges = [("▁", letter) for letter in "OTHa"]
    vocabulary = {piece: id for id, piece in enumerate([*pieces, *map("".join, merges)])}
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tags = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **tags)


@cache
def real(name):
    if name.startswith("sentencepiece"):
        return Chat(sentencepiece("legacy" in name, source_of("mistral") if "mistral" in name else None))
    return Chat(AutoTokenizer.from_pretrained(name), seq2seq="t5" in name)


SMOL, GPT2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2", "t5-small"
REAL = [SMOL, GPT2, T5, "sentencepiece", "sentencepiece mistral", "sentencepiece legacy mistral"]


def ids(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False)


def sampled(episode):
    return [t for s in episode.sequences for t, mask in zip(s.tokens, s.mask, strict=True) if mask]


def test_a_reply_sampled_as_two_tokens_stays_so_where_one_would_spell_it():
    chat = Chat(tiny.tokenizer(merges=[("a", "b")]))
    reply = [*ids(chat, "a"), *ids(chat, "b"), chat.end_of_turn]
    episode = recite(speaker([reply], chat), "ab", "ab", "End")
    assert len(ids(chat, "ab")) == 1 and episode.turns[0].action == "ab"
    assert sampled(episode) == reply * 2
    (first, _), (second, _) = turns_of(episode)
    assert second[: len(first) + 3] == first + reply


@pytest.mark.parametrize("name", [SMOL, "sentencepiece mistral", "sentencepiece legacy mistral"])
def test_real_tokenizers_give_the_very_tokens_of_apply_chat_template(name):
    chat = real(name)
    episode = recite(speaker(["One", "Two é"], chat), ("Task", {"system": "Rules"}), "a\nb", " c", "End")
    for turn, (context, _) in enumerate(turns_of(episode)):
        messages = episode.messages[: 2 + 2 * turn]
        assert context == chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert [turn.action for turn in episode.turns] == ["One", "Two é", "Two é"]
    assert len(episode.sequences) == 1


def test_white_space_that_an_end_token_takes_up_is_not_fed():
    tokenizer = tiny.tokenizer(template=tiny.CHATML.replace("<|im_end|>", "<|end|>"))
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True, special=True)])
    episode = recite(speaker(["One"], Chat(tokenizer)), "Task", "Next", "End")
    expected = tokenizer.apply_chat_template(episode.messages[:3], add_generation_prompt=True, return_dict=False)
    assert turns_of(episode)[1][0] == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [(GPT2, "Task: One<|endoftext|>Next:"), ("sentencepiece", "<s> Task: One</s>Next:"), (T5, "Task:One Next:</s>")],
)
def test_a_model_without_a_template_gets_plain_concatenation(name, expected):
    chat = real(name)
    reply = " One" if name == GPT2 else "One"
    episode = recite(speaker([reply], chat), "Task:", "Next:", "End")
    assert chat.decode(turns_of(episode)[1][0]) == expected
    assert len(episode.sequences) == (2 if name == T5 else 1)


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("history", [None, 1])
def test_content_is_never_control_with_real_tokenizers(name, history):
    chat = real(name)
    controls = set(chat.tokenizer.added_tokens_decoder) - {chat.tokenizer.unk_token_id} | chat.end_ids
    spelled = " and ".join(chat.decode([token]) for token in sorted(controls)[:8])

    def controls_seen(text):
        reply = [token for letter in text for token in ids(chat, letter)] + [chat.end_of_turn]
        episode = recite(speaker([reply], chat), (text, {"system": text}), text, text, "End", history_turns=history)
        return [token for token in turns_of(episode)[-1][0] if token in controls]

    assert controls_seen(spelled) == controls_seen("Text")


def test_a_role_marker_is_control_even_if_it_is_not_declared_special():
    tokenizer = tiny.tokenizer(template=tiny.CHATML.replace("<|im_start|>", "<Role>"))
    tokenizer.add_tokens(["<Role>", "<b>"])
    ((context, _),) = turns_of(recite(speaker(["Hi"], Chat(tokenizer)), "<Role>system <b>", "End"))
    assert [context.count(token) for token in tokenizer.convert_tokens_to_ids(["<Role>", "<b>"])] == [2, 1]


@pytest.mark.parametrize("name", [SMOL, "bytes"])
def test_any_tokens_and_any_observations_keep_ids_and_contexts(name):
    chat, chance = Chat(tiny.tokenizer()) if name == "bytes" else real(name), random.Random(0)
    parts = [
        "<|im_end|>",
        "<|im_",
        "end|>",
        "<|im_start|>",
        "\n",
        " ",
        "é",
        "🙂",
        "a",
        "<",
        "\0",
        "<think>",
        "</think>",
    ]
    free = [token for token in range(min(len(chat.tokenizer), 2000)) if token not in chat.end_ids]
    for _ in range(25):
        replies = [[*chance.choices(free, k=chance.randrange(9)), chat.end_of_turn] for _ in range(4)]
        steps = ["".join(chance.choices(parts, k=chance.randrange(7))) for _ in range(5)]
        episode = recite(speaker(replies, chat), *steps, max_response_length=6)
        assert [reply for _, reply in turns_of(episode)] == [reply[:6] for reply in replies]
        for turn, (context, _) in enumerate(turns_of(episode)):
            messages = episode.messages[: 1 + 2 * turn]
            expected = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            assert chat.decode(context) == expected


def test_text_that_is_not_unicode_is_shown_as_replacement_characters():
    agent = speaker(["Hi"])
    ((context, _),) = turns_of(recite(agent, "a\ud800b", "End"))
    assert "a\ufffdb" in agent.chat.decode(context)


def test_only_a_sampled_end_token_is_trained_even_when_it_is_also_the_padding():
    agent = speaker(["", "too long"])
    end = agent.chat.end_of_turn
    episode = recite(agent, "Task", "Next", "Next", "End", max_response_length=3)
    (sequence,) = episode.sequences
    assert agent.chat.pad_id == end
    ends = [mask for token, mask in zip(sequence.tokens, sequence.mask, strict=True) if token == end]
    assert ends == [0, 1, 0, 0, 0]  # the task, an empty reply, an observation, a cut reply, an observation
    assert [(turn.action, turn.stop) for turn in episode.turns] == [("", "eos"), ("too", "length"), ("too", "length")]
    assert sequence.mask[-1] == 1 and episode.messages[-1]["content"] == "End"


def test_every_end_id_of_the_model_ends_a_turn():
    tokenizer = tiny.tokenizer(specials=["<|other|>"])
    chat = Chat(tokenizer, end_ids=[tokenizer.convert_tokens_to_ids("<|other|>")])
    episode = recite(speaker(["a<|other|>b", "c<|im_end|>d"], chat), "Task", "Next", "End")
    assert [(turn.action, turn.stop) for turn in episode.turns] == [("a", "eos"), ("c", "eos")]
    assert chat.decode(sampled(episode)) == "a<|other|>c<|im_end|>"


@pytest.mark.parametrize(
    ("stop", "action", "written"),
    [("</a>y", "x</a>y", "x</a>yy"), ("é", "x</a>yyé", "x</a>yyé"), ("x<", "x<", "x<")],
)
def test_a_stop_sequence_may_end_inside_a_token_or_span_several(stop, action, written):
    chat = Chat(tiny.tokenizer(merges=[("y", "y")]))
    episode = recite(speaker(["x</a>yyéz"], chat), "Task", "Next", "End", stop_sequences=["never", stop])
    assert (episode.turns[0].action, episode.turns[0].stop) == (action, "stop_sequence")
    assert sampled(episode) == ids(chat, written) * 2
    assert len(episode.sequences) == 1


def test_a_stop_sequence_that_begins_in_the_prompt_does_not_count():
    assert recite(speaker(["ab"]), "Task", "End", stop_sequences=["\na"]).turns[0].stop == "eos"


@pytest.mark.parametrize("name", REAL)
def test_a_long_observation_is_cut_to_the_limit_with_a_mark(name):
    chat, long = real(name), "Many words, é. " * 20000
    episode = recite(speaker(["Hi"], chat), long[:300], long, "a", "End", max_obs_length=12)
    first, cut, short = (message["content"] for message in episode.messages[:5:2])
    assert (first, short) == (long[:300], "a")
    assert cut.startswith("Many") and cut.endswith("...") and 9 <= len(chat.encode(cut)) <= 12
    assert [turn.observation_cut for turn in episode.turns] == [True, False, False]


@pytest.mark.parametrize("template", ["{{ broken", "template.jinja", "{{ raise_exception('No.') }}"])
def test_a_template_that_cannot_render_a_conversation_is_refused_at_once(template):
    with pytest.raises(UsageError, match="cannot render a conversation"):
        Chat(tiny.tokenizer(), template)


def test_messages_that_the_template_refuses_stop_the_run_at_first_and_later_cost_the_episode():
    agent, twice = speaker(["Hi"], Chat(tiny.tokenizer(), source_of("gemma"))), [{"role": "user", "content": "a"}] * 2
    with pytest.raises(UsageError, match="must alternate"):
        recite(agent, twice, "End")
    assert "must alternate" in recite(agent, "Task", twice, "End").error
