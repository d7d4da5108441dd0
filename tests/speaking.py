"""Agents that say exact tokens, and tokenizers for the chat templates that the trl package ships."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
from games import Recital

from turngym.agents.chat.chat import Chat
from turngym.agents.token_agent import TokenAgent
from turngym.interactions import InteractionConfig, InteractionManager

_FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
ALL_TEMPLATES = sorted(path.stem for path in _FOLDER.glob("*.jinja"))
TEMPLATES = [name for name in ALL_TEMPLATES if not name.endswith("_training")]
"""The models' own, without trl's variants of them."""
_QUICK = re.compile(
    "cohere2|deepseek_r1_distill|deepseekv3_v5|deepseekv4_1_flash|gemma|gemma4_v7|glm4moe|gptoss|inkling|lfm2_2_5"
    "|llama3_2|mistral_7b_v0_3|mistral_medium_3_5|olmo3_instruct|phi3|qwen2_5|qwen3|qwen3_5_think|qwen3_coder|smolvlm"
)

_CONTROL = re.compile(
    r"<[|｜][^<>\s{}']+>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:think|user|assistant)>|\[/?(?:INST|THINK|ARGS|TOOL_\w+)\]"
)
_ENDS = ["<|return|>", "<|call|>", "<|observation|>", "<|tool_response>", "<|im_end|>", "<|eom_id|>"]
"""Those that the models' own generation settings list besides the template's end of turn."""


def templates(names):
    """One template of each kind is tried in every run, and the rest with the slow tests."""
    marked = [pytest.param(name, marks=[] if _QUICK.fullmatch(name) else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("name", marked)


class Reciter:
    """A sampler that says a reply for each turn: tokens, or text in which control tokens count, and then the end."""

    def __init__(self, chat, replies):
        self.chat, self.replies = chat, replies

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    async def complete(self, generation):
        if generation.choices:
            while not generation.stop:
                generation.accept(generation.legal[-1], -1.0)
            return
        reply = self.replies[min(generation.request.turn, len(self.replies) - 1)]
        if isinstance(reply, str):
            reply = [*self.chat.tokenizer.encode(reply, add_special_tokens=False), self.chat.end_of_turn]
        for token in reply:
            if not generation.stop:
                generation.accept(token, -1.0)
        assert generation.stop


def speaker(replies, chat=None, max_context=None):
    chat = chat or Chat(tiny.tokenizer())
    return TokenAgent(chat, Reciter(chat, replies), max_context)


def recite(agent, *steps, **config):
    """The episode of `agent` against these observations."""
    room = {"max_prompt_length": 20000, "max_response_length": 2000}  # a token is a byte
    manager = InteractionManager(agent, InteractionConfig(**(room | config)))
    (episode,) = manager.rollout(Recital, env_args={"steps": steps}, seed=0)
    return episode


def turns_of(episode):
    """For each turn, the tokens of its context and those of its reply."""
    found = {}
    for sequence in episode.sequences:
        for turn in set(sequence.turns) - {-1}:
            start = sequence.turns.index(turn)
            found[turn] = sequence.tokens[:start], sequence.tokens[start : start + sequence.turns.count(turn)]
    return [found[turn] for turn in sorted(found)]


def source_of(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def chat_of(name, **kwargs):
    """A byte-level tokenizer with this template, in which every tag that looks like a control token is one."""
    source = source_of(name)
    tags = sorted(set(_CONTROL.findall(source + "<|tool_call_start|><|tool_call_end|>" * name.startswith("lfm2"))))
    tokenizer = tiny.tokenizer(template=source, specials=["<s>", "</s>", *tags])
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    ends = tokenizer.convert_tokens_to_ids([end for end in _ENDS if end in tags])
    return Chat(tokenizer, None, kwargs, ends)
