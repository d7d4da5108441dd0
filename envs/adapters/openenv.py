"""The adapter for OpenEnv servers, named `openenv:URL`.

A session is a WebSocket at `/ws`. Each message in either direction is `{"type": ..., "data": ...}`. OpenEnv's own
package is not used, because it cannot be installed beside mcp 2.
"""

import contextlib
import json
from typing import Any

import gymnasium
import httpx

from ..support.errors import EnvError, UsageError
from ..support.loading import require
from ..support.values import as_text, to_json


class _InvalidMessageError(Exception):
    """The server found that a message does not fit its schema."""


class OpenEnv(gymnasium.Env):
    """One session of an OpenEnv server. A task's keys become arguments of its `reset`.

    The reply fills the field `action`, by default the only text field that an action needs. If there is none, the
    reply must be the whole action as JSON. The agent sees the field `observation`, by default all of them.
    """

    def __init__(self, url: str, /, action: str | None = None, observation: str | None = None) -> None:
        self._websockets = require("websockets", "openenv")
        self.url, self.observation = url, observation
        try:
            self.schema = httpx.get(f"{url.rstrip('/')}/schema", timeout=60).raise_for_status().json()["action"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
            raise UsageError(f"no OpenEnv server answers at {url}: {error}") from None
        fields = {name: field for name, field in self.schema.get("properties", {}).items() if name != "metadata"}
        if action is not None and action not in fields:
            raise UsageError(f"an action of {url} has the fields {', '.join(fields)}, not {action!r}")
        needed = self.schema.get("required") or list(fields)
        self.action = action or (needed[0] if len(needed) == 1 and fields[needed[0]].get("type") == "string" else None)
        self._session: Any = None
        self._exits = contextlib.ExitStack()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        task = json.loads(to_json((options or {}).get("task")))
        result = self._ask("reset", {**(task if isinstance(task, dict) else {}), "seed": seed})
        asks = f"Reply with only a JSON object that fits this schema: {json.dumps(self.schema)}"
        return self._show(result["observation"]), self._info(result) | ({} if self.action else {"system": asks})

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        try:
            fields = {self.action: str(action)} if self.action else json.loads(action)
        except ValueError, RecursionError:
            fields = None
        if not isinstance(fields, dict):
            return "Error: the reply must be one JSON object.", 0.0, False, False, {"unplayed": True}
        try:
            result = self._ask("step", fields)
        except _InvalidMessageError:
            return "Error: the reply does not fit the schema of an action.", 0.0, False, False, {"unplayed": True}
        # In OpenEnv, a step without a reward is usual.
        reward, done = result.get("reward") or 0.0, result.get("done", False)
        return self._show(result["observation"]), reward, done, False, self._info(result)

    def close(self) -> None:
        self._exits.close()

    def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        try:
            if self._session is None:
                connect = require("websockets.sync.client", "openenv").connect
                address = f"ws{self.url.removeprefix('http').rstrip('/')}/ws"
                # A busy server answers no ping. The episode's own timeouts end every wait.
                self._session = self._exits.enter_context(connect(address, ping_timeout=None, max_size=100 << 20))
            # A server that is full says so and hangs up at once, and its answer can still be read.
            with contextlib.suppress(self._websockets.ConnectionClosed):
                self._session.send(json.dumps({"type": kind, "data": data}))
            answer = json.loads(self._session.recv())
        except (OSError, self._websockets.WebSocketException) as error:
            raise EnvError(f"the OpenEnv server at {self.url} has gone away: {error}") from None
        if answer["type"] != "error":
            return answer["data"]
        message = f"{self.url}: {answer['data']['message']}"
        match answer["data"]["code"]:
            case "CAPACITY_REACHED":
                raise UsageError(f"{message}. Raise its max_concurrent_envs, or set max_envs")
            case "VALIDATION_ERROR":
                raise _InvalidMessageError(message)
            case "EXECUTION_ERROR":  # The environment itself raised.
                raise RuntimeError(message)
        raise EnvError(message)

    def _show(self, observation: dict[str, Any]) -> str:
        if self.observation and self.observation not in observation:
            raise UsageError(f"an observation has the fields {', '.join(observation)}, not {self.observation!r}")
        shown = {
            name: as_text(value)
            for name, value in observation.items()
            if name == self.observation or (not self.observation and name != "metadata" and value is not None)
        }
        return "\n".join(shown.values() if len(shown) == 1 else (f"{name}: {text}" for name, text in shown.items()))

    def _info(self, result: dict[str, Any]) -> dict[str, Any]:
        return {"metadata": result["metadata"]} if result.get("metadata") else {}
