"""A rollout with latent memory, beside the published method on the same weights and scripts.

The published method plays a padded batch turn by turn. It reads the whole history again at each turn, and at each
insertion the weaver reads the rows that insert, and the reasoner every row.
"""

import argparse
import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from turngym.agents import load_agent
from turngym.agents.model.padded import pad
from turngym.interactions import InteractionConfig, InteractionManager

from .clock import now
from .models import folder, spell, tokenizer_in
from .ours import _Dealer, _Replay
from .workloads import MODELS, WORKLOADS, Script, Workload, brief, count, scripts

CHOICES = {"eight": replace(WORKLOADS["laptop"], groups=2, group_size=4), **WORKLOADS}
"""`eight` is the published size of a batch."""


def ours(agent: Any, workload: Workload, batch: list[Script]) -> int:
    """Play the scripts, and count the insertions."""
    dealer = _Dealer([batch], workload.group_size)
    manager = InteractionManager(agent, InteractionConfig(max_prompt_length=8192))
    episodes = manager.rollout(lambda: _Replay(dealer), groups=workload.groups, group_size=workload.group_size, seed=0)
    sequences = [sequence for episode in episodes for sequence in episode.sequences]
    if (sum(len(each.tokens) for each in sequences), len(sequences)) != (count(batch).tokens, len(batch)):
        raise RuntimeError("the episodes are not those of the scripts")
    return sum(len(sequence.decisions) for sequence in sequences)


@torch.inference_mode()
def published(agent: Any, batch: list[Script], every: int) -> int:
    histories, insertions = [list(script.prompt) for script in batch], 0
    for turn in range(max(len(script.action_lengths) for script in batch)):
        rows = [row for row, script in enumerate(batch) if turn < len(script.action_lengths)]
        lengths = [batch[row].action_lengths[turn] for row in rows]
        replies, inserted = _generate(agent, [histories[row] for row in rows], lengths, every)
        insertions += inserted
        for row, reply, length in zip(rows, replies, lengths, strict=True):
            histories[row] += reply[:length] + batch[row].observations[turn]
    return insertions


def _generate(agent: Any, prompts: list[list[int]], lengths: list[int], every: int) -> tuple[list[list[int]], int]:
    table, most = agent.model.get_input_embeddings(), agent.memory_config.max_inference_aug_num
    ids, mask = pad(prompts, "left", agent.device)
    inputs, cache, tokens, ends = table(ids), None, [], torch.tensor(lengths, device=agent.device)
    inserting, counts = torch.ones_like(ends, dtype=torch.bool), torch.zeros_like(ends)
    for step in range(max(lengths)):
        if inserting.any():
            made = _latents(agent.memory.weaver, "inference" if step else "prompt", inputs[inserting], mask[inserting])
            latents = made.new_zeros(len(inputs), *made.shape[1:]).index_put((inserting,), made)
            inputs = torch.cat([inputs, latents], 1)
            mask = torch.cat([mask, inserting[:, None].expand(-1, made.shape[1])], 1)
            cache, counts = None, counts + inserting
        new = slice(None) if cache is None else slice(-1, None)
        given = {"inputs_embeds": inputs[:, new], "attention_mask": mask, "position_ids": _positions(mask)[:, new]}
        output = agent.model(**given, cache=cache, use_cache=True, logits_to_keep=1)
        cache, token = output.cache, output.logits[:, -1].float().softmax(1).multinomial(1)
        tokens.append(token)
        inputs, mask = torch.cat([inputs, table(token)], 1), torch.cat([mask, torch.ones_like(token)], 1)
        inserting = (token[:, 0] % max(every, 1) == 0) & (counts <= most) & (step + 1 < ends) & bool(every)
    return torch.cat(tokens, 1).tolist(), int(counts.sum())


def _latents(weaver: Any, kind: str, inputs: Tensor, mask: Tensor) -> Tensor:
    queries = weaver.queries[kind]().expand(len(inputs), -1, -1)
    read = torch.cat([weaver.inward(inputs.float()), queries], 1).to(inputs.dtype)
    mask = torch.cat([mask, mask.new_ones(queries.shape[:2])], 1)
    states = weaver.lm.model(inputs_embeds=read, attention_mask=mask, position_ids=_positions(mask), use_cache=False)
    return weaver.outward(states.last_hidden_state[:, -queries.shape[1] :].float()).to(inputs.dtype)


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp_min(0)


def measure(workload: Workload, every: int) -> dict[str, float]:
    """With one token in `every` a delimiter, or with 0 none."""
    delimiters = list(spell(range(0, MODELS[workload.model]["vocab_size"], every))) if every else []
    path = folder(workload.model)
    agent = load_agent(path, tokenizer_in(path), memory={"delimiters": delimiters})
    batch, figures = scripts(workload, 1), {"one delimiter in": every}
    systems = {
        "turngym": lambda some: ours(agent, workload, some),
        "published": lambda some: published(agent, some, every),
    }
    torch.manual_seed(0)
    for name, play in systems.items():
        play(brief(batch))
        start = now()
        figures[f"{name}, insertions"] = play(batch)
        figures[f"{name}, seconds"] = round(now() - start, 2)
    return figures | {"times as fast": round(figures["published, seconds"] / figures["turngym, seconds"], 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("workload", nargs="?", default="eight", choices=CHOICES)
    parser.add_argument("--every", type=int, nargs="+", default=[12, 0], help="tokens for each delimiter; 0 is none")
    options = parser.parse_args()
    for every in options.every:
        print(json.dumps(measure(CHOICES[options.workload], every)), flush=True)
