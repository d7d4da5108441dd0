"""The sections of a run's settings that have no room of their own: the optimizer, LoRA, evaluation, vLLM and buffer."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt

from ...agents.settings import Settings, option
from ...envs import UsageError
from ...envs.http.chat_api import checked_address
from ..algorithms.config import RowSource

TopP = Annotated[float, Field(gt=0, le=1)]


class OptimizerConfig(Settings):
    """AdamW."""

    lr: float | None = option(None, ge=0, flag="--lr", elsewhere="learning_rate")
    """Learning rate: 1e-6 if unset, or 1e-5 with LoRA or memory."""
    schedule: Literal["constant", "linear", "cosine"] = option("constant", elsewhere="lr_scheduler_type")
    """How the rate falls towards min_lr over the run's steps."""
    warmup_steps: int = option(0, ge=0)
    """The rate rises to lr over this many steps."""
    min_lr: float = option(0.0, ge=0)
    """Where a falling schedule ends."""
    beta1: float = option(0.9, ge=0, lt=1)
    """Decay of the mean gradient."""
    beta2: float = option(0.999, ge=0, lt=1)
    """Decay of the mean squared gradient."""
    eps: float = option(1e-8, gt=0)
    """Added to the denominator."""
    weight_decay: float = option(0.0, ge=0)
    """Decoupled weight decay."""
    max_grad_norm: float = option(1.0, ge=0, elsewhere="grad_clip")
    """Clip the gradient to this norm; 0 is no clipping."""


class LoraConfig(Settings):
    """Train low-rank adapters and freeze the rest. Naming the section, or any key of it, turns it on."""

    r: int = option(16, ge=1, elsewhere="lora_rank use_peft peft_config")
    """Rank."""
    alpha: int = option(32, ge=1)
    """An adapter's output is scaled by alpha / r."""
    target_modules: list[str] = option(["all-linear"])
    """Names of the layers to adapt. In a mixture, all-linear is those of attention, and experts adds the experts."""


class EvalConfig(Settings):
    """Evaluation, on seeds that training never uses. A sampling key that holds a list evaluates once for each value."""

    env: Any = option(None, path="code")
    """An environment in place of the run's."""
    env_args: dict[str, Any] = option({})
    """Arguments laid over the run's."""
    tasks: RowSource = option(None, path="any", elsewhere="eval_dataset val_files eval_prompts eval_tasksets")
    """The rows to evaluate on, whose questions training leaves out. If unset, a run holds out some of its own."""
    holdout: float = option(0.05, ge=0, lt=1)
    """The part of the run's distinct questions that is held out, up to 256."""
    groups: int | None = option(None, ge=1)
    """Tasks to play: each row once if unset, or 64 without rows."""
    group_size: int = option(1, ge=1)
    """Episodes of each task, and the largest k of pass@k."""
    temperature: NonNegativeFloat | list[NonNegativeFloat] | None = None
    """Sampling temperature, in place of the run's; 0 is greedy."""
    top_p: TopP | list[TopP] | None = None
    """Sample from the likeliest tokens that make up this much probability."""
    top_k: NonNegativeInt | list[NonNegativeInt] | None = None
    """Sample from this many of the likeliest tokens; 20 for ilql if unset."""
    beta: float | list[float] = 4.0
    """ilql: how strongly the Q heads steer sampling."""


def _without_password(source: str) -> str:
    if "://" in source and (":" in source.partition("://")[2].rpartition("@")[0] or "password=" in source):
        raise UsageError("settings are written to files, so put the password in PGPASSWORD or ~/.pgpass")
    return source


class VllmConfig(Settings):
    """The servers of backend vllm."""

    urls: list[Annotated[str, AfterValidator(lambda url: checked_address(url, "each"))]] = option([], free=True)
    """Addresses of running servers, whose weights will be replaced. Without any, servers are started and stopped."""
    devices: list[str] = option([], free=True)
    """A server is started for each entry, on those GPUs: "4,5" is one server on two. If unset, one shares the run's."""
    python: str | None = option(None, free=True)
    """The interpreter that has vLLM, if not the run's own."""
    args: str = option("", free=True)
    """Further arguments for the servers that are started, as on a command line. It may name ${env:NAME}."""
    timeout: float = option(900, gt=0, free=True)
    """Seconds after which a server that has not answered counts as dead."""


class BufferConfig(Settings):
    """Where episodes wait between playing and training."""

    source: Annotated[str, AfterValidator(_without_password)] | None = option(None, path="any")
    """For modes explore and train: a database URL, or for train a folder of episodes. SQLite in output_dir if unset."""
    replay: int = option(0, ge=0)
    """Train again on this many earlier groups in each step: those of the highest priority."""
    decay: float = option(2.0, ge=0)
    """A group's priority is its policy version, less this for each time that it was used."""
    capacity: int = option(10000, ge=1)
    """Most episodes that are kept for replay. The groups of the lowest priority go first."""
    lease: float = option(30, gt=0, free=True)
    """Seconds without a sign of life from an explorer, after which others take over its tasks."""
    timeout: float = option(3600, gt=0, free=True)
    """Seconds that a trainer waits for its next group, and an explorer for work."""

    @property
    def is_file(self) -> bool:
        return self.source is not None and "://" not in self.source
