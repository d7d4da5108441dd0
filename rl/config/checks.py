"""Settings under which a run would learn nothing, or something other than they say. Nothing here loads torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from ...envs import UsageError

if TYPE_CHECKING:
    from .settings import AlgorithmConfig, RolloutConfig, TrainConfig

MOST_EPISODES = 2**18
"""In a step, all of which is held in memory."""

_SHAPING = "cliprange_reward scale_reward ref_std mask_truncated penalty_factor cache_length kl_penalty_fn"
_CLIP = "clip_range_low clip_range_high"
_READS = {
    "advantage": {
        "none": "",
        **dict.fromkeys(("rloo", "remax"), _SHAPING),
        **dict.fromkeys(("reinforce++", "rebn"), f"{_SHAPING} gamma"),
        **dict.fromkeys(("gae", "ppo"), f"{_SHAPING} gamma lam"),
        "grpo": f"{_SHAPING} epsilon std_cal_level",
        "opmd": f"{_SHAPING} tau opmd_baseline",
        "gigpo": f"{_SHAPING} gamma epsilon omega fnorm",
    },
    "loss": {
        "sft": "",
        **dict.fromkeys(("gspo", "cispo"), _CLIP),
        "ppo": f"{_CLIP} clip_ratio_c",
        "mix": f"{_CLIP} clip_ratio_c mu",
        "opmd": "tau",
        "dpo": "beta label_smoothing",
        "ilql": "gamma tau beta cql_scale awac_scale alpha steps_for_target_q_sync two_qs",
    },
    "sample_strategy": {
        **dict.fromkeys(("default", "warmup", "dpo", "remax"), ""),
        "dapo": "max_rounds",
        "mix": "expert_data_ratio",
        "rft": "n_improve_steps start_percentile end_percentile",
    },
}
"""For each built-in part, the options that are there for it. What a user's own part reads is not known."""


def check_algorithm(config: TrainConfig) -> None:
    settings, record = config.algorithm, config.algorithm.record
    if config.groups * config.group_size > MOST_EPISODES:
        raise UsageError(
            f"a step of {config.groups:,} groups of {config.group_size:,} is over the limit of {MOST_EPISODES:,} "
            "episodes, all of which are held in memory; lower groups or group_size, and raise steps"
        )
    if all(getattr(settings, kind) in parts for kind, parts in _READS.items()):
        _check_parts(config)
        _check_options(settings)
    if settings.sft_warmup_steps and settings.sft_warmup_dataset is None:
        raise UsageError("algorithm.sft_warmup_steps needs algorithm.sft_warmup_dataset")
    if settings.sft_warmup_steps and settings.sample_strategy == "default":
        raise UsageError('the sample strategy "default" has no warm-up; set algorithm.sample_strategy to "warmup"')
    if record.schema == "dpo" and config.group_size != 2:
        raise UsageError("a group of dpo is one pair, so group_size is 2; `groups` is the number of pairs a step")
    if record.schema == "experience":
        _check_play(config)
    if config.memory:
        _check_memory_training(config)


def _check_parts(config: TrainConfig) -> None:
    """Advantages, losses and strategies can be swapped, but some need one another."""
    settings, record = config.algorithm, config.algorithm.record
    advantage, loss, strategy = settings.advantage, settings.loss, settings.sample_strategy
    plays = record.schema == "experience"
    uses = "needs" if advantage == "none" else "would ignore"
    rules = [
        (advantage in ("gae", "ppo") and not record.use_critic, f"the advantage {advantage} needs a value head"),
        (record.use_critic and advantage not in ("gae", "ppo"), "its value head learns only from the advantage gae"),
        (advantage == "remax" and strategy != "remax", "the advantage remax needs the sample strategy remax"),
        (advantage != "none" and (not plays or strategy == "rft"), "its rows are data, which has no advantages"),
        ((advantage == "none") != (loss in ("sft", "dpo", "ilql")), f"the loss {loss} {uses} an advantage"),
        (loss == "dpo" and record.schema != "dpo", "the loss dpo needs pairs"),
        (loss == "ilql" and record.heads != "ilql", "the loss ilql needs Q heads"),
        ((loss == "mix") != (strategy == "mix"), "the loss mix and the sample strategy mix need each other"),
        (not plays and strategy in ("dapo", "remax", "rft"), f"the sample strategy {strategy} plays, and it does not"),
        (config.buffer.replay and strategy in ("remax", "rft"), f"{strategy} has no use for buffer.replay"),
    ]
    for cause in (cause for broken, cause in rules if broken):
        raise UsageError(f"the parts of {record.name} do not fit together as they are set: {cause}")
    if plays and config.data is not None and strategy != "mix":
        raise UsageError(f"{record.name} plays its own episodes and would ignore `data`; sft, ilql and mix read it")


def _check_options(settings: AlgorithmConfig) -> None:
    """Other libraries have `beta` and `epsilon` too, with other meanings."""
    unread = {key for parts in _READS.values() for keys in parts.values() for key in keys.split()}
    unread -= {key for kind, parts in _READS.items() for key in parts[getattr(settings, kind)].split()}
    unread |= set() if settings.record.use_critic else {"vf_coef", "cliprange_value"}
    unread |= set() if settings.advantage != "none" else {"kl_target"}
    unread |= set() if settings.use_reference or not settings.kl_coef else {"kl_coef", "kl_target"}
    for key in sorted(unread & settings.changes(settings.model_dump(include=unread | {"name"})).keys()):
        hint = {"beta": "; the weight of a KL term is kl_coef", "kl_coef": " without a kl_loss_fn or kl_penalty_fn"}
        raise UsageError(f"{settings.name} would ignore algorithm.{key}{hint.get(key, '')}")
    if settings.epsilon >= 0.1:
        raise UsageError("algorithm.epsilon only guards a division; the ratio is clipped by clip_range_low and _high")


def _check_play(config: TrainConfig) -> None:
    settings, interaction = config.algorithm, config.interaction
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


def check_memory_playing(config: RolloutConfig) -> None:
    for key in "weaver_do_sample", "trigger_do_sample":
        # A live object with MemGen's `generate` has a memory of its own, and is passed these.
        if getattr(config.interaction, key) is not None and not config.memory and isinstance(config.model, str | Path):
            raise UsageError(f"interaction.{key} means nothing without [memory]")
    if config.memory and config.interaction.trigger_do_sample and not config.memory.trigger:
        raise UsageError("interaction.trigger_do_sample needs a trigger: set memory.trigger")


def _check_memory_training(config: TrainConfig) -> None:
    memory, algorithm, interaction = config.memory, config.algorithm, config.interaction
    assert memory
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
