"""Playing agents against environments: the manager, its episodes and their files, and the padded batch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .config import InteractionConfig, Settings
from .endings import settled
from .episode import Episode, Turn, token_rewards
from .files import EpisodeWriter, read_episodes
from .manager import InteractionManager
from .summary import Summary

if TYPE_CHECKING:
    from .batch import InteractionDataProto, collate

__all__ = [
    "Episode",
    "EpisodeWriter",
    "InteractionConfig",
    "InteractionDataProto",
    "InteractionManager",
    "Settings",
    "Summary",
    "Turn",
    "collate",
    "read_episodes",
    "settled",
    "token_rewards",
]


def __getattr__(name: str) -> Any:
    if name not in ("InteractionDataProto", "collate"):  # these alone need torch
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".batch", __name__), name)
