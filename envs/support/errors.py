"""The ways that things go wrong: a mistake that stops the run, and failures that cost one episode."""

from typing import Literal

from .redaction import scrub


class UsageError(ValueError):
    """A user's mistake. The message names the cause; the command line prints it alone and exits with 2."""

    def __init__(self, message: str) -> None:
        super().__init__(scrub(str(message)))


class EnvError(Exception):
    """An episode cannot go on. Raised as it is, this is an outage, such as a lost server, and nothing is learned."""

    def __init__(self, message: str, end: Literal["error", "timeout"] = "error") -> None:
        super().__init__(scrub(str(message)))
        self.end: Literal["error", "timeout"] = end


class CrashError(EnvError):
    """An environment raised, died, hung or paid a non-finite reward. After a reply, it counts against the model."""
