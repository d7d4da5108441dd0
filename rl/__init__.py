"""Training. Names are imported when first used, so that settings can be read and checked without loading torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .algorithms import Algorithm as Algorithm
    from .algorithms import register_algorithm as register_algorithm
    from .batch import Batch as Batch
    from .batch import Prediction as Prediction
    from .config import AlgorithmConfig as AlgorithmConfig
    from .config import RolloutConfig as RolloutConfig
    from .config import TrainConfig as TrainConfig
    from .config_files import read_settings as read_settings
    from .evaluation import evaluate as evaluate
    from .modes import bench as bench
    from .modes import explore as explore
    from .observers import Observer as Observer
    from .registry import register_advantage as register_advantage
    from .registry import register_loss as register_loss
    from .registry import register_sample_strategy as register_sample_strategy
    from .registry import register_trainer as register_trainer
    from .scoring import score as score
    from .shortcut import train as train
    from .strategies import SampleStrategy as SampleStrategy
    from .sweeps import sweep as sweep
    from .trainer import Trainer as Trainer

_EXPORTS = {
    "algorithms": ("Algorithm", "register_algorithm"),
    "batch": ("Batch", "Prediction"),
    "config": ("AlgorithmConfig", "RolloutConfig", "TrainConfig"),
    "config_files": ("read_settings",),
    "evaluation": ("evaluate",),
    "modes": ("bench", "explore"),
    "observers": ("Observer",),
    "registry": ("register_advantage", "register_loss", "register_sample_strategy", "register_trainer"),
    "scoring": ("score",),
    "shortcut": ("train",),
    "strategies": ("SampleStrategy",),
    "sweeps": ("sweep",),
    "trainer": ("Trainer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(name for names in _EXPORTS.values() for name in names)
