"""Reading and pickling users' functions, whose annotations may name things imported only under `TYPE_CHECKING`."""

import inspect
import io
import sys
import typing
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import cloudpickle

from .errors import UsageError


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A function's signature. An annotation that cannot be evaluated is left as a forward reference."""
    try:
        return inspect.signature(function)
    except NameError, AttributeError, TypeError:
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)


def evaluated(annotation: Any, function: Callable[..., Any]) -> Any:
    """One annotation of `function`, with its text and forward references evaluated. Raises `NameError` if it cannot."""
    function = inspect.unwrap(getattr(function, "func", function))
    names = getattr(function, "__globals__", None) or vars(sys.modules[function.__module__])
    holder = SimpleNamespace(__annotations__={"it": annotation})
    return typing.get_type_hints(holder, names, include_extras=True)["it"]


def pickled(value: Any) -> bytes:
    """`value` for another process, with the code of whatever that could not import."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def recipe_of(name: str, value: Any) -> bytes:
    """`pickled`, for the user's own environment, whose mistake it is if that fails."""
    try:
        return pickled(value)
    except Exception as error:
        raise UsageError(
            f"{name} cannot be sent to another process: {error}. Create such objects inside the environment"
        ) from None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        try:
            return super().reducer_override(obj)
        except NameError:  # cloudpickle evaluates the annotations of each function whose code it sends
            obj.__annotations__ = _portable_annotations(obj)
            return super().reducer_override(obj)


def _portable_annotations(function: Callable[..., Any]) -> dict[str, Any]:
    """A function's annotations, with text in place of those that cannot be evaluated."""
    from annotationlib import Format, get_annotations

    annotations = get_annotations(function, format=Format.STRING)
    for name, annotation in get_annotations(function, format=Format.FORWARDREF).items():
        with suppress(NameError):
            annotations[name] = evaluated(annotation, function)
    return annotations
