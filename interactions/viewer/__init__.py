"""`turngym view`: a page of a run's curves and episodes, served or as one file."""

from .export import export
from .run import Run, open_runs
from .server import ViewServer

__all__ = ["Run", "ViewServer", "export", "open_runs"]
