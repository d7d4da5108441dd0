"""Playing agents against environments: the manager, its episodes and their files, and the padded batch.

`__init__.pyi` lists the public names. Each is imported when first used, and only the padded batch needs torch.
"""

import lazy_loader

from .. import agents as _agents  # noqa: F401  # Its settings for threads must be made before torch loads.

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
