"""Environments: the contract, and the ways to find and run them. Nothing here imports torch."""

from .contract import Action, End, Message, Observation, Step, Stop, ToolCall
from .errors import EnvError, UsageError

__all__ = ["Action", "End", "EnvError", "Message", "Observation", "Step", "Stop", "ToolCall", "UsageError"]
