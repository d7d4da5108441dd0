"""The sections of settings that take a run beyond one process, and the combinations that cannot work."""

from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field

from ...agents.remote.api import is_api
from ...envs import UsageError
from ...envs.http.chat_api import checked_address
from ...interactions.config import Settings

if TYPE_CHECKING:
    from .settings import RolloutConfig, TrainConfig


def _without_password(source: str) -> str:
    if "://" in source and (":" in source.partition("://")[2].rpartition("@")[0] or "password=" in source):
        raise UsageError("settings are written to files, so put the password in PGPASSWORD or ~/.pgpass")
    return source


class VllmConfig(Settings):
    """The servers of backend vllm."""

    urls: list[Annotated[str, AfterValidator(lambda url: checked_address(url, "each"))]] = Field(default=[])
    """Addresses of running servers, whose weights will be replaced. Without any, servers are started and stopped."""
    devices: list[str] = Field(default=[])
    """A server is started for each entry, on those GPUs: "4,5" is one server on two. If unset, one shares the run's."""
    python: str | None = None
    """The interpreter that has vLLM, if not the run's own."""
    args: str = ""
    """Further arguments for the servers that are started, as on a command line. It may name ${env:NAME}."""
    timeout: float = Field(default=900, gt=0)
    """Seconds after which a server that has not answered counts as dead."""


class BufferConfig(Settings):
    """Where episodes wait between playing and training."""

    source: Annotated[str, AfterValidator(_without_password)] | None = None
    """For modes explore and train: a database URL, or for train a folder of episodes. SQLite in output_dir if unset."""
    replay: int = Field(default=0, ge=0)
    """Train again on this many earlier groups in each step: those of the highest priority."""
    decay: float = Field(default=2.0, ge=0)
    """A group's priority is its policy version, less this for each time that it was used."""
    capacity: int = Field(default=10000, ge=1)
    """Most episodes that are kept for replay. The groups of the lowest priority go first."""
    lease: float = Field(default=30, gt=0)
    """Seconds without a sign of life from an explorer, after which others take over its tasks."""
    timeout: float = Field(default=3600, gt=0)
    """Seconds that a trainer waits for its next group, and an explorer for work."""

    @property
    def is_file(self) -> bool:
        return self.source is not None and "://" not in self.source


def check_backend(config: RolloutConfig) -> None:
    if not is_api(config.model) and any(
        (config.base_url, config.api_key_env, config.reasoning_effort, config.extra_body)
    ):
        raise UsageError(
            "base_url, api_key_env, reasoning_effort and extra_body are for a model named openai:NAME; "
            "vLLM servers are vllm.urls, and a template's variables are chat_template_kwargs"
        )
    if config.backend == "vllm" and (is_api(config.model) or config.memory):
        raise UsageError("backend vllm serves a model's own weights, so it excludes openai:NAME and [memory]")


def check_scale(config: TrainConfig) -> None:
    """Raise `UsageError` for settings that contradict each other."""
    plays, buffer = config.algorithm.record.schema == "experience", config.buffer
    if is_api(config.model):
        raise UsageError(f"{config.model} has no weights to train; its episodes can be `data` for sft")
    if config.memory and (config.shard or config.most_stale or config.reads_buffer or buffer.replay):
        raise UsageError("[memory] trains on its own fresh episodes: it excludes shard, sync_*, buffers and explorers")
    if not plays and (config.mode == "explore" or buffer.source or buffer.replay):
        raise UsageError(f"{config.algorithm.name} learns from `data`, so it has no use for explorers or a buffer")
    if config.backend == "vllm" and config.algorithm.record.heads == "ilql":
        raise UsageError("ilql steers sampling with its Q heads, which vLLM does not have; use backend builtin")
    if buffer.source and config.mode == "both":
        raise UsageError("mode both plays its own episodes and would ignore buffer.source; set mode to train")
    if buffer.is_file and config.mode == "explore":
        raise UsageError("explorers write to a database; `turngym rollout` writes a folder of episodes")
    if config.output_dir is None and (config.mode == "bench" or (config.reads_buffer and not buffer.is_file)):
        raise UsageError(f"mode {config.mode} needs the output_dir that the run's processes share")
