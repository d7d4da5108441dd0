"""Agents: whatever plays a turn. Torch is imported only when a model is loaded."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .scripted import ScriptedAgent
from .types import Agent, ContextFullError, Reply, Request, Sampling, TokenSequence, Transcript

if TYPE_CHECKING:
    from .loading import load_agent
    from .model_agent import ModelAgent

# OpenMP reads this as torch loads. Its threads otherwise spin for so long that a second process slows both tenfold.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")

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
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
