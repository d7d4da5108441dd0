"""Environments: the contract, and the ways to find and run them. Nothing here imports torch.

`__init__.pyi` lists the public names. Each is imported when first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
