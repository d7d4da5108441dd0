"""The syntax of a template's tool calls, learned from how it writes two known ones. Parsing never raises."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..envs import ToolCall
from .types import common_length

SAMPLE_CALLS = [
    ToolCall("sample001", "Alpha", {"Bravo": "Charlie", "Delta": "Echo"}),
    ToolCall("sample002", "Foxtrot", {"Bravo": "Charlie", "Delta": "Echo"}),
]
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": key} for key in ("Bravo", "Delta")},
}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": call.name, "description": "A sample.", "parameters": _PARAMETERS}}
    for call in SAMPLE_CALLS
]

_DEEPEST = 64
_JSON = json.JSONDecoder(strict=False)  # models put real line breaks in strings of code
_TAG = re.compile(r"<[^<>]*>|\[[A-Z_]+\]|\S+")


def _loose(text: str) -> str:
    """A pattern for `text` with any white space in place of its own."""
    return r"\s*".join(re.escape(word) for word in text.split())


def _common_end(first: str, second: str) -> str:
    return first[len(first) - common_length(first[::-1], second[::-1]) :]


def _read_json(text: str, start: int = 0) -> tuple[Any, int]:
    try:
        value, end = _JSON.raw_decode(text, start)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    level = [value]
    for _ in range(_DEEPEST):
        level = [x for v in level if isinstance(v, dict | list) for x in (v.values() if isinstance(v, dict) else v)]
    if level:
        raise ValueError("nested too deeply")
    return value, end


@dataclass(frozen=True)
class CallFormat:
    """One of three shapes: a JSON object that holds the name, a name and then JSON, or a name and then tagged pairs."""

    start: str
    """What begins the calls of a reply; empty if they are bare JSON."""
    several: bool
    as_text: bool
    """Whether the template wants arguments as a JSON string."""
    head: re.Pattern[str] | None = None
    """Matches a call up to its name, unless the name is inside the JSON."""
    pair: re.Pattern[str] | None = None

    @classmethod
    def learn(cls, one: str, two: str, as_text: bool) -> "CallFormat | None":
        """From what the model would write for the first sample call and for both."""
        found = re.fullmatch("(.*?)Alpha(.*?)Bravo(.*?)Charlie(.*?)Delta(.*?)Echo(.*)", one, re.DOTALL)
        if not found:
            return None
        opener, to_key, to_value, between, _, closer = found.groups()
        several = "Foxtrot" in two
        if to_key.endswith('{"') and "{" in opener and opener.endswith('"'):
            return cls(opener[: opener.index("{")].strip().removesuffix("[").strip(), several, as_text)
        if not (start := _TAG.search(opener)):
            return None
        own = _common_end(opener, two.partition("Foxtrot")[0]) if several else opener  # without the list's opening
        own = own[own.index("<") :] if "<" in own else own
        head = re.compile(_loose(own) + r"\s*([\w.-]+)")
        if to_key.endswith('{"'):
            return cls(start[0], several, as_text, head)
        after_value, before_key = between[: common_length(between, closer)], _common_end(between, to_key)
        if ">" in after_value:
            after_value = after_value[: after_value.rindex(">") + 1]
            before_key = between[len(after_value) :]
        if not after_value.strip():
            return None
        before_value = re.sub("true|false", r"\\w+", _loose(to_value)) + (r"\n?" if to_value.endswith("\n") else "")
        value = r"(.*?)\n?" if after_value.startswith("\n") else "(.*?)"
        pattern = rf"{_loose(before_key)}\s*([\w.-]+){before_value}{value}{_loose(after_value)}"
        return cls(start[0], several, as_text, head, re.compile(pattern, re.DOTALL)) if "<" in between else None

    def parse(self, text: str, tools: list[dict[str, Any]], turn: int) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and the calls."""
        bare = None if self.start else re.match(r'\s*(<\|\w+\|>)?\s*(?=\{\s*"(name|type)")', text)
        said, marked, rest = text.partition(self.start) if self.start else ("", "", text[bare.end() :] if bare else "")
        if not (marked or bare):
            return text, []
        if self.head is None:
            chunks = rest.split(self.start) if self.start else [rest]
            found = [call for chunk in chunks for call in self._objects(chunk)]
        else:
            _, *parts = self.head.split(marked + rest)
            found = [self._arguments(name, body, tools) for name, body in zip(parts[::2], parts[1::2], strict=True)]
        found = found or [("", {}, "the tool call names no tool")]
        # Nine letters and digits, which is what Mistral's templates demand.
        return said, [ToolCall(f"c{turn % 10**4:04}{at:04}", *call) for at, call in enumerate(found)]

    @staticmethod
    def _objects(chunk: str) -> list[tuple[str, dict[str, Any], str | None]]:
        calls, at = [], chunk.find("{")
        while True:
            try:
                call, end = _read_json(chunk, max(at, 0))
                name = call.get("name", call.get("tool_name")) if isinstance(call, dict) else None
                if not isinstance(name, str):
                    raise ValueError('it needs a "name"')
                arguments = call.get("arguments", call.get("parameters")) or {}
                arguments = _read_json(arguments)[0] if isinstance(arguments, str) else arguments
                if not isinstance(arguments, dict):
                    raise ValueError("its arguments must be an object")
            except ValueError as error:
                return [*calls, ("", {}, f"the tool call is not valid JSON for a call: {error}")]
            calls.append((name, arguments, None))
            if not (more := re.compile(r"[\s,;]*\{").match(chunk, end)):
                return calls
            at = more.end() - 1

    def _arguments(self, name: str, body: str, tools: list[dict[str, Any]]) -> tuple[str, dict[str, Any], str | None]:
        if self.pair is None:
            try:
                return name, _read_json(body, body.index("{"))[0], None
            except ValueError as error:
                return name, {}, f"the arguments are not a valid JSON object: {error}"
        functions = (tool.get("function", tool) for tool in tools)
        schema = next((f.get("parameters") or {} for f in functions if f.get("name") == name), {}).get("properties", {})
        arguments = dict(self.pair.findall(body))
        for key, value in arguments.items():  # the tags do not tell "1" from 1; the schema does
            if schema.get(key, {}).get("type") != "string":
                with suppress(ValueError):
                    typed, end = _read_json(plain := {"True": "true", "False": "false"}.get(value, value.strip()))
                    arguments[key] = typed if end == len(plain) else value
        return name, arguments, None
