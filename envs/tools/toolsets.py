"""What each entry of `tools` means: a function, a class or an MCP server, and for how long its state lasts."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any

import docstring_parser
from pydantic import ConfigDict, create_model

from ..support.background import settle
from ..support.errors import UsageError
from ..support.loading import check_arguments, load_object, name_of, suggestion
from ..support.signatures import evaluated, signature_of
from .mcp_tools import McpServer
from .sandbox import Python
from .search import Search

_BUILT_IN = {"python": Python, "search": Search}
"""Their calls change nothing, so one object serves episode after episode."""


@dataclasses.dataclass(frozen=True)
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
        is_function = inspect.isroutine(function) or isinstance(function, functools.partial)
        if not (is_function or hasattr(function, "__wrapped__")):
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


_Opener = Callable[[], contextlib.AbstractContextManager[list[Tool]]]


class Toolset(contextlib.ExitStack):
    """The tools of one entry. Those of a class or a server are made anew for each episode, unless they are `shared`."""

    def __init__(self, spec: Any) -> None:
        super().__init__()
        self._open, self._per_episode = _read(spec)
        self.tools = self.enter_context(self._open())
        self.used = False
        """Whether one of its tools was called since they were made."""

    def renew(self) -> None:
        """Leave nothing of the last episode."""
        if self._per_episode and self.used:
            self.close()
            self.tools, self.used = self.enter_context(self._open()), False


def _read(spec: Any) -> tuple[_Opener, bool]:
    """How to make an entry's tools, and whether each episode needs its own."""
    options = dict(spec) if isinstance(spec, Mapping) else {"name": spec}
    if "mcp" in options:
        check_arguments(McpServer, options, "an MCP server")
        kind, shared, opener = McpServer, options.get("shared", False), functools.partial(_served, options)
    else:
        name = options.pop("name", None)
        if isinstance(name, str) and ":" not in name and name not in _BUILT_IN:
            raise UsageError(f"a tool is python, search or file.py:function, not {name!r}{suggestion(name, _BUILT_IN)}")
        kind = _BUILT_IN[name] if isinstance(name, str) and name in _BUILT_IN else load_object(name)
        if not inspect.isclass(kind):
            if options or not (callable(kind) or isinstance(kind, Tool)):
                raise UsageError(
                    f"{spec!r} is not a tool: give a function, or a callable class's name and its arguments"
                )
            return lambda: contextlib.nullcontext([kind if isinstance(kind, Tool) else Tool.of(kind)]), False
        shared = False if "shared" in signature_of(kind).parameters else options.pop("shared", False)
        check_arguments(kind, options, f"the tool {name_of(name)}")
        opener = functools.partial(_constructed, kind, options)
    if not isinstance(shared, bool):
        raise UsageError(f"a tool's `shared` must be true or false, not {shared!r}")
    if shared:
        return functools.partial(_share, (kind, repr(options)), opener), False
    return opener, kind not in _BUILT_IN.values()


@contextlib.contextmanager
def _served(options: dict[str, Any]) -> Iterator[list[Tool]]:
    with contextlib.closing(McpServer(**options)) as server:
        yield [
            Tool(tool.name, tool.description or "", tool.input_schema, functools.partial(server.call, tool.name))
            for tool in server.tools
        ]


@contextlib.contextmanager
def _constructed(kind: type, options: dict[str, Any]) -> Iterator[list[Tool]]:
    # A list or dict among the arguments would otherwise carry state from one object to the next.
    made = kind(**(options if kind in _BUILT_IN.values() else _copied(options)))
    try:
        if not callable(made):
            raise UsageError(f"{name_of(kind)} is not a tool: a class needs a __call__ method")
        yield [Tool.of(made)]
    finally:
        if callable(close := getattr(made, "close", None)):
            settle(close())


def _copied(value: Any) -> Any:
    """New containers around the same objects, which may be as large as a model."""
    if type(value) is list:
        return list(map(_copied, value))
    new = copy.copy(value) if isinstance(value, dict | list | set | deque) else value
    if isinstance(new, dict):
        dict.update(new, {key: _copied(item) for key, item in new.items()})
    return new


@dataclasses.dataclass
class _Shared:
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    held: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    tools: list[Tool] = dataclasses.field(default_factory=list)
    users: int = 0


_shared: dict[Any, _Shared] = {}


@contextlib.contextmanager
def _share(key: Any, opener: _Opener) -> Iterator[list[Tool]]:
    """One set of tools for all of this process's episodes. It is closed when its last user leaves."""
    shared = _shared.setdefault(key, _Shared())
    with shared.lock:
        if not shared.users:
            shared.tools = shared.held.enter_context(opener())
        shared.users += 1
    try:
        yield shared.tools
    finally:
        with shared.lock:
            shared.users -= 1
            if not shared.users:
                shared.tools = []
                shared.held.close()
