"""What a row of offline data says: an episode, a chat, a text or a preference pair, read without a tokenizer."""

import contextlib
import itertools
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ...agents.chat.arguments import Schema
from ...agents.chat.template import INSERT
from ...agents.types import Tools
from ...envs import Message
from ...envs.messages import from_json, normalised, objects_in
from ...envs.support.values import is_gap, without_arrays
from ...envs.tasks.files.columns import Columns
from ...interactions import Episode, Turn
from ...interactions.files import from_record

COLUMNS = Columns(
    question=("messages", "prompt", "text"),
    numbers=("reward",),
    others=("completion", "chosen", "rejected", "tools", "system"),
)
SHAPES = {
    "sft": "an episode, or has `messages`, `prompt` and `completion`, or `text`",
    "scored": "an episode, or has a `reward` and `messages`, `prompt` and `completion`, or `text`",
    "dpo": "a pair: `chosen` and `rejected`, with or without a `prompt`",
}


@dataclass
class Dialogue:
    messages: list[Message]
    learned: list[int]
    """Where the messages stand that the model is to write."""
    tools: Tools = None


@dataclass
class Example:
    """One row, or one side of a pair, before it is tokenised."""

    dialogues: list[Dialogue] = field(default_factory=list)
    """An episode has another for each time that its history was replaced."""
    text: str | None = None
    """In place of dialogues: a whole string to learn."""
    strings: tuple[str, str] | None = None
    """The prompt and completion, where both were bare strings, which a template may have rendered already."""
    episode: Episode | None = None
    """Where the row was an episode, whose tokens are used as they were sampled if the tokenizer is the same."""
    reward: float | None = 0.0

    @property
    def question(self) -> Any:
        """An episode's task, or else the user's first message, if there is one."""
        if self.episode and self.episode.task is not None:
            return self.episode.task
        return next((m["content"] for each in self.dialogues for m in each.messages if m["role"] == "user"), None)


def examples_of(row: Any, schema: str) -> list[Example]:
    """A row's example, or the two of a pair. A row of no known shape raises a built-in error that says why."""
    if isinstance(row, Mapping) and "format" in row and "sequences" in row:
        row = from_record(row)
    if isinstance(row, Episode) and schema != "dpo":
        return [Example([*_played(row)], episode=row, reward=row.reward if row.turns else None)]
    if isinstance(row, str | list | tuple):
        row = {"text" if isinstance(row, str) else "messages": row}
    if not isinstance(row, Mapping):
        raise TypeError(f"it is of the type {type(row).__name__}")
    row = {key: without_arrays(v) if hasattr(v, "tolist") else v for key, v in row.items() if not is_gap(v)}
    if schema == "dpo":
        prompt = None if _is_blank(row.get("prompt")) else row.get("prompt")
        return [_chat(row, prompt, reply) for reply in (_filled(row, "chosen"), row["rejected"])]
    if not _is_blank(row.get("messages", "")):
        example = _chat(row, None, _alternating(from_json(row["messages"], "messages")))
    elif "text" not in row or not _is_blank(row.get("prompt", "")):
        prompt = _filled(row, "prompt")
        example = _chat(row, prompt, _filled(row, "completion") if schema == "sft" else row["completion"])
    elif isinstance(row["text"], str) and row["text"]:
        example = Example(text=row["text"])
    else:
        raise ValueError("its `text` is empty, or is not text")
    if schema == "scored":
        example.reward = _reward(row["reward"])
    return [example]


def _is_blank(value: Any) -> bool:
    """As a table's empty cell is."""
    return isinstance(value, str) and not value.strip()


def _filled(row: Mapping[str, Any], column: str) -> Any:
    if _is_blank(row[column]):
        raise ValueError(f"its `{column}` is empty")
    return row[column]


def _reward(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(reward := float(value)):
            return reward
    raise ValueError(f"its reward is {value!r}, not a number such as 1200.5")


def _replies(messages: list[Message], start: int = 0) -> list[int]:
    return [at for at in range(start, len(messages)) if messages[at]["role"] == "assistant"]


def _played(episode: Episode) -> Iterator[Dialogue]:
    """The conversations in which an episode's agent wrote its replies."""
    log, tools = normalised(episode.messages), episode.info.get("tools")
    places = [turn.message for turn in episode.turns if turn.message is not None and turn.message < len(log)]
    places = places or _replies(log)[::-1][: len(episode.turns)][::-1]
    system = [{"role": "system", "content": episode.info["system"]}] if episode.info.get("system") else []
    for at, pairs in itertools.groupby(zip(places, episode.turns, strict=False), lambda pair: pair[0]):
        log[at]["content"] = _with_inserts_marked(log[at]["content"], [turn for _, turn in pairs])
    start, learned = 0, []
    for number, (turn, at) in enumerate(zip(episode.turns, places, strict=False), 1):
        learned += [at] if at not in learned else []  # A reply that was continued took several turns.
        if turn.info.get("replace_history") or number == len(places):
            lead = system if log[start]["role"] != "system" else []
            end = at + 1 if turn.info.get("replace_history") else len(log)
            yield Dialogue(lead + log[start:end], [place - start + len(lead) for place in learned], tools)
            start, learned, tools = end, [], turn.info.get("tools", tools)


def _with_inserts_marked(content: str, turns: list[Turn]) -> str:
    """A reply that took these `turns`, with `INSERT` before and after what the environment wrote between them."""
    pieces, start = [], 0
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        if not turn.info.get("continue") or (at := content.find(turn.action, start)) < 0:
            break
        end = at + len(turn.action)
        if following is None:
            return INSERT.join([*pieces, content[start:end], content[end:]])
        # The last action may also stand in the text before it, as an answer does in a search result.
        action = re.escape(following.action) + ("" if following.info.get("continue") else r"\Z")
        opening = rf"(?:<think>\s*)?{re.escape(following.reasoning)}" if following.reasoning else action
        if resumed := re.compile(opening).search(content, end):
            pieces += content[start:end], content[end : resumed.start()]
            start = resumed.start()
    return INSERT.join([*pieces, content[start:]])


def _chat(row: Mapping[str, Any], prompt: Any, reply: Any) -> Example:
    before, after = [] if prompt is None else _messages(prompt, "user"), _messages(reply, "assistant")
    # Many preference files repeat the prompt in both answers, and some with a system message before it.
    if after[: len(before)] == before:
        after = after[len(before) :]
    elif isinstance(prompt, str) and after and after[0]["role"] in ("system", "developer", "user"):
        before = []
    if row.get("system") and not any(each["role"] in ("system", "developer") for each in (before + after)[:1]):
        before = _messages(row["system"], "system") + before
    messages = normalised(before + after)  # As a whole, so that a result finds the name of its call.
    # A greeting that opens the conversation has no context to be learned in. `weight` is from OpenAI's format.
    learned = [at for at in _replies(messages, len(before) or 1) if messages[at].get("weight") != 0]
    if not learned:
        roles = ", ".join(dict.fromkeys(repr(message["role"]) for message in after))
        cause = "no message of the assistant's is there to learn" + f", only of {roles}" * bool(roles)
        raise ValueError("the assistant speaks first, with no prompt" if _replies(messages[:1]) else cause)
    calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
    older = objects_in(row.get("functions"), "functions") if calls else []  # OpenAI's older form of `tools`
    functions = [{"type": "function", "function": each} for each in older]
    tools = [_unpadded(tool) for tool in objects_in(row.get("tools"), "tools") + functions]
    for call in calls:
        call["arguments"] = _arguments(call, tools)
    strings = (prompt, reply) if isinstance(prompt, str) and isinstance(reply, str) else None
    return Example([Dialogue(messages, learned, tools or None)], strings=strings)


def _alternating(messages: Any) -> Any:
    """Messages, which may be given as strings that alternate between prompt and output."""
    if not isinstance(messages, list | tuple):
        raise ValueError("its `messages` is one value, not a list")
    if all(isinstance(item, str) for item in messages):
        return [{"role": who, "content": text} for who, text in zip(itertools.cycle(("user", "assistant")), messages)]
    return messages


def _messages(value: Any, role: str) -> list[Message]:
    """Messages from a string, a number, one message or several."""
    if isinstance(value, str | numbers.Real):
        return [{"role": role, "content": str(value)}]
    return normalised([value] if isinstance(value, Mapping) else value)


def _unpadded(schema: Any) -> Any:
    """A schema without the nulls that it keeps from a table, even once saved as JSON. Only two keywords may be null."""
    if isinstance(schema, Mapping):
        kept = {key: value for key, value in schema.items() if value is not None or key in ("default", "const")}
        return {key: value if key in ("default", "const") else _unpadded(value) for key, value in kept.items()}
    return [_unpadded(item) for item in schema] if isinstance(schema, list) else schema


def _arguments(function: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """A call's arguments without what a table takes over from other tools: their keys as nulls, and their floats."""
    if not isinstance(given := function["arguments"], Mapping):
        raise ValueError(f"the arguments of its call of {function['name']} are not a JSON object: {given!r:.80}")
    schema, arguments = Schema.of(function["name"], tools), {}
    for key, value in given.items():
        if isinstance(value, float) and value.is_integer() and schema.field(key).allows("integer"):
            value = int(value)
        if value is not None or schema.field(key) or not schema:
            arguments[key] = value
    return arguments
