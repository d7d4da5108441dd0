"""Replay workloads: every system gets the same weights, prompts, observations and action lengths.

The weights are random, so an action ends at its scripted length and not at an end-of-turn token.
"""

import os
import random
from dataclasses import dataclass, replace
from typing import Any

QWEN = {"model_type": "qwen2", "vocab_size": 151936, "max_position_embeddings": 32768, "num_key_value_heads": 2}
LLAMA = {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192, "num_key_value_heads": 3}
_COMMON = {"vocab_size": 49152, "max_position_embeddings": 8192, "num_key_value_heads": 2, "pad_token_id": None}
QWEN3_5 = _COMMON | {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_value_heads": 16}
QWEN3_MOE = _COMMON | {"model_type": "qwen3_moe", "head_dim": 64, "moe_intermediate_size": 384}
QWEN3_MOE |= {"num_experts": 32, "num_experts_per_tok": 4}
GRANITE4 = _COMMON | {"model_type": "granitemoehybrid", "shared_intermediate_size": 2048, "mamba_n_heads": 48}
GRANITE4 |= {"mamba_d_state": 128, "num_local_experts": 0, "num_experts_per_tok": 0}
GRANITE4 |= {"layer_types": ["linear_attention"] * 5 + ["full_attention"] + ["linear_attention"] * 4}
GPT_OSS = _COMMON | {"model_type": "gpt_oss", "max_position_embeddings": 131072}
GPT_OSS |= {"num_local_experts": 16, "num_experts_per_tok": 4}


def _shape(family: dict[str, Any], layers: int, hidden: int, intermediate: int, heads: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    return family | sizes | {"num_attention_heads": heads, "tie_word_embeddings": True}


MODELS = {
    "smollm2-135m": _shape(LLAMA, 30, 576, 1536, 9),
    "smollm2-4-layers": _shape(LLAMA, 4, 576, 1536, 9),
    "qwen2.5-0.5b": _shape(QWEN, 24, 896, 4864, 14),
    "qwen2.5-1.5b": _shape(QWEN, 28, 1536, 8960, 12),
    # A few layers of each kind, since a peer's step of the whole model takes minutes on a CPU.
    "qwen3.5-4-layers": _shape(QWEN3_5, 4, 1024, 3584, 8),
    "qwen3-moe-small": _shape(QWEN3_MOE, 6, 768, 2048, 12),
    "granite4-10-layers": _shape(GRANITE4, 10, 768, 2048, 12),
    "gpt-oss-small": _shape(GPT_OSS, 4, 768, 768, 16),
    "tiny-qwen": _shape(QWEN, 2, 64, 128, 2),
}


@dataclass(frozen=True)
class Workload:
    model: str
    groups: int
    group_size: int
    system: int
    """Tokens that every episode shares."""
    task: int
    """Tokens that a group shares."""
    turns: tuple[int, int]
    """Fewest and most; uniform."""
    action_median: int
    """Action lengths are log-normal, with sigma 0.6."""
    action_cap: int
    observation: int


BASE = Workload("smollm2-4-layers", 2, 8, 128, 32, (3, 3), 6, 16, 24)
LAPTOP = Workload("smollm2-135m", 4, 8, 128, 32, (2, 6), 6, 16, 24)
WORKLOADS = {
    "laptop": LAPTOP,
    "delta": replace(LAPTOP, model="qwen3.5-4-layers"),
    "experts": replace(LAPTOP, model="qwen3-moe-small"),
    "mamba": replace(LAPTOP, model="granite4-10-layers"),
    "sinks": replace(LAPTOP, model="gpt-oss-small"),
    "game": Workload("qwen2.5-0.5b", 32, 8, 256, 64, (2, 8), 24, 64, 64),
    "tools": Workload("qwen2.5-1.5b", 16, 8, 768, 256, (1, 6), 96, 384, 256),
    # The code is tuned on `laptop` and never on these two, which show how far its figures carry.
    "maze": Workload("smollm2-135m", 2, 8, 96, 16, (6, 14), 3, 8, 12),
    "search": Workload("smollm2-135m", 3, 4, 256, 48, (1, 3), 20, 48, 48),
    "unshared": Workload("smollm2-135m", 16, 1, 0, 96, (1, 1), 24, 64, 0),
    "chat": Workload("smollm2-135m", 16, 1, 48, 24, (1, 3), 24, 64, 16),
    "pairs": Workload("smollm2-135m", 8, 1, 48, 24, (1, 3), 24, 64, 16),
    "base": BASE,
    "episodes-x10": replace(BASE, groups=20),
    "turns-x10": replace(BASE, turns=(30, 30)),
    "context-x10": replace(BASE, system=1280, task=320, observation=240),
    "smoke": Workload("tiny-qwen", 2, 2, 8, 4, (1, 3), 3, 6, 4),
}
GROWTH = ["base", "episodes-x10", "turns-x10", "context-x10"]
OFFLINE = {"sft": "chat", "dpo": "pairs"}


@dataclass(frozen=True)
class Script:
    """One episode's part that does not depend on the policy."""

    prompt: list[int]
    action_lengths: list[int]
    observations: list[list[int]]
    """One for each action; the last is empty."""
    reward: float

    def played(self, rng: random.Random) -> tuple[list[int], list[int]]:
        """The finished episode with random actions: its tokens, and 1 where the policy wrote them."""
        tokens, mask = list(self.prompt), [0] * len(self.prompt)
        for length, observation in zip(self.action_lengths, self.observations, strict=True):
            tokens += draw(rng, length) + observation
            mask += [1] * length + [0] * len(observation)
        return tokens, mask


def draw(rng: random.Random, count: int) -> list[int]:
    """Random tokens, none of them special."""
    return [rng.randrange(100, 40000) for _ in range(count)]


def scripts(workload: Workload, seed: int) -> list[Script]:
    """A step's episodes, group after group."""
    rng = random.Random(seed)
    system, out = draw(rng, workload.system), []
    for _ in range(workload.groups):
        prompt = system + draw(rng, workload.task)
        for _ in range(workload.group_size):
            turns = rng.randint(*workload.turns)
            lengths = [round(workload.action_median * rng.lognormvariate(0, 0.6)) for _ in range(turns)]
            observations = [draw(rng, workload.observation) for _ in range(turns - 1)]
            lengths = [max(2, min(workload.action_cap, length)) for length in lengths]
            out.append(Script(prompt, lengths, [*observations, []], rng.random()))
    return out


def brief(batch: list[Script]) -> list[Script]:
    """As many episodes, of a few tokens each: enough to warm up a system that compiles nothing."""
    return [Script(script.prompt[-4:], [2], [[]], script.reward) for script in batch]


@dataclass(frozen=True)
class Work:
    """What a step holds, in tokens."""

    tokens: int
    distinct: int
    """With every shared prompt counted once."""
    sampled: int
    longest: int
    """Most sampled in one episode."""
    attended: int
    """Pairs of a distinct token and a token that it sees."""


def count(batch: list[Script]) -> Work:
    """Count the work in a step, taking it that no two sampled replies start alike."""
    rng = random.Random(0)
    tokens = distinct = attended = 0
    previous: list[int] = []
    for ids in sorted(script.played(rng)[0] for script in batch):
        shared = len(os.path.commonprefix([previous, ids]))  # noqa: RUF071
        tokens, distinct, previous = tokens + len(ids), distinct + len(ids) - shared, ids
        attended += sum(range(shared + 1, len(ids) + 1))
    sampled = [sum(script.action_lengths) for script in batch]
    return Work(tokens, distinct, sum(sampled), max(sampled), attended)
