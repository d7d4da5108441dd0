"""The client of an OpenAI-compatible chat API, for API agents and the judge. The `openai` SDK sends and retries.

What would fail every request, such as a spent quota or a refused parameter, is a `UsageError` and stops the run. What
fails one request is an `EnvError`. The key is read from the environment for each request, and is kept nowhere.
"""

import asyncio
import functools
import json
import os
import re
import ssl
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ..support.errors import EnvError, UsageError
from ..support.redaction import remember, scrub
from ..support.values import plain_json
from ..support.variables import with_variables

_OPENAI = "https://api.openai.com/v1"
_RETRIES = 5
_LONGEST_WAIT = 600
"""Seconds, for an answer or for a rate limit to lift."""
_TOO_LONG = re.compile(r"context[ _](length|window|size)|(prompt|input) is too long", re.IGNORECASE)
_FILTERED = re.compile(r"content[ _](filter|policy|management)|invalid_prompt", re.IGNORECASE)
_SPENT = re.compile(r"insufficient[ _](quota|balance|credit)|billing_(hard_limit|not_active)|credit balance", re.I)
_PARAMETER = re.compile(
    r"(unsupported|unknown|unrecognized|invalid)[ _](request )?(parameter|argument|field|name)|extra inputs", re.I
)


class RejectedError(EnvError):
    """The API is up, and would not answer these messages."""


class TooLongError(RejectedError):
    """The messages do not fit the model's context."""


@dataclass(frozen=True, slots=True)
class Completion:
    text: str
    reasoning: str
    calls: list[tuple[str, str, Any]]
    """The id, name and arguments of each tool call, as the API wrote them."""
    cut: bool
    """Whether the token limit ended it."""
    usage: tuple[int, int]
    """How many tokens the model read and wrote."""


def checked_address(address: str, setting: str) -> str:
    """`address` without a final slash. Settings are written to files, so it may hold no secret."""
    try:
        url = urlsplit(address)
        fits = url.scheme in ("http", "https") and url.hostname and url.port != 0 and "@" not in url.netloc
    except ValueError:
        fits = False
    if not fits or re.search(r"[?#\s]", address):
        raise UsageError(f"{setting} must be like http://host:8000/path, without a password or a query")
    return address.rstrip("/")


class ChatApi:
    """Asks `model` at `base_url`, with at most `max_requests` requests at a time.

    `extra_body` is added to each request, and a value of None or "" there takes that field out. If `must_be_up`, an
    address that has never answered is taken for a mistake, not for an outage.
    """

    def __init__(
        self,
        model: str,
        base_url: str | None,
        api_key_env: str | None,
        max_requests: int,
        reasoning_effort: str | None,
        extra_body: Mapping[str, Any] | None,
        must_be_up: bool,
    ) -> None:
        remember({"api_key_env": api_key_env, "base_url": base_url})
        self.address = checked_address(base_url or _OPENAI, "base_url")
        self._who, self._max_requests, self._must_be_up = f"{model} at {self.address}", max_requests, must_be_up
        if not isinstance(extra_body := with_variables(extra_body or {}), Mapping):
            raise UsageError("extra_body must be a table of request fields")
        if fixed := extra_body.keys() & {"model", "messages", "stream", "n"}:
            raise UsageError(f"extra_body cannot set {', '.join(sorted(fixed))}: each request is for one whole reply")
        self._fields = {"model": model, "reasoning_effort": reasoning_effort, **extra_body}
        # OpenAI's key goes to OpenAI only.
        self._key_name = api_key_env or ("OPENAI_API_KEY" if self.address == _OPENAI else None)
        if self._key_name and not self._key:
            # Someone who put the key itself there must not see it printed.
            shown = self._key_name if re.fullmatch("[A-Z][A-Z0-9_]*", self._key_name) else "that api_key_env names"
            raise UsageError(f"{self._who} needs an API key in the environment variable {shown}")
        if not re.fullmatch("[!-~]*", self._key):
            raise UsageError(f"{self._key_name} holds characters that no API key has")
        self._slots = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()

    @property
    def _key(self) -> str:
        return os.environ.get(self._key_name or "", "").strip()

    async def complete(self, fields: Mapping[str, Any]) -> Completion:
        """The answer to a request with these fields. One that was filtered or broke off is an error, never a reply."""
        body = {name: value for name, value in {**fields, **self._fields}.items() if value is not None and value != ""}
        slots = self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(self._max_requests))
        async with slots:  # held through the pauses too, so that a server that is busy gets less
            text = await self._post(body)
        try:
            answer = json.loads(text)
            finish = answer["choices"][0].get("finish_reason")
            if finish == "content_filter":
                raise RejectedError(f"{self._who} withheld its reply (content_filter)")
            if finish in ("error", "abort", "insufficient_system_resource"):
                raise EnvError(f"{self._who} broke off its reply ({finish}): {_quoted(text)}")
            return _completion(answer)
        except ValueError, LookupError, TypeError, AttributeError, RecursionError:
            raise EnvError(f"{self._who} sent no chat completion: {_quoted(text)}") from None

    async def _post(self, body: dict[str, Any]) -> str:
        import openai  # Here, as it would add a second to the start of every command.
        from openai.lib import rate_limit_retry_budget

        headers: dict[str, Any] = {"Authorization": f"Bearer {self._key}" if self._key else openai.omit}
        if self.address != _OPENAI:
            headers |= {"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit}
        # A client for each request: a pool of connections cannot outlive a rollout's event loop.
        http = openai.DefaultAsyncHttpxClient(
            verify=tls(),
            follow_redirects=False,
            event_hooks={"request": [self._sending], "response": [self._answered]},
        )
        client = openai.AsyncOpenAI(
            base_url=self.address,
            api_key="in the headers",
            timeout=openai.Timeout(_LONGEST_WAIT, connect=10),
            max_retries=_RETRIES,
            http_client=http,
        )
        content = json.dumps(body, default=plain_json).encode()
        try:
            async with client:
                with rate_limit_retry_budget(_LONGEST_WAIT):
                    return await client.post(
                        "/chat/completions", cast_to=str, content=content, options={"headers": headers}
                    )
        except openai.APIStatusError as error:
            raise self._failure(error.status_code, error.response.text, error.body, body) from None
        except openai.APIConnectionError as error:
            raise EnvError(f"{self._who} gave no reply: {_quoted(repr(error.__cause__ or error))}") from None

    async def _sending(self, request: Any) -> None:
        if self._must_be_up:
            request.extensions["trace"] = self._traced

    async def _traced(self, event: str, info: dict[str, Any]) -> None:
        """Stop at the first failure to connect, where the SDK would go on to retry."""
        failed = event in ("connection.connect_tcp.failed", "connection.start_tls.failed")
        if failed and self._must_be_up and isinstance(info["exception"], Exception):
            raise UsageError(f"cannot reach {self.address}: {info['exception']!r}")

    async def _answered(self, response: Any) -> None:
        self._must_be_up = False
        # OpenAI gives a spent quota the status of a rate limit, but no wait lifts it.
        if response.status_code == 429 and _SPENT.search((await response.aread()).decode(errors="replace")):
            response.headers["x-should-retry"] = "false"

    def _failure(self, status: int, text: str, error: Any, body: dict[str, Any]) -> Exception:
        """What an HTTP error means for the run. `error` is the object that `text` holds, if it holds one."""
        problem = f"HTTP {status}: {_quoted(text)}"
        details = error if isinstance(error, dict) else {}
        # Only the server's own words count: other fields may quote the conversation.
        said = " ".join(str(details.get(key) or "") for key in ("code", "type", "param", "message")).strip() or text
        if status == 402 or (status < 500 and _SPENT.search(said)):
            return UsageError(f"the quota for {self._who} is spent: {problem}")
        if status == 413 or (status in (400, 422) and _TOO_LONG.search(said)):
            return TooLongError(f"the messages are too long for {self._who}: {problem}")
        if status in (400, 403) and _FILTERED.search(said):
            return RejectedError(f"{self._who} filtered the request: {problem}")
        if status < 400 or status in (401, 403, 404, 405):
            return UsageError(f"{self._who} refused with {problem}")
        if status in (400, 422):
            named = set(re.findall(r"\w+", said)) & body.keys()
            if "messages" not in named and (named - {"model"} or _PARAMETER.search(said)):
                return UsageError(f"{self._who} refused a parameter, which extra_body can change or remove: {problem}")
        return EnvError(f"{self._who} gave no reply: {problem}")


def _quoted(text: str) -> str:
    return scrub(text[:10_000])[:500]  # Scrubbed before it is cut, or half a key would be left.


def _completion(answer: dict[str, Any]) -> Completion:
    choice, counts = answer["choices"][0], answer.get("usage") or {}
    message = choice["message"]
    text = message.get("content") or message.get("refusal") or ""
    if not isinstance(text, str):
        text = "".join(part["text"] for part in text if part["type"] == "text")
    calls = message.get("tool_calls") or ()
    return Completion(
        text,
        str(message.get("reasoning") or message.get("reasoning_content") or ""),
        [(call["id"], call["function"]["name"], call["function"].get("arguments")) for call in calls],
        choice.get("finish_reason") == "length",
        (int(counts.get("prompt_tokens") or 0), int(counts.get("completion_tokens") or 0)),
    )


@functools.cache
def tls() -> ssl.SSLContext:
    """Shared, as reading the certificates takes longer than a request."""
    import httpx

    return httpx.create_ssl_context()
