"""Scripts as the chat data that SFT and DPO read."""

import os
import random

from .models import spell
from .workloads import Script, draw


def conversations(batch: list[Script]) -> list[dict]:
    """A row of `messages` for each script. What every prompt starts with is the system message."""
    rng, rows = random.Random(0), []
    prompts = [spell(script.prompt) for script in batch]
    system = os.path.commonprefix(prompts)  # noqa: RUF071
    for script, prompt in zip(batch, prompts, strict=True):
        messages = [{"role": "system", "content": system}]
        questions = [prompt.removeprefix(system), *map(spell, script.observations[:-1])]
        for question, length in zip(questions, script.action_lengths, strict=True):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": spell(draw(rng, length))})
        rows.append({"messages": messages})
    return rows


def preferences(batch: list[Script]) -> list[dict]:
    """Each conversation with its last reply chosen, over another of the same length."""
    rng, rows = random.Random(1), []
    for row in conversations(batch):
        *prompt, chosen = row["messages"]
        rejected = chosen | {"content": spell(draw(rng, len(chosen["content"])))}
        rows.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected]})
    return rows
