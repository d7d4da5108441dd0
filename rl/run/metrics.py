"""What is logged of a step: its part of metrics.jsonl, and in `advantages/` what each episode was taught."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import torch

from ...interactions import Episode, Summary, settled
from ..algorithms.batch import Batch
from ..algorithms.losses import kl

FORMAT = 1


def play_stats(episodes: list[Episode]) -> dict[str, float]:
    """What the environments paid, before any strategy chose among episodes."""
    if not episodes:
        return {}
    rewards = Counter(group for group, _ in {(each.group, each.reward) for each in settled(episodes)})
    mixed = {"groups/mixed": sum(count > 1 for count in rewards.values()) / len(rewards)}
    return Summary(episodes).metrics() | (mixed if len({each.group for each in episodes}) < len(episodes) else {})


def policy_stats(batch: Batch, has_reference: bool) -> dict[str, float]:
    """What the step's log-probs, from before its update, say of the policy."""
    sampled, stats = batch.sampled & ~batch.expert_mask[:, None], {}
    known, scored = sampled & ~batch.rollout_logprobs.isnan(), sampled & batch.scored[:, None]
    if known.any():
        stats["entropy"] = -batch.rollout_logprobs[known].mean()
    if (both := known & scored).any():
        stats["logprob_gap"] = (batch.old_logprobs - batch.rollout_logprobs)[both].abs().mean()
    if has_reference and scored.any():
        stats["kl"] = kl(batch.old_logprobs - batch.ref_logprobs, "k3")[scored].sum() / scored.any(1).sum()
    return {name: float(value) for name, value in stats.items()}


def log_advantages(folder: Path, step: int, batch: Batch) -> None:
    """Append a line for each sampled episode: its mean advantage, each turn's, and how many tokens were trained."""
    mask, blank = batch.mask.float(), torch.zeros(batch.turn_rewards.shape)
    sums, counts = (blank.scatter_add(1, batch.turns, values) for values in (batch.advantages * mask, mask))
    columns = sums.sum(1) / counts.sum(1).clamp(min=1), sums / counts.clamp(min=1), counts.sum(1)
    files: dict[int, list[str]] = defaultdict(list)
    for episode, mean, turns, tokens in zip(batch.played, *(each.tolist() for each in columns), strict=False):
        line = {"format": FORMAT, "id": episode.id, "step": step, "tokens": int(tokens), "advantage": mean}
        files[episode.step].append(json.dumps(line | {"turns": turns[: len(episode.turns)]}) + "\n")
    (folder / "advantages").mkdir(parents=True, exist_ok=True)
    for played, lines in files.items():
        with open(folder / "advantages" / f"step-{played:06}.jsonl", "a") as file:
            file.write("".join(lines))
