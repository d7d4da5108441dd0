"""The plain path: padded batches through transformers' own attention and cache, for models the pool cannot serve."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...envs.support.signatures import signature_of
from .network import Network


def pad(rows: Sequence[Sequence[int]], side: str, device: torch.device, value: int = 0) -> tuple[Tensor, Tensor]:
    """Token ids and their attention mask.  -> [B, T], [B, T]"""
    tensors = [torch.tensor(row) for row in rows]
    ids = pad_sequence(tensors, True, value, side)
    return ids.to(device), pad_sequence([torch.ones_like(row) for row in tensors], True, 0, side).to(device)


def rope_switch(config: Any) -> float:
    """The length past which LongRoPE changes every position's rotation. Rows on its two sides cannot share a batch."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else math.inf


def padded_hidden(network: Network, rows: Sequence[list[int]], prompt_lengths: Sequence[int]) -> list[Tensor]:
    """For each row, the hidden states that predict the tokens after its prompt, and one more.  -> B x [R + 1, H]"""
    pairs = list(zip(rows, prompt_lengths, strict=True))
    if network.model.config.is_encoder_decoder:
        ids, mask = pad([row[:prompt] for row, prompt in pairs], "right", network.device)
        replies, _ = pad([[_decoder_start(network), *row[prompt:]] for row, prompt in pairs], "right", network.device)
        hidden, _ = network.body(input_ids=ids, attention_mask=mask, decoder_input_ids=replies, use_cache=False)
        return [states[: len(row) - prompt + 1] for states, (row, prompt) in zip(hidden, pairs, strict=True)]
    ids, mask = pad(rows, "right", network.device)
    hidden, _ = network.body(input_ids=ids, attention_mask=mask, use_cache=False)
    return [states[prompt - 1 : len(row)] for states, (row, prompt) in zip(hidden, pairs, strict=True)]


def _decoder_start(network: Network) -> int:
    start = network.model.generation_config.decoder_start_token_id
    return network.model.config.decoder_start_token_id if start is None else start


class CachedBatch:
    """Rows that are decoded in step, a token at a time, through the model's own cache."""

    def __init__(self, network: Network, prompts: list[list[int]]) -> None:
        self.network, self.seq2seq = network, network.model.config.is_encoder_decoder
        self._takes = signature_of(network.model.forward).parameters
        self._cache_name = next(name for name in ("cache", "cache_params", "past_key_values") if name in self._takes)
        self._carried: dict[str, Any] = {}
        ids, self.mask = pad(prompts, "right" if self.seq2seq else "left", network.device)
        if self.seq2seq:
            self._carried["encoder_outputs"] = network.model.get_encoder()(input_ids=ids, attention_mask=self.mask)
            ids = ids.new_full((len(prompts), 1), _decoder_start(network))
        self.hidden = self._forward(ids, (self.mask.cumsum(1) - 1).clamp_min(0))
        """After each row's last token.  [B, H]"""

    def feed(self, tokens: list[int], positions: list[int]) -> None:
        ids, at = torch.tensor([tokens, positions], device=self.network.device)[:, :, None]
        if not self.seq2seq:
            self.mask = torch.cat([self.mask, torch.ones_like(ids)], 1)
        self.hidden = self._forward(ids, at)

    def _forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        inputs = {"decoder_input_ids" if self.seq2seq else "input_ids": ids, **self._carried}
        if "position_ids" in self._takes and not self.seq2seq:
            inputs["position_ids"] = positions
        hidden, output = self.network.body(attention_mask=self.mask, use_cache=True, **inputs)
        self._carried[self._cache_name] = output[self._cache_name]
        return hidden[:, -1]
