"""The settings of a run. Each option is declared here once; file keys, flags and the reference page come from it.

Nothing here loads torch, so a mistake is reported at once.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from ...agents.memory.config import MemoryConfig, memory_settings
from ...agents.remote.api import is_api
from ...agents.settings import Settings, explained, keys_with, option
from ...envs import Isolation, UsageError
from ...envs.http.chat_api import checked_address
from ...envs.support.loading import load_module
from ...envs.support.redaction import remember
from ...envs.support.variables import require_secrets
from ...interactions.config import InteractionConfig
from ..algorithms.config import AlgorithmConfig, RowSource
from .saved import is_adapter, is_run, trained_weights
from .sections import BufferConfig, EvalConfig, LoraConfig, OptimizerConfig, VllmConfig
from .suggestions import refuse_unknown_keys

MOST_EPISODES = 2**18
"""In a step, all of which is held in memory."""


class RolloutConfig(Settings):
    """Who plays what: all that `turngym rollout` and `turngym eval` need."""

    model: Any = option(..., path="any", elsewhere="model_path model_name model_name_or_path")
    """A hub name, or the folder of a model or a run; for rollouts and evaluation also openai:NAME."""
    tokenizer: Any = option(None, path="any")
    """A hub name or a folder, if not the model's own."""
    env: Any = option(None, path="code", game=True)
    """A gymnasium id, file.py:Class, module:Class, an http:// address, or SUITE:ID."""
    env_args: dict[str, Any] = option({}, game=True)
    """Arguments for the environment's constructor. In a string, ${env:NAME} stands for an environment variable."""
    tasks: RowSource = option(
        None, path="any", game=True, elsewhere="dataset train_dataset train_files prompts taskset"
    )
    """A file of rows. Each group gets one as options["task"]."""
    reward: Any = option(
        None, path="code", named=True, game=True, elsewhere="reward_fn reward_funcs custom_reward_function"
    )
    """Without env: how the reply to a task's prompt is scored."""
    group_reward: Any = option(None, path="code")
    """file.py:function, from a group's episodes to a further reward for each."""
    groups: int = option(16, ge=1, elsewhere="train_batch_size batch_size num_rollouts")
    """Tasks in a step, over all ranks; rows or pairs when training on data. 128 for ppo and ilql."""
    group_size: int = option(8, ge=1, elsewhere="num_generations repeat_times n")
    """Episodes of each task. 1 for ppo, 16 for dapo, 32 for rft."""
    seed: int = option(0, ge=0)
    """Of tasks, samples and new weights."""
    output_dir: Path | None = option(
        None, free=True, elsewhere="output checkpoint_dir checkpoint_root_dir default_local_dir"
    )
    """Where results go; a new folder under runs/ if unset."""
    env_isolation: Isolation = option("thread", game=True, free=True)
    """Where environments run. A process can be killed when it hangs."""
    max_envs: int | None = option(None, ge=1, free=True)
    """Most live environments."""
    dtype: Literal["auto", "float32", "bfloat16"] = option("auto", elsewhere="bf16")
    """What the model computes in. Weights that train are always kept in float32."""
    device: str = option("auto", free=True)
    """cpu, cuda or cuda:N."""
    memory_fraction: float = option(0.8, gt=0, le=1, free=True)
    """Most of the free memory that the sampler's cache or the update may take. If they overlap, each gets half."""
    chat_template: str | None = None
    """A Jinja template in place of the model's."""
    chat_template_kwargs: dict[str, Any] = option({})
    """Variables for the template, such as enable_thinking."""
    base_url: Annotated[str, AfterValidator(lambda url: checked_address(url, "it"))] | None = option(
        None, only_for="api"
    )
    """For openai:NAME: the address of an OpenAI-compatible API, up to /v1; OpenAI's own if unset."""
    api_key_env: str | None = option(None, only_for="api")
    """The environment variable that holds its key; OPENAI_API_KEY for OpenAI's own."""
    max_requests: int = option(32, ge=1)
    """Most requests to it at a time."""
    reasoning_effort: str | None = option(None, only_for="api")
    """How hard it reasons, such as low or high. Its hidden reasoning counts toward max_response_length."""
    extra_body: dict[str, Any] = option({}, only_for="api")
    """More fields for each request to it. An empty string takes a field out, such as a seed that it refuses."""
    backend: Literal["builtin", "vllm"] = option("builtin", free=True, elsewhere="use_vllm")
    """What samples."""
    plugins: list[str] = option([], path="code")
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
        refuse_unknown_keys(values, type(self))
        if is_run(values.get("model")):
            values["model"] = trained_weights(values["model"])
        if (memory := memory_settings(values.get("model"), values.get("memory"))) is not None:
            values["memory"] = memory
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UsageError(explained(error)) from None

    @property
    def wraps_model(self) -> bool:
        """Whether the agent is built around `model`, with weights of its own, so that `model` alone does not play."""
        return self.memory is not None

    @property
    def loading(self) -> dict[str, Any]:
        """The keywords of `load_agent` that these settings give, other than `memory_fraction`."""
        keys = "tokenizer", "dtype", "device", "chat_template", "chat_template_kwargs", "memory", "seed"
        return {key: getattr(self, key) for key in keys}

    @model_validator(mode="after")
    def _check_playing(self) -> Self:
        if self.env is not None and self.reward is not None:
            raise ValueError("`reward` scores tasks that have no env, so it would be ignored; set one of the two")
        if self.interaction.output_dir is not None:
            raise ValueError("set output_dir at the top level, not under [interaction]")
        for key in "weaver_do_sample", "trigger_do_sample":
            # A live object with MemGen's `generate` has a memory of its own, and is passed these.
            if getattr(self.interaction, key) is not None and not self.memory and isinstance(self.model, str | Path):
                raise ValueError(f"interaction.{key} means nothing without [memory]")
        if self.memory and self.interaction.trigger_do_sample and not self.memory.trigger:
            raise ValueError("interaction.trigger_do_sample needs a trigger: set memory.trigger")
        for key, reader in keys_with("only_for", RolloutConfig).items():
            if reader == "api" and getattr(self, key) and not is_api(self.model):
                raise ValueError(
                    f"{key} is for a model named openai:NAME; "
                    "vLLM servers are vllm.urls, and a template's variables are chat_template_kwargs"
                )
        if self.backend == "vllm" and (is_api(self.model) or self.memory):
            raise ValueError("backend vllm serves a model's own weights, so it excludes openai:NAME and [memory]")
        return self


class TrainConfig(RolloutConfig):
    """A training run."""

    steps: int = option(
        100, ge=1, free=True, elsewhere="max_steps total_steps total_training_steps num_train_epochs total_epochs"
    )
    """How many times to play and update. Raising it continues a finished run."""
    data: RowSource = option(None, path="any")
    """For sft, dpo, ilql and mix: a file of episodes, chats or preference pairs, or a folder of episodes."""
    eval_interval: int = option(100, ge=0, free=True, elsewhere="eval_steps test_freq")
    """Evaluate first, last and every so many steps; 0 is never."""
    save_interval: int = option(25, ge=0, free=True, elsewhere="save_steps save_freq checkpoint_interval")
    """Save a checkpoint every so many steps; 0 is only at the end."""
    keep_checkpoints: int = option(2, ge=1, free=True, elsewhere="save_total_limit")
    """How many of the newest checkpoints are kept, besides the best."""
    token_budget: int | None = option(
        None,
        ge=1,
        free=True,
        elsewhere="per_device_train_batch_size gradient_accumulation_steps ppo_max_token_len_per_gpu",
    )
    """Tokens in a micro-batch (up to 4x under a long shared prompt); chosen if unset. It never changes the update."""
    trackers: list[Literal["tensorboard", "wandb"]] = option([], free=True, elsewhere="report_to logger tracker")
    """Where else the metrics go: tensorboard, wandb or both."""
    mode: Literal["both", "explore", "train", "bench"] = option("both", free=True)
    """Play and train, only play into the buffer, only train from it, or evaluate the run's checkpoints."""
    sync_interval: int = option(1, ge=1, free=True)
    """Steps from one set of weights for playing to the next."""
    sync_offset: int = option(0, ge=0, free=True)
    """How many steps playing runs ahead of training. 1 overlaps the two, with episodes that are one update stale."""
    shard: bool = option(False, free=True)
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
        self.check()
        return self

    def check(self) -> None:
        """Raise `UsageError` for settings that contradict each other, or under which a run would learn nothing."""
        self.algorithm.record.check_config(self)
        _check_scale(self)

    def check_algorithm(self) -> None:
        """What an algorithm refuses, unless its record has a `check_config` of its own."""
        if self.groups * self.group_size > MOST_EPISODES:
            raise UsageError(
                f"a step of {self.groups:,} groups of {self.group_size:,} is over the limit of {MOST_EPISODES:,} "
                "episodes, all of which are held in memory; lower groups or group_size, and raise steps"
            )
        self.algorithm.check()
        if self.algorithm.record.schema == "dpo" and self.group_size != 2:
            raise UsageError("a group of dpo is one pair, so group_size is 2; `groups` is the number of pairs a step")
        if self.algorithm.record.schema == "experience":
            _check_play(self)
        if self.memory:
            _check_memory(self, self.memory)


def _check_play(config: TrainConfig) -> None:
    settings, interaction = config.algorithm, config.interaction
    if config.buffer.replay and settings.is_built_in and settings.sample_strategy in ("remax", "rft"):
        raise UsageError(f"the sample strategy {settings.sample_strategy} has no use for buffer.replay")
    if config.data is not None and settings.is_built_in and settings.sample_strategy != "mix":
        raise UsageError(f"{settings.name} plays its own episodes and would ignore `data`; sft, ilql and mix read it")
    if config.data is None and settings.sample_strategy == "mix":
        raise UsageError("mix needs `data`, a file of expert episodes or chats")
    if interaction.top_p < 1 or interaction.top_k:
        raise UsageError(
            "training scores the whole distribution, so it cannot sample with interaction.top_p or "
            "interaction.top_k; set them under [eval]"
        )
    if interaction.temperature == 0:
        raise UsageError("training cannot explore at interaction.temperature 0; set it under [eval]")
    if config.group_size == 1 and settings.advantage in ("grpo", "rloo", "opmd", "gigpo"):
        raise UsageError(
            f"{settings.name} compares the episodes of a group, so group_size must be at least 2; "
            "ppo, reinforce++, remax and rebn learn from one"
        )


def _check_memory(config: TrainConfig, memory: MemoryConfig) -> None:
    algorithm, interaction = config.algorithm, config.interaction
    if config.lora:
        raise UsageError("[memory] keeps the model frozen, so it excludes [lora]; its own adapters have memory.r")
    text, decisions = memory.draws(interaction.weaver_do_sample, interaction.trigger_do_sample)
    if algorithm.record.schema == "experience" and not (text if memory.train == "weaver" else decisions):
        raise UsageError(f"the {memory.train} cannot explore with interaction.{memory.train}_do_sample off")
    if memory.trigger and algorithm.sample_strategy == "rft":
        raise UsageError("rft keeps only a sample's tokens, not the trigger's decisions: use grpo, or no trigger")
    reads_data = config.data is not None or algorithm.sft_warmup_steps
    if memory.train == "trigger" and (reads_data or algorithm.record.heads or algorithm.advantage == "none"):
        raise UsageError("the trigger learns from the rewards of its own episodes, with no data or critic: use grpo")
    if memory.train == "trigger" and algorithm.penalty_factor:
        raise UsageError("the trigger's actions are decisions, not a reply's tokens: set algorithm.penalty_factor to 0")


def _check_scale(config: TrainConfig) -> None:
    """What cannot be spread over servers, explorers or shards."""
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
