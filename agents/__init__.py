"""Agents: whatever plays a turn. Torch is imported only when a model is loaded."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .model.threads import release_threads
from .scripted import ScriptedAgent
from .types import Agent, ContextFullError, Reply, Request, Sampling, TokenSequence, Transcript

if TYPE_CHECKING:
    from .loading import load_agent
    from .model_agent import ModelAgent

_LAZY = {"load_agent": ".loading", "ModelAgent": ".model_agent"}

__all__ = [
    "Agent",
    "ContextFullError",
    "ModelAgent",
    "Reply",
    "Request",
    "Sampling",
    "ScriptedAgent",
    "TokenSequence",
    "Transcript",
    "load_agent",
    "release_threads",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
