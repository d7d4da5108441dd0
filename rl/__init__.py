"""Training. Names are imported when first used, so that settings can be read and checked without loading torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .algorithms.batch import Batch as Batch
    from .algorithms.batch import Prediction as Prediction
    from .algorithms.records import Algorithm as Algorithm
    from .algorithms.records import register_algorithm as register_algorithm
    from .algorithms.registry import register_advantage as register_advantage
    from .algorithms.registry import register_loss as register_loss
    from .algorithms.registry import register_sample_strategy as register_sample_strategy
    from .algorithms.registry import register_trainer as register_trainer
    from .config.files import read_settings as read_settings
    from .config.settings import AlgorithmConfig as AlgorithmConfig
    from .config.settings import RolloutConfig as RolloutConfig
    from .config.settings import TrainConfig as TrainConfig
    from .evaluation import evaluate as evaluate
    from .experience.strategies import SampleStrategy as SampleStrategy
    from .explorer import bench as bench
    from .explorer import explore as explore
    from .learner.scoring import score as score
    from .run.observers import Observer as Observer
    from .run.sweeps import sweep as sweep
    from .train_function import train as train
    from .trainer import Trainer as Trainer

_EXPORTS = {
    "algorithms.records": ("Algorithm", "register_algorithm"),
    "algorithms.batch": ("Batch", "Prediction"),
    "config.settings": ("AlgorithmConfig", "RolloutConfig", "TrainConfig"),
    "config.files": ("read_settings",),
    "evaluation": ("evaluate",),
    "explorer": ("bench", "explore"),
    "run.observers": ("Observer",),
    "algorithms.registry": ("register_advantage", "register_loss", "register_sample_strategy", "register_trainer"),
    "learner.scoring": ("score",),
    "train_function": ("train",),
    "experience.strategies": ("SampleStrategy",),
    "run.sweeps": ("sweep",),
    "trainer": ("Trainer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(name for names in _EXPORTS.values() for name in names)
