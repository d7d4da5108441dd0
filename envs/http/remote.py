"""The client of `turngym serve-env`. Calls are numbered, so one that is sent again is never applied twice."""

import contextlib
import json
import os
import time
import uuid
from typing import Any

import gymnasium
import httpx

from ..contract import Action, End
from ..support.errors import CrashError, EnvError, UsageError
from ..support.redaction import scrub
from ..support.values import to_json
from .chat_api import tls

TOKEN_ENV = "TURNGYM_ENV_TOKEN"
_PAUSES = (0, 0.05, 0.5, 2)
"""Seconds before each try of a call."""


class RemoteEnv(gymnasium.Env):
    """An instance on a server. If the variable `token_env` is set, its value is the bearer token."""

    def __init__(self, url: str, /, token_env: str = TOKEN_ENV) -> None:
        self.url, self._token_env = url.rstrip("/"), token_env
        self._headers = {"Content-Type": "application/json"}
        if token := os.environ.get(token_env, "").strip():
            self._headers["Authorization"] = f"Bearer {token}"
        self._transport = httpx.HTTPTransport(verify=tls(), limits=httpx.Limits(keepalive_expiry=60))
        self._instance = f"{self.url}/v1/instances/{uuid.uuid4().hex}"
        self._calls = 0
        self._closed = False

    def probe(self) -> None:
        """Refuse an address at which no server answers."""
        try:
            self._answer(self._post(f"{self.url}/v1/hello", {}, timeout=30))
        except (httpx.HTTPError, httpx.InvalidURL, EnvError) as error:
            raise UsageError(f"no `turngym serve-env` answers at {self.url}: {error}") from None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        step = self._call("reset", seed=seed, options=options)
        return step["observation"], step["info"]

    def step(self, action: str) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        fields = vars(action if isinstance(action, Action) else Action(action))
        step = self._call("step", action=action, **fields)
        return step["observation"], step["reward"], step["terminated"], step["truncated"], step["info"]

    def finish(self, end: End) -> tuple[float | None, dict[str, Any]]:
        step = self._call("finish", end=end)
        return step["reward"] if step["reward"] or step.get("terminated", True) else None, step["info"]

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(httpx.HTTPError):  # Then the instance expires.
            if self._calls:
                self._post(f"{self._instance}/close", {}, timeout=2)
        self._transport.close()

    def _call(self, method: str, **fields: Any) -> dict[str, Any]:
        self._calls += 1
        problem = ""
        for pause in _PAUSES:
            if pause:
                time.sleep(pause)
            if self._closed:
                break
            try:
                response = self._post(f"{self._instance}/{method}", {"call": self._calls, **fields})
            except httpx.TransportError as error:
                problem = f"{type(error).__name__}: {error}"
                continue
            if response.status_code not in (502, 503, 504):
                return self._answer(response)
            problem = f"HTTP {response.status_code}"
        raise EnvError(f"the environment server at {self.url} does not answer {method} ({problem}); is it running?")

    def _post(self, url: str, body: dict[str, Any], timeout: float | None = None) -> httpx.Response:
        # Without a limit on reading: the player's own timeouts end the wait, by closing this instance.
        limits = {"connect": timeout or 10, "read": timeout, "write": timeout, "pool": None}
        content = to_json(body)
        request = httpx.Request("POST", url, content=content, headers=self._headers, extensions={"timeout": limits})
        response = self._transport.handle_request(request)
        response.read()
        return response

    def _answer(self, response: httpx.Response) -> dict[str, Any]:
        if response.status_code == 401:
            raise UsageError(f"{self.url} refused the token: set {self._token_env} to the server's")
        answer = None
        with contextlib.suppress(ValueError):
            answer = json.loads(response.content)
        if not isinstance(answer, dict) or not (response.is_success or "kind" in answer):
            raise EnvError(f"{self.url} answered HTTP {response.status_code}: {scrub(response.text)[:200]!r}")
        if response.is_success:
            return answer
        if answer["kind"] == "usage":
            raise UsageError(f"{self.url}: {answer['message']}")
        kind = CrashError if answer.get("crashed") else EnvError
        raise kind(f"{self.url}: {answer['message']}", "timeout" if answer["kind"] == "timeout" else "error")
