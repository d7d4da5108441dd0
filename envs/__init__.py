"""Environments: the contract, and the ways to find and run them. Nothing here imports torch."""

from .adapters.as_text import AsText
from .contract import FIRST_EVALUATION_SEED, Action, End, Message, Observation, Step, Stop, ToolCall
from .pool.instance import Instance
from .pool.pool import EnvPool, Isolation
from .support.errors import CrashError, EnvError, UsageError
from .support.loading import load_object, name_of, require
from .support.values import plain_json, printable, to_json
from .tasks.files.reading import load_tasks
from .tasks.graders.answers import final_answer
from .tasks.graders.rewards import load_reward
from .tasks.task_env import TaskEnv, one_turn
from .tools.sandbox import Python
from .tools.search import Search
from .tools.tool_env import ToolEnv
from .tools.toolsets import Tool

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
