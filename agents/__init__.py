"""Agents: whatever plays a turn. `__init__.pyi` lists the public names. Torch is imported only when one needs it."""

import lazy_loader

from .model import threads as _threads  # noqa: F401  # Its settings must be made before torch loads.

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
