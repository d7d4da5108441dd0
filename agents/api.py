"""An agent behind an OpenAI-compatible chat API. Its episodes hold messages and no tokens.

The key is read from the environment for each request, is kept nowhere, and is taken out of every error.
"""

import asyncio
import email.utils
import json
import os
import random
import re
import time
import weakref
from contextlib import suppress
from typing import Any

import httpx

from ..envs import Action, EnvError, Message, Stop, ToolCall, UsageError, plain_json
from .connections import checked_address, client_options
from .types import ContextFullError, Reply, Request, assistant_message, is_open

PREFIX = "openai:"
_OPENAI = "https://api.openai.com/v1"
_ATTEMPTS = 6
_LONGEST_WAIT = 600
"""Seconds, for an answer or between attempts."""
_TOO_LONG = re.compile(r"context[ _](length|window|size)", re.IGNORECASE)


class ApiAgent:
    """Plays through `base_url`, with at most `max_requests` requests at a time."""

    def __init__(self, name: str, base_url: str | None, api_key_env: str | None, max_requests: int) -> None:
        self.name, self.max_requests = name.removeprefix(PREFIX), max_requests
        self.path = checked_address(base_url or _OPENAI, "base_url")
        # OpenAI's key goes to OpenAI only.
        self._key_name = api_key_env or ("OPENAI_API_KEY" if self.path == _OPENAI else None)
        if self._key_name and not self._key:
            # Someone who put the key itself there must not see it printed.
            shown = self._key_name if re.fullmatch("[A-Z][A-Z0-9_]*", self._key_name) else "that api_key_env names"
            raise UsageError(f"{name} needs an API key in the environment variable {shown}")
        if not re.fullmatch("[!-~]*", self._key):
            raise UsageError(f"{self._key_name} holds characters that no API key has")
        self._slots = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()
        self._reached = False

    @property
    def _key(self) -> str:
        return os.environ.get(self._key_name or "", "").strip()

    async def reply(self, request: Request) -> Reply:
        slots = self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self.max_requests))
        async with slots:  # held through the pauses too, so that a server that is busy gets less
            response = await self._post(self._body(request))
        try:
            return _read(response.json(), request)
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            raise EnvError(f"{self.path} sent no chat completion: {self._quoted(response.text)}") from None

    def _body(self, request: Request) -> dict[str, Any]:
        sampling, messages = request.sampling, [_sent(message) for message in request.messages]
        body: dict[str, Any] = {"model": self.name, "messages": messages, "max_completion_tokens": request.max_tokens}
        body["seed"] = request.seed % 2**31
        # Defaults are left out, since reasoning models refuse these keys.
        for key, default in ("temperature", 1), ("top_p", 1), ("top_k", 0):
            if getattr(sampling, key) != default:
                body[key] = getattr(sampling, key)
        if request.tools:
            body["tools"] = [
                tool if "type" in tool else {"type": "function", "function": tool} for tool in request.tools
            ]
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

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        sent: Any = {"content": json.dumps(body, default=plain_json), "headers": {"Content-Type": "application/json"}}
        problem, pause = "", 0.0
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(pause)
            pause = 2**attempt * (0.5 + random.SystemRandom().random() / 2)
            try:
                async with httpx.AsyncClient(**client_options(_LONGEST_WAIT, self._key)) as client:
                    response = await client.post(f"{self.path}/chat/completions", **sent)
            except httpx.RequestError as error:
                problem = self._quoted(repr(error))
                if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and not self._reached:
                    raise UsageError(f"cannot reach {self.path}: {problem}") from None
                continue
            self._reached, status = True, response.status_code
            if response.is_success:
                return response
            problem = f"HTTP {status}: {self._quoted(response.text)}"
            if status in (401, 403, 404) or response.is_redirect:
                raise UsageError(f"{self.name} at {self.path} refused with {problem}")
            if status == 400 and _TOO_LONG.search(response.text):
                raise ContextFullError
            pause = _retry_after(response, pause)
            if (status < 500 and status not in (408, 409, 429)) or pause > _LONGEST_WAIT:
                break
        raise EnvError(f"{self.name} at {self.path} gave no reply: {problem}")

    def _quoted(self, text: str) -> str:
        return (text.replace(self._key, "[the key]") if self._key else text)[:500]


def is_api(model: Any) -> bool:
    return isinstance(model, str) and model.startswith(PREFIX)


def _retry_after(response: httpx.Response, otherwise: float) -> float:
    """Seconds to wait. The header holds a number of them, or a date."""
    header = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(header).timestamp() - time.time())
    return otherwise


def _sent(message: Message) -> Message:
    """A message as the API takes it, where a call's arguments are a string of JSON."""
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        if not isinstance(call["function"]["arguments"], str)
        else call
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _read(answer: dict[str, Any], request: Request) -> Reply:
    choice, counts = answer["choices"][0], answer.get("usage") or {}
    message = choice["message"]
    text = said = message.get("content") or message.get("refusal") or ""
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    calls = [_call(call) for call in message.get("tool_calls") or ()]
    stop: Stop = "length" if choice.get("finish_reason") == "length" else "eos"
    if request.choices:
        with suppress(ValueError, LookupError, TypeError):  # then the text stands, and the player finds it illegal
            picked = json.loads(text)
            text, reasoning = str(picked["choice"]), str(picked.get("reasoning", reasoning))
        said, stop = reasoning + request.choices_after + text if request.choices_after else text, "choice"
    # Stop sequences are not sent: the API would drop the stop text, which belongs to the action.
    elif ends := [text.index(end) + len(end) for end in request.sampling.stop_sequences if end in text]:
        text = said = text[: min(ends)]
        stop = "stop_sequence"
    before = request.messages[-1]["content"] if is_open(request.messages) else ""
    action = Action(text, reasoning, stop, calls)
    action.usage = int(counts.get("prompt_tokens") or 0), int(counts.get("completion_tokens") or 0)
    return Reply(action, assistant_message(before + said, calls))


def _call(call: dict[str, Any]) -> ToolCall:
    name, written = call["function"]["name"], call["function"].get("arguments") or "{}"
    try:
        arguments = json.loads(written)
    except (ValueError, RecursionError) as error:
        return ToolCall(call["id"], name, error=f"the arguments are not JSON: {error}")
    if not isinstance(arguments, dict):
        return ToolCall(call["id"], name, error="the arguments must be a JSON object")
    return ToolCall(call["id"], name, arguments)
