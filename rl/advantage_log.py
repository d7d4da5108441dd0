"""`advantages/` in a run's folder: what each episode was taught, beside the file that says what it did."""

import json
from collections import defaultdict
from pathlib import Path

import torch

from .batch import Batch

FORMAT = 1


def log_advantages(folder: Path, step: int, batch: Batch) -> None:
    """Append a line for each sampled episode: its mean advantage, each turn's, and how many tokens were trained."""
    mask, blank = batch.mask.float(), torch.zeros(batch.turn_rewards.shape)
    sums, counts = (blank.scatter_add(1, batch.turns, values) for values in (batch.advantages * mask, mask))
    columns = sums.sum(1) / counts.sum(1).clamp(min=1), sums / counts.clamp(min=1), counts.sum(1), batch.expert_mask
    files: dict[int, list[str]] = defaultdict(list)
    for episode, mean, turns, tokens, expert in zip(batch.episodes, *(each.tolist() for each in columns), strict=True):
        if not expert:
            line = {"format": FORMAT, "id": episode.id, "step": step, "tokens": int(tokens), "advantage": mean}
            files[episode.step].append(json.dumps(line | {"turns": turns[: len(episode.turns)]}) + "\n")
    (folder / "advantages").mkdir(parents=True, exist_ok=True)
    for played, lines in files.items():
        with open(folder / "advantages" / f"step-{played:06}.jsonl", "a") as file:
            file.write("".join(lines))
