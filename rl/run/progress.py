"""How far a run has come: a checkpoint's state.json."""

from dataclasses import dataclass, field
from typing import Any

from ..algorithms.shaping import Moments


@dataclass
class Progress:
    """All that a run must remember besides its tensors. Every random stream derives from the seed and these counts."""

    kl_coef: float
    step: int = 0
    tasks_played: int = 0
    updates: int = 0
    moments: Moments = field(default_factory=Moments)
    strategy: dict[str, Any] = field(default_factory=dict)
