"""`ToolEnv`: a task, tools to work on it with, and a reward for the reply that calls none."""

import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import docstring_parser
from pydantic import ConfigDict, ValidationError, create_model

from .background import in_thread, interrupt, settle
from .contract import Message, Observation, ToolCall
from .errors import EnvError, UsageError
from .loading import check_arguments, load_object, name_of, suggestion
from .mcp_tools import McpServer
from .redaction import hide, scrub
from .sandbox import Python
from .search import Search
from .signatures import evaluated, signature_of
from .task_env import StepResult, TaskEnv
from .values import to_json

_BUILT_IN = {"python": Python, "search": Search}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON schema."""
    run: Callable[[dict[str, Any]], Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Tool:
        """A function as a tool: its annotations give the schema and check each call; its docstring explains it."""
        name, declared = getattr(function, "__name__", type(function).__name__.lower()), function
        if not (
            inspect.isroutine(function) or isinstance(function, functools.partial) or hasattr(function, "__wrapped__")
        ):
            declared = MethodType(type(function).__call__, type(function))  # The same for every object of its class.
        description, schema, model = _describe(declared, name)

        def run(arguments: dict[str, Any]) -> Any:
            checked = model.model_validate(arguments)
            return function(**{model.model_fields[field].alias: value for field, value in checked})

        return cls(name, description, schema, run)


@functools.lru_cache(1024)
def _describe(function: Callable[..., Any], name: str) -> tuple[str, dict[str, Any], Any]:
    """A function's description, and the schema and model of its arguments. It takes longer than many steps."""
    docs = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
    try:
        parameters = signature_of(function).parameters.values()
        # Fields are numbered, as a parameter may well be called `json`, `copy` or `schema`.
        fields: dict[str, Any] = {
            f"p{at}": (
                Any if p.annotation is p.empty else evaluated(p.annotation, function),
                ... if p.default is p.empty else p.default,
            )
            for at, p in enumerate(parameters)
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        names = {f"p{at}": p.name for at, p in enumerate(parameters)}
        config = ConfigDict(extra="forbid", alias_generator=names.__getitem__, coerce_numbers_to_str=True)
        model = create_model(name, __config__=config, **fields)
        schema = model.model_json_schema()
    except NameError as error:
        raise UsageError(
            f"a parameter of the tool {name} has the type {error.name}, which is not defined when the program runs. "
            "The model is told each parameter's type, so import it outside `if TYPE_CHECKING`"
        ) from None
    except Exception as error:
        raise UsageError(f"the parameters of the tool {name} cannot be described in JSON: {error}") from None
    explained = {parameter.arg_name: parameter.description for parameter in docs.params}
    for key, field in schema["properties"].items():
        field.pop("title", None)
        field |= {"description": explained[key]} if explained.get(key) else {}
    schema = {"type": "object"} | {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}
    return (docs.description or "").strip(), schema, model


class ToolEnv(TaskEnv):
    """Runs the tool calls of each reply, side by side. A reply without one is the answer, and ends the episode.

    Each of `tools` is a function, `file.py:function`, "python", or a dict: `name` ("python", "search" or a class) with
    its arguments, or `mcp` with those of `McpServer`. What a tool raises is shown to the model, except `EnvError`,
    which fails the episode, and `UsageError`.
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
        self._servers: list[McpServer] = []
        self._running: set[threading.Thread] = set()
        try:
            for spec in tools if isinstance(tools, list | tuple) else [tools]:
                for tool in self._load(spec):
                    if self.tools.setdefault(tool.name, tool) is not tool:
                        raise UsageError(f"two tools are named {tool.name!r}")
        except BaseException:
            self.close()
            raise

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        observation, info = super().reset(seed=seed, options=options)
        functions = [
            {"name": t.name, "description": t.description, "parameters": t.parameters} for t in self.tools.values()
        ]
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
        while self._servers:
            self._servers.pop().release()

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
        try:
            result = settle(self.tools[call.name].run(call.arguments))
        except EnvError, UsageError:
            raise
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return f"Error: {scrub('; '.join(problems))}", True
        except Exception as error:
            return f"Error: {scrub(traceback.format_exception_only(error)[-1].strip())}", True
        return hide(result if isinstance(result, str) else to_json(result, ensure_ascii=False)), False

    def _load(self, spec: Any) -> list[Tool]:
        options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
        if "mcp" in options:
            check_arguments(McpServer, options, "an MCP server")
            self._servers.append(server := McpServer.acquire(**options))
            return [Tool(t.name, t.description or "", t.input_schema, server.caller(t.name)) for t in server.tools]
        name = options.pop("name", None)
        if isinstance(name, Tool):
            return [name]
        if isinstance(name, str) and ":" not in name and name not in _BUILT_IN:
            raise UsageError(f"a tool is python, search or file.py:function, not {name!r}{suggestion(name, _BUILT_IN)}")
        function = _BUILT_IN[name] if isinstance(name, str) and name in _BUILT_IN else load_object(name)
        if inspect.isclass(function):
            check_arguments(function, options, f"the tool {name_of(name)}")
            function, options = function(**options), {}
        if options or not callable(function):
            raise UsageError(f"{spec!r} is not a tool: give a function, or a callable class's name and its arguments")
        return [Tool.of(function)]
