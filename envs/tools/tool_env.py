"""`ToolEnv`: a task, tools to work on it with, and a reward for the reply that calls none."""

import contextlib
import dataclasses
import io
import re
import threading
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from ..contract import Message, Observation, ToolCall
from ..support.background import in_thread, interrupt, settle
from ..support.errors import EnvError, UsageError
from ..support.redaction import hide, scrub
from ..support.values import as_text, plain_json
from ..tasks.task_env import StepResult, TaskEnv
from .toolsets import Tool, Toolset

_IMAGE_BYTES = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*", re.DOTALL)
_IMAGE_TEXT = re.compile(r"data:image/[\w.+-]+;base64,|iVBORw0KGgo|/9j/4")
"""A data URL, or a PNG or JPEG file in base64."""
_IMAGE_PARTS, _IMAGE_FIELDS = {"image", "image_url", "input_image"}, {"image", "image_url", "data"}
"""The `type` of a message's part that is an image, and the keys that hold it."""
_IMAGE_METHODS = "_repr_png_", "savefig", "to_image_content"
"""Those of PIL's and IPython's images, of matplotlib's figures, and of mcp's images."""


class ToolEnv(TaskEnv):
    """Runs the tool calls of each reply, side by side. A reply without one is the answer, and ends the episode.

    Each of `tools` is a function, `file.py:function`, "python", or a dict: `name` ("python", "search" or a class) with
    its arguments, or `mcp` with those of `McpServer`. Each episode has its own object or server, unless the dict
    sets `shared`. What a tool raises is shown to the model, except `EnvError`, which fails the episode, and
    `UsageError`.
    """

    def __init__(
        self,
        tools: Sequence[Any],
        reward: Any = "exact",
        prompt: str = "prompt",
        system: str | None = None,
        max_calls: int = 16,
    ) -> None:
        super().__init__(reward, prompt, system)
        self.max_calls = max_calls
        self.tools: dict[str, Tool] = {}
        self._toolsets: list[Toolset] = []
        self._owners: dict[str, Toolset] = {}
        self._closing = contextlib.ExitStack()
        self._running: set[threading.Thread] = set()
        try:
            for spec in tools if isinstance(tools, list | tuple) else [tools]:
                self._toolsets.append(self._closing.enter_context(Toolset(spec)))
            self._renew()
        except BaseException:
            self.close()
            raise

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        observation, info = super().reset(seed=seed, options=options)
        self._renew()
        tools = self.tools.values()
        functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools]
        return observation, info | {"tools": [{"type": "function", "function": each} for each in functions]}

    def step(self, action: str) -> StepResult:
        calls: Sequence[ToolCall] = getattr(action, "tool_calls", ())
        if not calls:
            return super().step(action)
        others = [in_thread(self._run_aside, call) for call in calls[1 : self.max_calls]]
        results = [self._run(calls[0]), *(other.result() for other in others)]
        results += [(f"Error: only {self.max_calls} calls are run for one reply.", True)] * (len(calls) - len(results))
        messages: list[Message] = [
            {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text}
            for call, (text, _) in zip(calls, results, strict=True)
        ]
        return messages, 0.0, False, False, {"tool_errors": sum(failed for _, failed in results)}

    def close(self) -> None:
        for thread in self._running.copy():
            interrupt(thread)
        self._closing.close()

    def _renew(self) -> None:
        self.tools = {}
        for toolset in self._toolsets:
            toolset.renew()
            for tool in toolset.tools:
                if tool.name in self.tools:
                    raise UsageError(f"two tools are named {tool.name!r}")
                self.tools[tool.name], self._owners[tool.name] = tool, toolset

    def _run_aside(self, call: ToolCall) -> tuple[str, bool]:
        self._running.add(threading.current_thread())
        try:
            return self._run(call)
        finally:
            self._running.discard(threading.current_thread())

    def _run(self, call: ToolCall) -> tuple[str, bool]:
        """What the model is shown, and whether that is an error."""
        if call.error:
            return f"Error: {call.error}", True
        if call.name not in self.tools:
            return f"Error: there is no tool {call.name!r}. The tools are {', '.join(self.tools)}.", True
        self._owners[call.name].used = True
        try:
            result = settle(self.tools[call.name].run(call.arguments))
        except EnvError, UsageError:
            raise
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return f"Error: {scrub('; '.join(problems))}", True
        except Exception as error:
            return f"Error: {scrub(''.join(traceback.format_exception_only(error)).strip())}", True
        if _holds_image(result):
            raise UsageError(
                f"the tool {call.name} returned an image, and the model can be shown only text. "
                "Have it return a description, or the path of a file"
            )
        return hide(as_text(result)), False


def _holds_image(value: Any, levels: int = 6) -> bool:
    """Whether a result, or anything some `levels` within it, is an image in a usual form."""
    if isinstance(value, str):
        return bool(_IMAGE_TEXT.match(value))
    if value is None or isinstance(value, int | float):
        return False
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    if isinstance(value, bytes | bytearray):
        return bool(_IMAGE_BYTES.match(value))
    if len(shape := getattr(value, "shape", ())) == 3:  # An array with its colour channels last or first.
        return "uint8" in str(value.dtype) and (shape[2] in (3, 4) or shape[0] in (3, 4))
    if any(hasattr(type(value), method) for method in _IMAGE_METHODS):
        return True
    if dataclasses.is_dataclass(value) or isinstance(value, BaseModel):
        value = plain_json(value)
    if isinstance(value, Mapping):
        has_picture = value.keys() & _IMAGE_FIELDS or isinstance(value.get("source"), Mapping)
        if isinstance(kind := value.get("type"), str) and kind in _IMAGE_PARTS and has_picture:
            return True
        value = list(value.values())
    return levels > 0 and isinstance(value, list | tuple) and any(_holds_image(item, levels - 1) for item in value)
