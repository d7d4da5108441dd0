"""From names to Python objects, and back. A file is imported once per process."""

import difflib
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import logging
import os
import re
import shlex
import site
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement

from .errors import UsageError
from .signatures import signature_of

_importing = threading.RLock()


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    # Some packages call `logging.basicConfig` when imported, which does nothing while the root has a handler.
    logging.root.addHandler(guard := logging.NullHandler())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"{error.name} is not installed: {how_to_install(extra)}") from error
    finally:
        logging.root.removeHandler(guard)


def how_to_install(extra: str) -> str:
    """The command that installs the packages of an extra, or why none can. It works wherever turngym came from."""
    packages = []
    for line in importlib.metadata.requires("turngym") or ():
        package, _, condition = line.partition(";")
        if f'extra == "{extra}"' in condition:
            if not Marker(condition).evaluate({"extra": extra}):
                version = f"{sys.version_info.major}.{sys.version_info.minor}"
                return f"{Requirement(package).name} has no build for Python {version} yet, so this needs Python 3.14"
            packages.append(package.strip())
    return f"pip install {shlex.join(packages)}"


def load_object(spec: Any) -> Any:
    """What `file.py:name` or `module:name` names. Anything but a string is returned as it is."""
    if not isinstance(spec, str):
        return spec
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise UsageError(f"{spec!r} names no object: write it as file.py:name or module:name")
    found = load_module(where)
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{where} has no {name!r}{suggestion(part, dir(found))}")
        found = getattr(found, part)
    return found


def load_module(where: str) -> ModuleType:
    """Import a `.py` file or a module by name. Either may import its neighbours."""
    is_file = where.endswith(".py")
    path = Path(where).expanduser().resolve()
    if is_file and not path.is_file():
        raise UsageError(f"there is no file {where} (looked for {path})")
    with _importing:
        folder = str(path.parent) if is_file else os.getcwd()
        if folder not in sys.path:
            sys.path.append(folder)
        try:
            return _import_file(path) if is_file else importlib.import_module(where)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"cannot import {where}:\n{format_error(error)}") from error


def _import_file(path: Path) -> ModuleType:
    unique = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    for name in (unique, path.stem, "__main__"):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[name]
    # The file keeps its own name if `import` would find it there, so that its neighbours get the same module.
    importlib.invalidate_caches()
    free = path.stem.isidentifier() and path.stem not in sys.modules
    usual = importlib.util.find_spec(path.stem) if free else None
    name = path.stem if usual and usual.origin == str(path) else unique
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def own_modules() -> dict[str, ModuleType]:
    """The user's own modules that have been imported, by their files: those that are not installed."""
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return {
        file: module
        for name, module in sys.modules.copy().items()
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and file.endswith(".py")
        and os.path.isabs(file)
        and getattr(module, "__name__", None) == name
        and name.partition(".")[0] not in ("turngym", "__main__")
        and not file.startswith(installed)
    }


def name_of(thing: Any) -> str:
    """The name under which a class, function or instance is recorded. A string is its own name."""
    if isinstance(thing, str | os.PathLike):
        return str(thing)
    if isinstance(thing, functools.partial):
        return name_of(thing.func)
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    return public_names(f"{named.__module__}:{named.__qualname__}")


def public_names(text: str) -> str:
    """`text` with turngym's own objects named by their package, as in `turngym.envs:ToolEnv`. Modules may move."""
    return re.sub(r"(?<![\w./])(turngym\.\w+)(\.\w+)+:", r"\1:", text)


def check_arguments(function: Callable[..., Any], arguments: Mapping[str, Any], what: str, positional: int = 0) -> None:
    """Refuse arguments that `function` could not be called with, before anything slow starts."""
    try:
        signature = signature_of(function)
    except ValueError:  # Some built-in callables have none.
        return
    try:
        signature.bind_partial(**arguments)  # First, as an unknown name says more than the missing one.
        signature.bind(*[None] * positional, **arguments)
    except TypeError as error:
        raise UsageError(f"{what}: {error}; it takes ({', '.join(signature.parameters)})") from None


def suggestion(word: str, known: Any) -> str:
    """The end of a message that offers the nearest of the `known` words, if one is near."""
    return question([*map(repr, difflib.get_close_matches(word, list(known), n=1))])


def question(meant: list[str]) -> str:
    """The end of a message that offers these."""
    return f"; did you mean {' or '.join(meant)}?" if meant else ""


def format_error(error: BaseException) -> str:
    """A traceback that starts at the user's code."""
    frames = error.__traceback__
    ours = (str(Path(__file__).parents[1]), "<frozen", os.path.dirname(importlib.__file__))
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
