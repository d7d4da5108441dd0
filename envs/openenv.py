"""The adapter for OpenEnv servers, named `openenv:URL`."""

import json
from typing import Any

import gymnasium
import httpx

from .errors import UsageError
from .loading import require
from .values import to_json


class OpenEnv(gymnasium.Env):
    """One session of an OpenEnv server. A task's keys become arguments of its `reset`.

    The reply fills the field `action`, by default the only text field that an action needs. If there is none, the
    reply must be the whole action as JSON. The agent sees the field `observation`, by default all of them.
    """

    def __init__(self, url: str, /, action: str | None = None, observation: str | None = None) -> None:
        self._generic = require("openenv.core.generic_client", "openenv")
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
        self._client: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self._client = self._client or self._generic.GenericEnvClient(self.url, message_timeout_s=None).sync()
        task = json.loads(to_json((options or {}).get("task")))
        try:
            result = self._client.reset(**{**(task if isinstance(task, dict) else {}), "seed": seed})
        except RuntimeError as error:
            if "CAPACITY_REACHED" in str(error):
                raise UsageError(f"{self.url}: {error}. Raise its max_concurrent_envs, or set max_envs") from None
            raise
        asks = f"Reply with only a JSON object that fits this schema: {json.dumps(self.schema)}"
        return self._show(result.observation), self._info(result) | ({} if self.action else {"system": asks})

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        try:
            fields = {self.action: str(action)} if self.action else json.loads(action)
        except ValueError, RecursionError:
            fields = None
        if not isinstance(fields, dict):
            return "Error: the reply must be one JSON object.", 0.0, False, False, {}
        try:
            result = self._client.step(fields)
        except RuntimeError as error:
            if "VALIDATION_ERROR" in str(error):
                return "Error: the reply does not fit the schema of an action.", 0.0, False, False, {}
            raise
        # In OpenEnv, a step without a reward is usual.
        return self._show(result.observation), result.reward or 0.0, result.done, False, self._info(result)

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _show(self, observation: dict[str, Any]) -> str:
        if self.observation and self.observation not in observation:
            raise UsageError(f"an observation has the fields {', '.join(observation)}, not {self.observation!r}")
        shown = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in observation.items()
            if name == self.observation or (not self.observation and name != "metadata" and value is not None)
        }
        return "\n".join(shown.values() if len(shown) == 1 else (f"{name}: {text}" for name, text in shown.items()))

    def _info(self, result: Any) -> dict[str, Any]:
        return {"metadata": result.metadata} if result.metadata else {}
