"""The two ways that things go wrong: a mistake that stops the run, and a failure that costs one episode."""

from typing import Literal


class UsageError(ValueError):
    """A user's mistake. The message names the cause; the command line prints it alone and exits with 2."""


class EnvError(Exception):
    """An environment crashed, hung or paid a non-finite reward. The message holds its traceback."""

    def __init__(self, message: str, end: Literal["error", "timeout"] = "error") -> None:
        super().__init__(message)
        self.end: Literal["error", "timeout"] = end
