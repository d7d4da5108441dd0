"""`turngym view`: a page of a run's curves and episodes, served or as one file."""

from .assembly import export
from .reader import RunReader, open_runs
from .server import ViewServer

__all__ = ["RunReader", "ViewServer", "export", "open_runs"]
