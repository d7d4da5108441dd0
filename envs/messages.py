"""Chat messages in the one form that the rest of turngym reads.

Whatever brings messages in (a task, an environment, an own loop, a data file) passes them through `normalised`. After
that, `content` is text, `tool_calls` is absent or a list of calls whose arguments are parsed, and no value is None.
"""

import json
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .contract import Message
from .support.values import as_text, is_gap, snapshot, to_json, without_arrays

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Where templates and APIs keep the reasoning of a reply."""

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "images", "image_url", "audio", "video")


def normalised(messages: Any) -> list[Message]:
    """A copy of `messages` in the usual form. What cannot be kept whole raises a `ValueError` that says why."""
    if getattr(messages, "dtype", None) == "object":  # as in a record of a data frame
        messages = list(messages)
    if not isinstance(messages, list | tuple):
        raise ValueError(f"messages must be a list, not {type(messages).__name__} {reprlib.repr(messages)}")
    result, names = [_message(message) for message in messages], {}
    for message in result:
        for call in message.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"]["name"]
        if "tool_call_id" in message and (name := names.get(str(message["tool_call_id"]))):
            message.setdefault("name", name)  # Some templates show a result under its tool's name.
    return result


def content_text(content: Any) -> str:
    """The text of a message's `content`: a string, None, or a list of text parts, each of which starts a line."""
    if isinstance(content, str) or content is None:
        return str(content or "")
    if not isinstance(content, list | tuple):
        raise ValueError(f"a message's `content` must be text or a list of text parts, not {type(content).__name__}")
    for part in content:
        if not isinstance(part, Mapping):
            raise ValueError(f"a message's `content` must be text or a list of text parts, not {reprlib.repr(content)}")
        kind = part.get("type") or next((key for key in _MEDIA if part.get(key) is not None), "text")
        if kind not in _TEXT_PARTS:
            raise ValueError(f"a message has a part of the type {kind!r}, and turngym reads only text")
        if not isinstance(part.get("text"), str):
            raise ValueError(f"a text part needs its `text`, and {reprlib.repr(part)} has none")
    return "\n".join(part["text"] for part in content)


def objects_in(value: Any, name: str) -> list[Mapping[str, Any]]:
    """A list of objects, from one or several, either of which may be JSON text, as tables often hold them."""
    value = from_json(value, name)
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    items = [from_json(item, name) for item in items]
    if not all(isinstance(item, Mapping) for item in items):
        raise ValueError(f"`{name}` must be a list of objects, not {reprlib.repr(value)}")
    return items


def from_json(value: Any, name: str) -> Any:
    """`value`, or if it is text, what it spells in JSON. Blank text is None."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"`{name}` is text, but not JSON: {error}") from None


def with_arguments_as_text(message: Message, ensure_ascii: bool = False) -> Message:
    """`message` with its calls' arguments as JSON text, which is how APIs and some templates take them."""
    calls = [
        call | {"function": call["function"] | {"arguments": as_text(call["function"]["arguments"], ensure_ascii)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _message(given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f"a message needs a `role` and `content`, unlike {reprlib.repr(given)}")
    if len(given) == 2 and type(given.get("content")) is str and given["role"] != "function":
        return dict(given)
    message = {key: snapshot(without_arrays(value)) for key, value in given.items() if not is_gap(value)}
    for key in _MEDIA:
        if (media := message.pop(key, None)) is not None and not (isinstance(media, list | str) and not media):
            raise ValueError(f"a message has `{key}`, and turngym reads only text")
    calls = objects_in(message.pop("tool_calls", None), "tool_calls")
    calls += objects_in(message.pop("function_call", None), "function_call")  # OpenAI's older form, as is the role
    message["role"] = "tool" if message["role"] == "function" else message["role"]
    if message["role"] == "tool" and "content" in given and _is_value(result := message.setdefault("content", "")):
        message["content"] = to_json(result, ensure_ascii=False)
    if not (calls or "content" in message):
        raise ValueError(f"a message needs a `role` and `content`, unlike {reprlib.repr(given)}")
    message["content"] = content_text(message.get("content"))
    return message | {"tool_calls": [_call(call) for call in calls]} if calls else message


def _is_value(result: Any) -> bool:
    """Whether a tool's result is a number, a record or a list of those, and so neither text nor a message's parts."""
    if isinstance(result, list):
        return bool(result) and all(isinstance(item, str) or _is_value(item) for item in result)
    is_record = isinstance(result, dict) and not result.keys() & {"type", "text", *_MEDIA}
    return is_record or isinstance(result, int | float)


def _call(given: Mapping[str, Any]) -> dict[str, Any]:
    """A call in OpenAI's form. Arguments that are not JSON stay text, since a model may have written them so."""
    function = from_json(given.get("function"), "function") or given
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call needs a `name`, unlike {reprlib.repr(given)}")
    keys = ("arguments", "parameters", "args", "input")
    arguments = next((function[key] for key in keys if function.get(key) is not None), None)
    with suppress(ValueError):
        arguments = from_json(arguments, "arguments")
    function = {"name": function["name"], "arguments": {} if arguments is None else arguments}
    return ({} if given.get("id") is None else {"id": given["id"]}) | {"type": "function", "function": function}
