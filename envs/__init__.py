"""Environments: the contract, and the ways to find and run them. Nothing here imports torch."""

from .as_text import AsText
from .contract import FIRST_EVALUATION_SEED, Action, End, Message, Observation, Step, Stop, ToolCall
from .errors import CrashError, EnvError, UsageError
from .instance import Instance
from .loading import load_object, name_of, require
from .pool import EnvPool, Isolation
from .rewards import final_answer, load_reward
from .sandbox import Python
from .search import Search
from .task_env import TaskEnv, one_turn
from .tasks import load_tasks
from .tools import ToolEnv
from .toolsets import Tool
from .values import plain_json, printable, to_json

__all__ = [
    "FIRST_EVALUATION_SEED",
    "Action",
    "AsText",
    "CrashError",
    "End",
    "EnvError",
    "EnvPool",
    "Instance",
    "Isolation",
    "Message",
    "Observation",
    "Python",
    "Search",
    "Step",
    "Stop",
    "TaskEnv",
    "Tool",
    "ToolCall",
    "ToolEnv",
    "UsageError",
    "final_answer",
    "load_object",
    "load_reward",
    "load_tasks",
    "name_of",
    "one_turn",
    "plain_json",
    "printable",
    "require",
    "to_json",
]
