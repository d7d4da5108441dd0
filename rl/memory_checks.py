"""Settings that do not go with latent memory, refused before any model loads."""

from pathlib import Path
from typing import TYPE_CHECKING

from ..envs import UsageError

if TYPE_CHECKING:
    from .config import RolloutConfig, TrainConfig


def check_playing(config: "RolloutConfig") -> None:
    for key in "weaver_do_sample", "trigger_do_sample":
        # A live object with MemGen's `generate` has a memory of its own, and is passed these.
        if getattr(config.interaction, key) is not None and not config.memory and isinstance(config.model, str | Path):
            raise UsageError(f"interaction.{key} means nothing without [memory]")
    if config.memory and config.interaction.trigger_do_sample and not config.memory.trigger:
        raise UsageError("interaction.trigger_do_sample needs a trigger: set memory.trigger")


def check_training(config: "TrainConfig") -> None:
    if not (memory := config.memory):
        return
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
