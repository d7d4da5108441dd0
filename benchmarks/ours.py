"""turngym, as a user runs it: the public `Trainer` with its defaults, on a gymnasium environment that plays in text."""

import json
import tempfile
import threading
import warnings
from pathlib import Path
from typing import Any

import gymnasium

from turngym.interactions import read_episodes
from turngym.rl import TrainConfig, Trainer

from .clock import Seconds, Steps
from .dialogues import conversations, preferences
from .models import DEVICE, folder, spell, tokenizer_in
from .workloads import Script, Workload, count


class _Dealer:
    """Hands each episode a script. Episodes that were reset with one seed are a group, and get one group's scripts."""

    def __init__(self, steps: Steps, group_size: int) -> None:
        self._groups = (batch[at : at + group_size] for batch in steps for at in range(0, len(batch), group_size))
        self._dealt: dict[int | None, list[Script]] = {}
        self._lock = threading.Lock()

    def deal(self, seed: int | None) -> Script:
        with self._lock:
            if seed not in self._dealt:
                self._dealt[seed] = next(self._groups)
            return self._dealt[seed].pop()


class _Replay(gymnasium.Env):
    def __init__(self, dealer: _Dealer) -> None:
        self.dealer = dealer

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict]:
        self.script, self.turn = self.dealer.deal(seed), 0
        return spell(self.script.prompt), {"max_tokens": self.script.action_lengths[0]}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        observation, self.turn = spell(self.script.observations[self.turn]), self.turn + 1
        if self.turn == len(self.script.action_lengths):
            return observation, self.script.reward, True, False, {}
        return observation, 0.0, False, False, {"max_tokens": self.script.action_lengths[self.turn]}


def _train(output: str, halves: list[str], **settings: Any) -> Seconds:
    warnings.filterwarnings("error", "the model runs uncompiled")
    settings |= {"tokenizer": tokenizer_in(settings["model"]), "eval_interval": 0, "save_interval": 0}
    trainer = Trainer(TrainConfig(output_dir=output, **settings))
    if DEVICE == "cuda" and "CUDA graphs" not in trainer.agent.path:
        raise RuntimeError(f"this would time the fallback: {trainer.agent.path}")
    trainer.learn()
    metrics = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
    if not all(step["grad_norm"] > 0 for step in metrics):
        raise RuntimeError("a step had nothing to learn, so its time would mean nothing")
    return {half: [step[f"time/{half}"] for step in metrics] for half in halves}


def grpo(workload: Workload, steps: Steps, dtype: str) -> Seconds:
    """Whole steps. Afterwards, the episodes on disk are checked to hold exactly the tokens that the peers are given."""
    dealer = _Dealer(steps, workload.group_size)
    with tempfile.TemporaryDirectory() as output:
        seconds = _train(
            output,
            ["rollout", "update"],
            model=folder(workload.model),
            dtype=dtype,
            env=lambda: _Replay(dealer),
            steps=len(steps),
            groups=workload.groups,
            group_size=workload.group_size,
            algorithm={"name": "grpo" if workload.group_size > 1 else "reinforce++"},
            interaction={"max_prompt_length": 8192},
        )
        for batch, path in zip(steps, sorted(Path(output, "episodes").glob("step-*.jsonl")), strict=True):
            masks = [sequence.mask for episode in read_episodes(path) for sequence in episode.sequences]
            played, work = (sum(map(len, masks)), sum(map(sum, masks))), count(batch)
            if played != (work.tokens, work.sampled):
                raise RuntimeError(f"played {played[0]} tokens, {played[1]} of them sampled, instead of {work}")
    return seconds


def _offline(algorithm: str, rows: list[dict], workload: Workload, steps: Steps, dtype: str) -> Seconds:
    settings = {"model": folder(workload.model, chat=True), "dtype": dtype, "algorithm": {"name": algorithm}}
    with tempfile.TemporaryDirectory() as output:
        seconds = _train(output, ["rollout", "update"], data=rows, steps=len(steps), groups=len(rows), **settings)
    return {"update": [reading + learning for reading, learning in zip(*seconds.values(), strict=True)]}


def sft(workload: Workload, steps: Steps, dtype: str) -> Seconds:
    return _offline("sft", conversations(steps[1]), workload, steps, dtype)


def dpo(workload: Workload, steps: Steps, dtype: str) -> Seconds:
    return _offline("dpo", preferences(steps[1]), workload, steps, dtype)
