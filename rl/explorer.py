"""Beside a trainer in another process: `explore` plays for it, and `bench` evaluates its checkpoints."""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file

from ..agents import ModelAgent
from ..envs import UsageError
from ..interactions import Episode, Summary
from ..interactions.episode import in_order
from .config.saved import checkpoints_in, step_of
from .config.settings import TrainConfig
from .evaluation import evaluate
from .experience.buffers import weights_file
from .experience.collector import Collector, TextFunction, model_agent
from .experience.weight_sync import VllmSync, WeightSync
from .learner.copies import ModelCopier
from .learner.weights import prepare
from .run.folder import RunFolder, append_line

Log = Callable[[dict[str, float]], Any]


def explore(
    config: TrainConfig, reward_fn: TextFunction | None = None, logit_mask: Any = None, log_fn: Log | None = None
) -> Summary:
    """Play what the trainer of `config.output_dir` asks for, until it has finished. `log_fn` hears of each claim.

    Until a trainer starts, only the steps that the first weights may play are played.
    """
    from .experience.database import Database  # It needs the extra `sql`.

    config = config.model_copy(update={"mode": "explore"})
    config.check()
    collector = Collector(config, reward_fn)
    collector.require_game()
    collector.split_off()
    database = Database(RunFolder(config, reward_fn=reward_fn))
    sync, summary, loaded = _weight_sync(config, logit_mask), Summary(), None
    with collector.pool, contextlib.closing(sync), database.exploring():
        if not config.algorithm.sft_warmup_steps:
            database.ask_for(range(min(config.most_stale + 1, config.steps) * config.groups))
        while numbers := database.claim():
            if (version := database.state().version) != loaded:
                _load(sync.trained, config, loaded := version)
                sync.capture()()
            played, unfinished = Summary(), defaultdict[int, list[Episode]](list)
            for episode in collector.play(sync.agent, config.interaction, numbers, config.group_size):
                unfinished[episode.group].append(episode)
                if len(unfinished[episode.group]) == config.group_size:
                    database.store(episode.group, in_order(unfinished.pop(episode.group)))
                summary.add(episode)
                played.add(episode)
            if log_fn:
                log_fn({"version": version, "groups": len(numbers), **played.metrics()})
    return summary


def bench(config: TrainConfig, log_fn: Log | None = None, **hooks: TextFunction) -> list[dict[str, float]]:
    """Evaluate each checkpoint of `config.output_dir` as [eval] says. `hooks` are `reward_fn` and `metric_fn`."""
    if config.output_dir is None:
        raise UsageError("mode bench needs the output_dir of a run")
    checkpoints = checkpoints_in(config.output_dir.expanduser())
    if not checkpoints:
        raise UsageError(f"{config.output_dir} has no checkpoints")
    results = []
    for checkpoint in checkpoints:
        if checkpoint.exists():  # A trainer that is still running prunes them.
            results.append({"step": step_of(checkpoint), **evaluate(config, model=str(checkpoint), **hooks)})
            append_line(checkpoint.parents[1] / "bench.jsonl", results[-1])
            if log_fn:
                log_fn(results[-1])
            gc.collect()  # The next model needs this one's memory.
    return results


def _weight_sync(config: TrainConfig, logit_mask: Any) -> WeightSync[Any]:
    agent = model_agent(config)
    if config.lora:
        agent.model = prepare(agent.model, config, agent.dtype).model
    if logit_mask is not None:
        agent.logit_mask = torch.as_tensor(logit_mask, dtype=torch.bool)
    if config.backend != "vllm":
        return WeightSync(agent, ModelCopier(agent.model), agent)
    return VllmSync(agent, ModelCopier(agent.model), config, lambda: weights_file(config, 0).parent)


def _load(agent: ModelAgent, config: TrainConfig, version: int) -> None:
    if version:
        weights = dict(agent.model.named_parameters())
        for name, tensor in load_file(weights_file(config, version)).items():
            weights[name].data.copy_(tensor)
    agent.version = version
