"""Environments: the contract, and the ways to find and run them. Nothing here imports torch."""

from .contract import Action, End, Message, Observation, Step, Stop, ToolCall
from .errors import EnvError, UsageError
from .instance import Instance
from .loading import load_object, name_of, require
from .pool import EnvPool, Isolation
from .task_env import TaskEnv, one_turn
from .tasks import load_tasks
from .values import plain_json, printable

__all__ = [
    "Action",
    "End",
    "EnvError",
    "EnvPool",
    "Instance",
    "Isolation",
    "Message",
    "Observation",
    "Step",
    "Stop",
    "TaskEnv",
    "ToolCall",
    "UsageError",
    "load_object",
    "load_tasks",
    "name_of",
    "one_turn",
    "plain_json",
    "printable",
    "require",
]
