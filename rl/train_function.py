"""`train`: a whole run from prompts and a reward function, or from samples, in one call."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..envs import UsageError
from .config.settings import TrainConfig
from .experience.collector import TextFunction
from .registry import TRAINERS
from .trainer import Trainer


def train(
    model_path: Any = None,
    reward_fn: TextFunction | None = None,
    samples: Sequence[Any] | None = None,
    rewards: Sequence[float] | None = None,
    prompts: Sequence[Any] | None = None,
    eval_prompts: Sequence[Any] | None = None,
    metric_fn: TextFunction | None = None,
    config: TrainConfig | None = None,
    stop_sequences: Sequence[str] | None = None,
    logit_mask: Any = None,
    **settings: Any,
) -> Trainer:
    """Train, and return the trainer. Further keywords are those of `TrainConfig`, in place of `config`.

    Unless one is named, the algorithm is ppo given `reward_fn`, ilql given `samples` and `rewards`, and sft given only
    `samples`. A sample is a string, strings that alternate between prompt and output, or chat messages.
    """
    if config is not None and settings:
        raise UsageError(f"give settings either as `config` or as keywords, not both: {', '.join(settings)}")
    if rewards is not None:
        if samples is None or len(samples) != len(rewards):
            raise UsageError("`rewards` needs `samples`, one for each")
        rows = (s if isinstance(s, Mapping) else {"text" if isinstance(s, str) else "messages": s} for s in samples)
        samples = [{**row, "reward": float(reward)} for row, reward in zip(rows, rewards, strict=True)]
    named = {"model": model_path, "tasks": prompts, "data": samples}
    given: dict[str, Any] = {key: value for key, value in named.items() if value is not None}
    if config is None:
        implied = "ppo" if reward_fn else "ilql" if rewards is not None else "sft" if samples is not None else "grpo"
        algorithm = settings.get("algorithm", {})
        settings["algorithm"] = {"name": implied, **algorithm} if isinstance(algorithm, Mapping) else algorithm
    config = TrainConfig(**(settings if config is None else dict(config)) | given)
    if eval_prompts is not None:
        config.eval = config.eval.model_copy(update={"tasks": eval_prompts})
    trainer: Trainer = TRAINERS[config.trainer](config, reward_fn, metric_fn, logit_mask, stop_sequences)
    trainer.learn()
    return trainer
