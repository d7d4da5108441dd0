"""An agent behind an OpenAI-compatible chat API. Its episodes hold messages and no tokens."""

import json
from typing import Any

from ...envs import Action, Stop, ToolCall
from ...envs.http.chat_api import ChatApi, Completion, TooLongError
from ...envs.messages import with_arguments_as_text
from ..types import ContextFullError, Reply, Request, assistant_message, is_open

PREFIX = "openai:"


class ApiAgent:
    """Plays through a `ChatApi`, whose `options` are those from `base_url` to `extra_body`."""

    def __init__(self, name: str, *options: Any) -> None:
        self.name = name.removeprefix(PREFIX)
        self._api = ChatApi(self.name, *options, must_be_up=True)
        self.path = self._api.address

    async def reply(self, request: Request) -> Reply:
        try:
            return _read(await self._api.complete(_fields(request)), request)
        except TooLongError:
            raise ContextFullError from None


def is_api(model: Any) -> bool:
    return isinstance(model, str) and model.startswith(PREFIX)


def _fields(request: Request) -> dict[str, Any]:
    sampling, messages = request.sampling, [with_arguments_as_text(m, ensure_ascii=True) for m in request.messages]
    body: dict[str, Any] = {"messages": messages, "max_completion_tokens": request.max_tokens}
    body["seed"] = request.seed % 2**31
    # Defaults are left out, since reasoning models refuse these keys.
    for key, default in ("temperature", 1), ("top_p", 1), ("top_k", 0):
        if getattr(sampling, key) != default:
            body[key] = getattr(sampling, key)
    if request.tools:
        body["tools"] = [tool if "type" in tool else {"type": "function", "function": tool} for tool in request.tools]
    if request.choices:
        fields = {"reasoning": {"type": "string"}} if request.choices_after else {}
        fields |= {"choice": {"type": "string", "enum": list(dict.fromkeys(request.choices))}}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        form = {"name": "action", "strict": True, "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": form}
        body["max_completion_tokens"] += 32 + max(len(json.dumps(choice)) for choice in request.choices)
    if is_open(request.messages):
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return body


def _read(completion: Completion, request: Request) -> Reply:
    text = said = completion.text
    reasoning, calls = completion.reasoning, [_call(*call) for call in completion.calls]
    stop: Stop = "length" if completion.cut else "eos"
    if request.choices:
        try:
            picked = json.loads(text)
            text, reasoning, stop = str(picked["choice"]), str(picked.get("reasoning", reasoning)), "choice"
            said = reasoning + request.choices_after + text if request.choices_after else text
        except ValueError, LookupError, TypeError, RecursionError:
            if completion.cut:  # No choice was reached. Other text stands, and the player judges whether it is legal.
                text = ""
            else:
                stop = "choice"
    # Stop sequences are not sent: the API would drop the stop text, which belongs to the action.
    elif ends := [text.index(end) + len(end) for end in request.sampling.stop_sequences if end in text]:
        text = said = text[: min(ends)]
        stop = "stop_sequence"
    before = request.messages[-1]["content"] if is_open(request.messages) else ""
    action = Action(text, reasoning, stop, calls)
    action.usage = completion.usage
    return Reply(action, assistant_message(before + said, calls))


def _call(id: str, name: str, arguments: Any) -> ToolCall:
    if isinstance(arguments := arguments or {}, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            return ToolCall(id, name, error=f"the arguments are not JSON: {error}")
    if not isinstance(arguments, dict):
        return ToolCall(id, name, error="the arguments must be a JSON object")
    return ToolCall(id, name, arguments)
