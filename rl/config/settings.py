"""The settings of a run. Each option is declared here once; file keys, flags and the reference page come from it.

Nothing here loads torch, so a mistake is reported at once.
"""

import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from ...agents.memory.config import MemoryConfig, memory_settings
from ...agents.settings import explained
from ...envs import Isolation, UsageError
from ...envs.http.chat_api import checked_address
from ...envs.support.loading import load_module
from ...envs.support.redaction import remember
from ...envs.support.variables import require_secrets
from ...interactions.config import InteractionConfig, Settings
from ..algorithms.config import AlgorithmConfig as AlgorithmConfig
from ..algorithms.config import Rows
from .checks import check_memory_playing
from .saved import is_adapter, is_run, trained_weights
from .scaling import BufferConfig, VllmConfig, check_backend, check_scale
from .suggestions import refuse_unknown_keys

TopP = Annotated[float, Field(gt=0, le=1)]


class OptimizerConfig(Settings):
    """AdamW."""

    lr: float | None = Field(default=None, ge=0)
    """Learning rate: 1e-6 if unset, or 1e-5 with LoRA or memory."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls towards min_lr over the run's steps."""
    warmup_steps: int = Field(default=0, ge=0)
    """The rate rises to lr over this many steps."""
    min_lr: float = Field(default=0.0, ge=0)
    """Where a falling schedule ends."""
    beta1: float = Field(default=0.9, ge=0, lt=1)
    """Decay of the mean gradient."""
    beta2: float = Field(default=0.999, ge=0, lt=1)
    """Decay of the mean squared gradient."""
    eps: float = Field(default=1e-8, gt=0)
    """Added to the denominator."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled weight decay."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Clip the gradient to this norm; 0 is no clipping."""


class LoraConfig(Settings):
    """Train low-rank adapters and freeze the rest. Naming the section, or any key of it, turns it on."""

    r: int = Field(default=16, ge=1)
    """Rank."""
    alpha: int = Field(default=32, ge=1)
    """An adapter's output is scaled by alpha / r."""
    target_modules: list[str] = Field(default=["all-linear"])
    """Names of the layers to adapt. In a mixture of experts, all-linear is those of attention."""


class EvalConfig(Settings):
    """Evaluation, on seeds that training never uses. A sampling key that holds a list evaluates once for each value."""

    env: Any = None
    """An environment in place of the run's."""
    env_args: dict[str, Any] = Field(default={})
    """Arguments laid over the run's."""
    tasks: Rows = None
    """The rows to evaluate on, whose questions training leaves out. If unset, a run holds out some of its own."""
    holdout: float = Field(default=0.05, ge=0, lt=1)
    """The part of the run's distinct questions that is held out, up to 256."""
    groups: int | None = Field(default=None, ge=1)
    """Tasks to play: each row once if unset, or 64 without rows."""
    group_size: int = Field(default=1, ge=1)
    """Episodes of each task, and the largest k of pass@k."""
    temperature: NonNegativeFloat | list[NonNegativeFloat] | None = None
    """Sampling temperature, in place of the run's; 0 is greedy."""
    top_p: TopP | list[TopP] | None = None
    """Sample from the likeliest tokens that make up this much probability."""
    top_k: NonNegativeInt | list[NonNegativeInt] | None = None
    """Sample from this many of the likeliest tokens; 20 for ilql if unset."""
    beta: float | list[float] = 4.0
    """ilql: how strongly the Q heads steer sampling."""


class RolloutConfig(Settings):
    """Who plays what: all that `turngym rollout` and `turngym eval` need."""

    model: Any
    """A hub name, or the folder of a model or a run; for rollouts and evaluation also openai:NAME."""
    tokenizer: Any = None
    """A hub name or a folder, if not the model's own."""
    env: Any = None
    """A gymnasium id, file.py:Class, module:Class, an http:// address, or SUITE:ID."""
    env_args: dict[str, Any] = Field(default={})
    """Arguments for the environment's constructor. In a string, ${env:NAME} stands for an environment variable."""
    tasks: Rows = None
    """A file of rows. Each group gets one as options["task"]."""
    reward: Any = None
    """Without env: how the reply to a task's prompt is scored."""
    group_reward: Any = None
    """file.py:function, from a group's episodes to a further reward for each."""
    groups: int = Field(default=16, ge=1)
    """Tasks in a step, over all ranks; rows or pairs when training on data. 128 for ppo and ilql."""
    group_size: int = Field(default=8, ge=1)
    """Episodes of each task. 1 for ppo, 16 for dapo, 32 for rft."""
    seed: int = Field(default=0, ge=0)
    """Of tasks, samples and new weights."""
    output_dir: Path | None = None
    """Where results go; a new folder under runs/ if unset."""
    env_isolation: Isolation = "thread"
    """Where environments run. A process can be killed when it hangs."""
    max_envs: int | None = Field(default=None, ge=1)
    """Most live environments."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the model computes in. Weights that train are always kept in float32."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    memory_fraction: float = Field(default=0.8, gt=0, le=1)
    """Most of the free memory that the sampler's cache or the update may take. If they overlap, each gets half."""
    chat_template: str | None = None
    """A Jinja template in place of the model's."""
    chat_template_kwargs: dict[str, Any] = Field(default={})
    """Variables for the template, such as enable_thinking."""
    base_url: Annotated[str, AfterValidator(lambda url: checked_address(url, "it"))] | None = None
    """For openai:NAME: the address of an OpenAI-compatible API, up to /v1; OpenAI's own if unset."""
    api_key_env: str | None = None
    """The environment variable that holds its key; OPENAI_API_KEY for OpenAI's own."""
    max_requests: int = Field(default=32, ge=1)
    """Most requests to it at a time."""
    reasoning_effort: str | None = None
    """How hard it reasons, such as low or high. Its hidden reasoning counts toward max_response_length."""
    extra_body: dict[str, Any] = Field(default={})
    """More fields for each request to it. An empty string takes a field out, such as a seed that it refuses."""
    backend: Literal["builtin", "vllm"] = "builtin"
    """What samples."""
    plugins: list[str] = Field(default=[])
    """Python files or modules to import first, which register algorithms and other parts."""
    interaction: InteractionConfig = Field(default_factory=InteractionConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    vllm: VllmConfig = Field(default_factory=VllmConfig)
    memory: MemoryConfig | None = None

    def __init__(self, **values: Any) -> None:
        remember(values)
        require_secrets(values)
        plugins = values.get("plugins", [])
        for plugin in plugins if isinstance(plugins, list) else []:
            load_module(str(plugin))
        refuse_unknown_keys(values, [*dict(options(type(self))), *sections(type(self))])
        if is_run(values.get("model")):
            values["model"] = trained_weights(values["model"])
        if (memory := memory_settings(values.get("model"), values.get("memory"))) is not None:
            values["memory"] = memory
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UsageError(explained(error)) from None

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.env is not None and self.reward is not None:
            raise ValueError("`reward` scores tasks that have no env, so it would be ignored; set one of the two")
        if self.interaction.output_dir is not None:
            raise ValueError("set output_dir at the top level, not under [interaction]")
        check_memory_playing(self)
        check_backend(self)
        return self


class TrainConfig(RolloutConfig):
    """A training run."""

    steps: int = Field(default=100, ge=1)
    """Rounds of playing and updating. Raising it continues a finished run."""
    data: Rows = None
    """For sft, dpo, ilql and mix: a file of episodes, chats or preference pairs, or a folder of episodes."""
    eval_interval: int = Field(default=100, ge=0)
    """Evaluate first, last and every so many steps; 0 is never."""
    save_interval: int = Field(default=25, ge=0)
    """Save a checkpoint every so many steps; 0 is only at the end."""
    keep_checkpoints: int = Field(default=2, ge=1)
    """How many of the newest checkpoints are kept, besides the best."""
    token_budget: int | None = Field(default=None, ge=1)
    """Tokens in a micro-batch (up to 4x under a long shared prompt); chosen if unset. It never changes the update."""
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default=[])
    """Where else the metrics go: tensorboard, wandb or both."""
    mode: Literal["both", "explore", "train", "bench"] = "both"
    """Play and train, only play into the buffer, only train from it, or evaluate the run's checkpoints."""
    sync_interval: int = Field(default=1, ge=1)
    """Steps from one set of weights for playing to the next."""
    sync_offset: int = Field(default=0, ge=0)
    """How many steps playing runs ahead of training. 1 overlaps the two, with episodes that are one update stale."""
    shard: bool = False
    """Under torchrun, divide weights, gradients and optimizer state among the ranks (FSDP2)."""
    trainer: str = "trainer"
    """A class that a plugin gave to register_trainer."""
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    lora: LoraConfig | None = None
    buffer: BufferConfig = Field(default_factory=BufferConfig)

    @property
    def most_stale(self) -> int:
        """How many updates older than the trainer's weights those that played a fresh episode may be."""
        return self.sync_offset + self.sync_interval - 1

    @property
    def trains_adapters(self) -> bool:
        """Whether the model's own weights stay frozen."""
        return bool(self.lora or self.memory) or is_adapter(self.model) or hasattr(self.model, "peft_config")

    @property
    def reads_buffer(self) -> bool:
        """Whether episodes are played in one process and trained on in another."""
        return self.mode in ("explore", "train") and self.algorithm.record.schema == "experience"

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        record = self.algorithm.record
        for key in {"groups", "group_size"} - self.model_fields_set:
            setattr(self, key, getattr(record, key))
        if self.optimizer.lr is None:
            self.optimizer = self.optimizer.model_copy(update={"lr": 1e-5 if self.trains_adapters else 1e-6})
        record.check_config(self)
        check_scale(self)
        return self


def sections(cls: type[Settings]) -> dict[str, type[Settings]]:
    """The keys of `cls` that are tables of further settings."""
    return {
        name: kind
        for name, field in cls.model_fields.items()
        for kind in typing.cast(tuple[Any, ...], (field.annotation, *typing.get_args(field.annotation)))
        if type(kind) is type(Settings) and issubclass(kind, Settings)
    }


def options(cls: type[Settings]) -> Iterator[tuple[str, FieldInfo]]:
    """Every option under its dotted name, the top level's first."""
    tables = sections(cls)
    yield from ((name, field) for name, field in cls.model_fields.items() if name not in tables)
    for table, kind in tables.items():
        yield from ((f"{table}.{name}", field) for name, field in options(kind))
