"""Which source of episodes a run's settings ask for."""

from ...envs import UsageError
from ..config.settings import TrainConfig
from .buffers import FromDatabase, FromFiles
from .overlap import PlayedAhead
from .source import EpisodeSource, PlayedNow


def source_for(config: TrainConfig) -> type[EpisodeSource]:
    if config.mode in ("explore", "bench"):
        raise UsageError(f"mode {config.mode} trains nothing; in Python it is turngym.rl.{config.mode}(config)")
    if config.reads_buffer:
        return FromFiles if config.buffer.is_file else FromDatabase
    return PlayedAhead if config.most_stale else PlayedNow
