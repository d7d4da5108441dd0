"""An agent without a model, for tests and for writing expert episodes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ..envs import UsageError
from .types import Reply, Request


class ScriptedAgent:
    """Plays a list of replies in every episode, repeating the last, or what a function makes of each request.

    A reply is a string, or an `Action` if it has tool calls. For chance, seed a generator with `request.seed`.
    """

    def __init__(self, script: Sequence[str] | Callable[[Request], Any]) -> None:
        if not callable(script) and (isinstance(script, str) or not script):
            raise UsageError("a script is a list of one or more replies, or a function from a request to a reply")
        self.script = script

    async def reply(self, request: Request) -> Reply | str:
        if not callable(self.script):
            return self.script[min(request.turn, len(self.script) - 1)]
        reply = self.script(request)
        return await reply if inspect.isawaitable(reply) else reply
