"""The padded batch. Its masks come from lengths and from where tokens came from, never from token values."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..agents import TokenSequence
from . import showing
from .endings import settled, teaches
from .episode import Episode, folded, token_rewards


@dataclass
class InteractionDataProto:
    """Tensors with a row for each sequence, and lists with an item for each row."""

    batch: dict[str, Tensor] = field(default_factory=dict)
    no_tensor_batch: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter({**self.batch, **self.no_tensor_batch}.values()), ()))

    def __getitem__(self, rows: int | slice | Sequence[int] | Tensor) -> InteractionDataProto:
        """Some rows, such as a micro-batch."""
        picked = torch.arange(len(self))[rows].reshape(-1).tolist()
        lists = {key: [items[row] for row in picked] for key, items in self.no_tensor_batch.items()}
        return InteractionDataProto({key: tensor[picked] for key, tensor in self.batch.items()}, lists)

    def __repr__(self) -> str:
        lines = [f"  {key}: {list(t.shape)} {str(t.dtype).removeprefix('torch.')}" for key, t in self.batch.items()]
        lines.append(f"  lists: {', '.join(self.no_tensor_batch)}")
        return "\n".join([f"InteractionDataProto of {len(self)} rows", *lines])

    def _repr_html_(self) -> str:
        rows = [(key, str(list(t.shape)), str(t.dtype).removeprefix("torch.")) for key, t in self.batch.items()]
        episodes = {id(episode): episode for episode in self.no_tensor_batch.get("episodes", ())}.values()
        return showing.table(f"InteractionDataProto of {len(self)} rows", rows) + folded(list(episodes))

    def sequences(self) -> list[TokenSequence]:
        """The rows without their padding."""
        real = self.batch["attention_mask"].bool()

        def rows(name: str) -> list[list[Any]]:
            return [values[kept].tolist() for values, kept in zip(self.batch[name], real, strict=True)]

        columns = rows("input_ids"), rows("info_mask"), rows("rollout_logprobs"), rows("turn_index")
        sequences = [TokenSequence(*row) for row in zip(*columns, strict=True)]
        for row, sets in enumerate(self.no_tensor_batch.get("legal_tokens", ())):
            index = self.batch["legal_index"][row, real[row]].tolist()
            sequences[row].legal = {at: sets[which] for at, which in enumerate(index) if which >= 0}
        for row, decisions in enumerate(self.no_tensor_batch.get("decisions", ())):
            sequences[row].decisions = decisions
        return sequences


def collate(episodes: Sequence[Episode], pad_id: int = 0) -> InteractionDataProto:
    """Prompts padded on the left to width P, the rest on the right to R. Rewards are as `settled` gives them."""
    places = [index for index, episode in enumerate(episodes) if teaches(episode)]
    learned = dict(zip(places, settled([episodes[index] for index in places]), strict=True))
    rows = [
        (index, sequence, rewards)
        for index, episode in learned.items()
        for sequence, rewards in zip(episode.sequences, token_rewards(episode), strict=True)
    ]
    sequences = [sequence for _, sequence, _ in rows]
    prompts = [sequence.prompt_length for sequence in sequences]
    left = max(prompts, default=0)
    width = left + max((len(s.tokens) - prompt for s, prompt in zip(sequences, prompts, strict=True)), default=0)

    def padded(values: list[Any], fill: float, dtype: type = np.int64) -> Tensor:
        table = np.full((len(rows), width), fill, dtype)
        for row, (value, prompt) in enumerate(zip(values, prompts, strict=True)):
            table[row, left - prompt : left - prompt + len(value)] = value
        return torch.from_numpy(table)

    ids = padded([sequence.tokens for sequence in sequences], pad_id)
    real = padded([np.ones(len(sequence.tokens)) for sequence in sequences], 0)
    owners = [learned[index] for index, _, _ in rows]
    numbers: dict[tuple[int, int], int] = {}
    groups = [numbers.setdefault((episode.step, episode.group), len(numbers)) for episode in owners]
    batch = {
        "prompts": ids[:, :left],
        "responses": ids[:, left:],
        "input_ids": ids,
        "attention_mask": real,
        "position_ids": (real.cumsum(1) - 1) * real,
        "info_mask": padded([sequence.mask for sequence in sequences], 0),
        "rollout_logprobs": padded([sequence.logprobs for sequence in sequences], 0, np.float32),
        "turn_index": padded([sequence.turns for sequence in sequences], -1),
        "token_rewards": padded([rewards for _, _, rewards in rows], 0, np.float32),
        "episode_index": torch.tensor([index for index, _, _ in rows], dtype=torch.long),
        "group_index": torch.tensor(groups, dtype=torch.long),
    }
    lists: dict[str, Any] = {"episodes": owners, "inter_histories": [episode.messages for episode in owners]}
    if any(sequence.legal for sequence in sequences):
        indices = [np.full(len(sequence.tokens), -1) for sequence in sequences]
        for index, sequence in zip(indices, sequences, strict=True):
            index[list(sequence.legal)] = range(len(sequence.legal))
        batch["legal_index"] = padded(indices, -1)
        lists["legal_tokens"] = [list(sequence.legal.values()) for sequence in sequences]
    if any(sequence.decisions for sequence in sequences):
        slots = [np.full(len(sequence.tokens), -100) for sequence in sequences]
        for row, sequence in zip(slots, sequences, strict=True):
            row[[each.at for each in sequence.decisions]] = [each.inserted for each in sequence.decisions]
        batch["augmentation_mask"] = padded(slots, -100)[:, left:]
        lists["decisions"] = [sequence.decisions for sequence in sequences]
    return InteractionDataProto(batch, lists)
