"""The syntax of a template's tool calls, learned from how it writes a known one.

Parsing never raises and takes linear time. It ends at the first broken call, which is returned with its error.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from ...envs import ToolCall
from .arguments import Schema, Spelled

Calls = Iterator[tuple[str, Any, int]]
Reader = Callable[[str, re.Match[str], list[dict[str, Any]]], Calls]
"""From a reply, the head of a call and the tools, to the name, arguments and end of each call under that head."""

_DEEPEST = 64
_NAME = r'\s*([^\s<>\[\]{}()"]+)'
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_NEXT_OBJECT = re.compile(r"[\s,;]*(?=\{)")
_PYTHON_PART = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\b(?:true|false|null)\b(?!=)""", re.DOTALL)
_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_BROKEN = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)  # the last is how Python refuses deep code


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number in JSON")


# Not strict, since models put real line breaks in strings of code.
_JSON = json.JSONDecoder(strict=False, parse_constant=_refuse, parse_float=Spelled)


@dataclass(frozen=True)
class CallFormat:
    """Each call, or list of calls, begins with a match of `head`. One of five readers takes it from there."""

    head: re.Pattern[str]
    read: Reader
    opener: str = ""
    """A tag that comes before the first head and promises a call."""

    @classmethod
    def learn(cls, written: str, plain: str) -> CallFormat | None:
        """From what the model would write for the first sample call, and for a `plain` reply."""
        if not (found := re.fullmatch("(.*)Alpha(.*?)Bravo(.*?)Charlie(.*?)Delta.*?Echo(.*)", written, re.DOTALL)):
            return None
        before, to_key, to_value, between, after = found.groups()
        opener = next((tag for tag in _TAG.findall(before) if tag not in plain), "")
        if re.search(r'\{\s*"\w+":\s*"\Z', before):  # <tool_call>{"name": "f", "arguments": {"key": "value"}}
            bare = r'\A\s*+(?:<\|\w+\|>)?\s*+(?=\{\s*+"(?:name|type)".*"(?:parameters|arguments)")'
            head = re.escape(_TAG.findall(before)[-1]) + r"[\s\[]*" if opener else bare
            return cls(re.compile(head, re.DOTALL), _read_objects)
        tail = re.search(r"(<[^<]*|[^\s<]+)\Z", before.rstrip())
        head, closer = re.compile(_loose(tail[0] if tail else "") + _NAME), _TAG.search(after)
        if tail and to_key.endswith('{"'):  # [TOOL_CALLS]f[ARGS]{"key": "value"}
            return cls(head, _read_json_after_name, opener)
        if not (tail and closer):
            return None
        if to_key == "(" and opener:  # <calls>[f(key="value")]</calls>
            return cls(re.compile(re.escape(opener)), partial(_read_python, closer[0]))
        if to_key == "{" and _TAG.fullmatch(quote := to_value.removeprefix(":")):  # <call>f{key:<q>value<q>}</call>
            return cls(head, partial(_read_bare_keys, quote, _TAG.findall(after)[-1]), opener)
        if len(closers := _TAG.findall(after)) > 1 and closer[0] in between:  # <f><key>value</key></f>
            to_pair = between.partition(closer[0])[2].strip()
            to_value = re.sub("true|false", "(?P<text>true|false)", _loose(to_value)) + "\n?" * to_value.endswith("\n")
            pair = re.compile(rf'\s*{_loose(to_pair)}\s*+(?P<key>[^<>"\n]++){to_value}')
            after_name = re.compile(r"\s*" + _loose(to_key.strip().removesuffix(to_pair)))
            return cls(head, _pair_reader(after_name, pair, after[: closer.end()], closers[1]), opener)
        return None

    def parse(self, text: str, tools: list[dict[str, Any]], turn: int = 0) -> tuple[str, list[ToolCall]]:
        """The text before the calls, and the calls."""
        head, found = self.head.search(text), []
        said = text[: head.start()] if head else text
        said = said.partition(self.opener)[0] if self.opener else said
        try:
            if said != text and not head:
                raise ValueError("it names no tool")
            while head:
                end = head.end()
                for name, arguments, end in self.read(text, head, tools):  # noqa: B007
                    found.append((name, _checked(arguments, Schema.of(name, tools)), None))
                head = self.head.search(text, end)
        except _BROKEN as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError | MemoryError) else error
            found.append((head[1] if head and head.re.groups else "", {}, f"the tool call cannot be read: {cause}"))
        # Nine letters and digits, which is what Mistral's templates demand.
        return said, [ToolCall(f"c{turn % 10**4:04}{at:04}", *call) for at, call in enumerate(found)]


def _write_objects(functions: list[dict[str, Any]]) -> str:
    return "\n".join(f"<tool_call>\n{json.dumps(each, ensure_ascii=False)}\n</tool_call>" for each in functions)


def _write_python(functions: list[dict[str, Any]]) -> str:
    def call(name: str, arguments: Any) -> str:
        if isinstance(arguments, dict):
            values = {key: _as_python(json.dumps(value, ensure_ascii=False)) for key, value in arguments.items()}
            arguments = ", ".join(f"{key}={value}" for key, value in values.items())
        return f"{name}({arguments})"

    calls = ", ".join(call(each["name"], each["arguments"]) for each in functions)
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


CALLS_IN_CONTENT = {"<tool_call>": _write_objects, "<|tool_call_start|>": _write_python}
"""Some templates list tools, but leave calls in the content. How these are written is then known by their tag."""


def _loose(text: str) -> str:
    """A pattern for `text` with any white space in place of its own."""
    return r"\s*".join(re.escape(word) for word in text.split())


def _checked(arguments: Any, schema: Schema) -> dict[str, Any]:
    """The arguments as plain JSON values."""
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be an object")
    level = [arguments]
    for _ in range(_DEEPEST):  # so that nothing that later walks them can overflow the stack
        nested = (value for value in level if isinstance(value, dict | list | tuple))
        level = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
        if not level:  # no tool expects 1e999 or a surrogate
            return json.loads(json.dumps(schema.read(arguments), allow_nan=False, ensure_ascii=False).encode())
    raise RecursionError


def _up_to(closer: str, text: str, start: int) -> tuple[str, int]:
    """The text from `start` to the next `closer`, and where that ends."""
    if (end := text.find(closer, start)) < 0:
        raise ValueError(f"{closer} is missing")
    return text[start:end], end + len(closer)


def _read_objects(text: str, head: re.Match[str], tools: object) -> Calls:
    more: re.Match[str] | None = head
    while more:
        call, end = _JSON.raw_decode(text, more.end())
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError('it must be a JSON object with a "name"')
        keys = call.keys() - {"name", "id", "type"}
        key = next((key for key in ("arguments", "parameters", "args") if key in keys), None)
        if keys and key is None:
            raise ValueError('its arguments must be under "arguments"')
        arguments = {} if key is None or call[key] is None else call[key]
        yield call["name"], _JSON.decode(arguments) if isinstance(arguments, str) else arguments, end
        more = _NEXT_OBJECT.match(text, end)


def _read_json_after_name(text: str, head: re.Match[str], tools: object) -> Calls:
    gap, start = _up_to("{", text, head.end())
    if head.re.search(gap):
        raise ValueError("it has no arguments")
    yield head[1], *_JSON.raw_decode(text, start - 1)


def _as_python(code: str) -> str:
    """`code` with JSON's constants, and line breaks inside its strings, spelled as Python needs them."""
    return _PYTHON_PART.sub(lambda part: _CONSTANTS.get(part[0]) or part[0].replace("\n", "\\n"), code.strip())


def _parse_python(code: str) -> list[ast.expr | None]:
    """The expression of each statement, in which numbers with a point keep their spelling."""
    source = _as_python(code)
    tree, lines = ast.parse(source), source.encode().splitlines()
    for parent in ast.walk(tree):
        for node in () if isinstance(parent, ast.UnaryOp) else ast.iter_child_nodes(parent):
            if isinstance(node, ast.Constant) and type(node.value) is float:
                node.value = Spelled(lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode())
    return [line.value if isinstance(line, ast.Expr) else None for line in tree.body]


def _read_python(closer: str, text: str, head: re.Match[str], tools: object) -> Calls:
    code, end = _up_to(closer, text, head.end())
    lines = _parse_python(code)
    calls = [call for line in lines for call in (line.elts if isinstance(line, ast.List | ast.Tuple) else [line])]
    for call in calls or [None]:
        if not isinstance(call, ast.Call) or call.args or any(keyword.arg is None for keyword in call.keywords):
            raise ValueError("it must be written as name(key=value)")
        try:
            arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        except ValueError:
            raise ValueError("its arguments must be plain values") from None
        yield ast.unparse(call.func).replace(" - ", "-"), arguments, end


def _read_bare_keys(quote: str, closer: str, text: str, head: re.Match[str], tools: object) -> Calls:
    def as_json(word: re.Match[str]) -> str:
        return json.dumps(word[1].strip()) + ":" if word[2] else word[0].replace("None", "null")

    body, end = _up_to(closer, text, head.end())
    parts = body.split(quote)
    if len(parts) % 2 == 0:
        raise ValueError(f"a {quote} is missing")
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (re.sub(r"([^,:{}\[\]]+)(:?)", as_json, part) for part in parts[::2])
    yield head[1], _JSON.decode("".join(parts)), end


def _pair_reader(after_name: re.Pattern[str], pair: re.Pattern[str], after_value: str, closer: str) -> Reader:
    def read(text: str, head: re.Match[str], tools: list[dict[str, Any]]) -> Calls:
        schema = Schema.of(head[1], tools)  # Tags do not tell "1" from 1, but the tool's schema does.
        arguments, at = {}, (after_name.match(text, head.end()) or head).end()
        while key := pair.match(text, at):
            value, at = _up_to(after_value.strip(), text, key.end())
            value = value.removesuffix("\n") if after_value.startswith("\n") else value
            value = value[9:-3] if value.startswith("<![CDATA[") and value.endswith("]]>") else value
            is_text = key.groupdict().get("text") == "true" or schema.field(key["key"].strip()).is_text(value)
            arguments[key["key"].strip()] = value if is_text else _typed(value)
        gap, end = _up_to(closer, text, at)
        if gap.strip():
            raise ValueError(f"{gap.strip()[:40]!r} is not an argument")
        yield head[1], arguments, end

    return read


def _typed(value: str) -> Any:
    with suppress(*_BROKEN):
        return _JSON.decode(value)
    with suppress(*_BROKEN):
        if value.lstrip().startswith(("[", "{", "True", "False", "None")):
            (expression,) = _parse_python(value)
            json.dumps(literal := ast.literal_eval(expression or ""))  # a set stays text
            return literal
    return value
