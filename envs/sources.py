"""What an `env` setting means: a recipe for making instances."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from .adapters.as_text import AsText
from .support.errors import EnvError, UsageError
from .support.loading import check_arguments, load_module, load_object, name_of, require, suggestion
from .support.redaction import concealed
from .support.signatures import signature_of
from .support.values import snapshot
from .support.variables import with_variables
from .tasks.files.columns import Columns
from .tasks.task_env import TaskEnv
from .tools.tool_env import ToolEnv

# By name, as some import libraries that would slow the start of every command.
_ADAPTERS = {
    "gem": "adapters.suites:Gem",
    "textarena": "adapters.suites:TextArena",
    "reasoning-gym": "adapters.suites:ReasoningGym",
    "openenv": "adapters.openenv:OpenEnv",
    "http": "http.remote:RemoteEnv",
    "https": "http.remote:RemoteEnv",
}
_SUITES = {"gem": "gem.envs.registration", "textarena": "textarena.envs.registration", "reasoning-gym": "reasoning_gym"}


@dataclass(frozen=True)
class Source:
    """A named way to make instances of one environment."""

    name: str
    make: Callable[[], Any]
    max_steps: int | None = None
    """The time limit that its gymnasium id is registered with."""
    check_task: Callable[[Any], None] | None = None
    """Refuses a task that could not be played, where that can be told without playing it."""
    borrowed: bool = False
    """Whether `make` gives an instance that is someone else's to close."""
    seeds_globally: bool = False
    """Whether it is known in advance to seed a global generator, so that threads need not be tried."""
    preload: Callable[[], Any] | None = None
    """Imports what making an instance would, so that each of its processes need not."""
    columns: Columns = field(default_factory=Columns)
    """What it reads of a task, where that is known."""


def resolve(env: Any, env_args: Mapping[str, Any] | None = None) -> Source:
    """Find an environment and check its arguments, before anything slow starts."""
    if isinstance(env, Source):
        return env
    name = concealed(name_of(env))  # An address may hold a password.
    env, arguments = with_variables([env, dict(env_args or {})])
    if isinstance(env, str) and env.partition(":")[0] in _ADAPTERS:
        return _from_adapter(name, env, arguments)
    if isinstance(env, str) and (spec := _find_spec(env)):
        return _from_spec(name, spec, arguments)
    factory = load_object(env)
    if not callable(factory):
        raise UsageError(
            f"env must be a class, or a function that makes a new environment, as each episode needs its own; "
            f"{name} is an instance of {type(factory).__name__}"
        )
    if _is_own_loop(factory, arguments):
        from .adapters.own_loop import OwnLoop

        return Source(name, OwnLoop.factory(factory, arguments, name))
    check_arguments(factory, arguments, f"env_args of {name}")
    make: functools.partial[Any] = functools.partial(factory, **arguments)
    if make.func not in (TaskEnv, ToolEnv):
        return Source(name, make)
    try:
        with make() as trial:  # A missing sandbox, corpus or server should not wait for the model to load.
            return Source(name, make, check_task=TaskEnv(trial.reward, trial.prompt).check, columns=trial.columns)
    except EnvError as error:
        raise UsageError(str(error)) from None


def _from_adapter(name: str, env: str, arguments: dict[str, Any]) -> Source:
    """For an address or `SUITE:ID`. Making an adapter is quick, and checks its id."""
    scheme, _, rest = env.partition(":")
    is_remote = scheme in ("http", "https")
    adapter = functools.partial(load_object(f"{__package__}.{_ADAPTERS[scheme]}"), env if is_remote else rest)
    check_arguments(adapter, arguments, f"env_args of {name}")
    with adapter(**arguments) as trial:
        if is_remote:
            trial.probe()
    return Source(
        name,
        functools.partial(adapter, **arguments),
        seeds_globally=env.startswith(("textarena:", "gem:game:")),
        preload=functools.partial(_import_suite, scheme, rest) if scheme in _SUITES else None,
    )


def _import_suite(suite: str, name: str) -> None:
    registry = getattr(require(_SUITES[suite], suite), "ENV_REGISTRY", {})
    if isinstance(entry_point := getattr(registry.get(name), "entry_point", None), str):
        require(entry_point.partition(":")[0], suite)


def _is_own_loop(function: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether `function` is a `play(client, task)`, rather than something that makes an environment of `arguments`."""
    if not (inspect.isroutine(function) or isinstance(function, functools.partial)):
        return False
    first = list(signature_of(function).parameters.values())[:2]
    unfilled = [each.name for each in first if each.default is each.empty and each.name not in arguments]
    return unfilled[:1] == ["client"] or (len(unfilled) == 2 and unfilled[1] == "task")


def _find_spec(env: str) -> EnvSpec | None:
    """The registration of `ID`, `module:ID` or `file.py:ID`. None if `env` names a Python object instead."""
    where, _, env_id = env.rpartition(":")
    if env.endswith(".py"):
        raise UsageError(f"{env} is a file; name the class in it too, as in {env}:MyEnv")
    if env.startswith(("MiniGrid-", "BabyAI-")):
        require("minigrid", "minigrid")
    if where and hasattr(load_module(where), env_id.split(".")[0]):
        return None
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        namespace, name, version = None, env_id, None
    latest = get_env_id(namespace, name, find_highest_version(namespace, name))
    spec = gymnasium.registry.get(latest if version is None else env_id)
    if spec is None and not where:
        raise UsageError(
            f"no environment has the gymnasium id {env!r}{suggestion(env, gymnasium.registry)} "
            "(your own is named as file.py:Class or module:Class)"
        )
    return spec


def _from_spec(name: str, spec: EnvSpec, arguments: dict[str, Any]) -> Source:
    # Not `gymnasium.make`: its wrappers insist on spaces, unpack coroutines and hide `finish`.
    max_steps = arguments.pop("max_episode_steps", spec.max_episode_steps)
    factory = load_object(spec.entry_point)
    is_classic = getattr(factory, "__module__", "").startswith(("gymnasium.envs", "minigrid"))
    own = signature_of(AsText).parameters
    as_text = {key: arguments.pop(key) for key in arguments.keys() & own} if is_classic else None
    arguments = {**spec.kwargs, **arguments}
    if is_classic and arguments.get("map_name", "") is None and arguments.get("desc") is None:
        raise UsageError(
            f"without a map_name, {name} draws a map that no seed decides, so a group would not share its task; "
            "examples/frozen_lake.py draws one in reset"
        )
    check_arguments(factory, arguments, f"env_args of {name}")
    return Source(name, functools.partial(_construct_registered, factory, arguments, spec, as_text), max_steps)


def _construct_registered(factory: Callable[..., Any], arguments: dict[str, Any], spec: EnvSpec, as_text: Any) -> Any:
    env: Any = factory(**snapshot(arguments))
    getattr(env, "unwrapped", env).spec = spec
    for wrapper in spec.additional_wrappers:
        env = load_object(wrapper.entry_point)(env=env, **(wrapper.kwargs or {}))
    return env if as_text is None else AsText(env, **as_text)
