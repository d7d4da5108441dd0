"""Differentiable log-probs of sampled tokens. A prefix that sequences share is computed once, unseen by callers."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ...agents import ModelAgent, TokenSequence
from ...agents.model.hardware import free_memory
from ...agents.model.network import Network
from ...agents.model.padded import padded_hidden, rope_switch
from ...agents.model.policy import Policy
from ...agents.model.tree import Tree
from ...agents.types import common_length
from ...envs import UsageError
from ...interactions import InteractionDataProto
from .frozen_blocks import FrozenBlocks, blocks_of
from .scoring_head import head_scores

States = tuple[Tensor, np.ndarray]
"""Hidden states [M, H], and which of them predicts each sampled token [N]."""


class Scores(NamedTuple):
    """Flat over the N sampled tokens of some sequences, in order."""

    logprobs: Tensor
    entropy: Tensor | None
    hidden: Tensor
    """The final hidden state that predicted each token.  [N, H]"""


class Scorer:
    def __init__(
        self,
        agent: ModelAgent,
        token_budget: int | None = None,
        logit_budget: int | None = None,
        policy: Policy | None = None,
    ) -> None:
        """A micro-batch holds `token_budget` distinct tokens, and a chunk of the output layer `logit_budget` logits."""
        if not isinstance(agent, ModelAgent):
            raise UsageError("only an agent with a transformers model in this process can be scored")
        self.agent, self.policy = agent, policy or agent.policy
        self._most_kept = token_budget or min(_tokens_that_fit(agent), 32768) // self.policy.activations
        self.token_budget = token_budget or min(self._most_kept, agent.kernels.full_speed_tokens)
        self.logit_budget = logit_budget or (1 << 26 if agent.device.type == "cpu" else 1 << 28)
        self.frozen_blocks = FrozenBlocks(0, agent.device)

    @torch.enable_grad()
    def reuse_frozen_blocks(self) -> None:
        """Run the model's frozen lower blocks once for all the passes of a step, if that changes no result.

        It would if the upper blocks need anything else from them, such as their keys, or if a weight below trains.
        """
        trains = [any(weight.requires_grad for weight in block.parameters()) for block in blocks_of(self.agent.model)]
        if depth := [*trains, True].index(True) * self.agent.fast:
            self.frozen_blocks, sound = FrozenBlocks(depth, self.agent.device), False
            probe = [TokenSequence([*range(8)], [0] + [1] * 7)]
            with suppress(Exception):  # Some blocks take or give more than one tensor.
                sound = torch.equal(self(probe).hidden, self(probe).hidden) and bool(self.frozen_blocks.kept)
            self.frozen_blocks = FrozenBlocks(depth * sound, self.agent.device)

    def split(self, units: Sequence[Sequence[TokenSequence]]) -> list[list[int]]:
        """Deal units (an episode, a pair) into micro-batches, by index. One that is over the budget gets its own."""
        units = self.policy.with_inserts(units)
        batches, tokens = self._fill(units, self.token_budget)
        if 1 < len(batches) <= 4:  # as many, but of even size, hold less memory at the peak
            even, _ = self._fill(units, min(self.token_budget, 1.05 * tokens / len(batches)))
            return even if len(even) == len(batches) else batches
        return batches

    def _fill(self, units: Sequence[Sequence[TokenSequence]], budget: float) -> tuple[list[list[int]], int]:
        """Micro-batches filled in prefix order, and the tokens in all of them."""
        batches: list[list[int]] = []
        sizes: list[int] = []
        packed: list[list[int]] = []
        for index in sorted(range(len(units)), key=lambda index: [sequence.tokens for sequence in units[index]]):
            added = self._add(packed, units[index])
            if not batches or sizes[-1] + added > budget:
                afresh: list[list[int]] = []
                alone = self._add(afresh, units[index])
                if not batches or sizes[-1] + added > self._worth_keeping_whole(alone - added):
                    batches, sizes, packed, added = [*batches, []], [*sizes, 0], afresh, alone
            batches[-1].append(index)
            sizes[-1] += added
        return batches, sum(sizes)

    def _worth_keeping_whole(self, shared: int) -> int:
        """A cut computes `shared` tokens again, so under a long prompt a batch may grow past the budget, up to this.

        It may grow further while its activations fit, since past that they are computed again too.
        """
        return max(min(8 * shared, self._most_kept), min(3 * shared, 4 * self.token_budget))

    def _add(self, packed: list[list[int]], unit: Sequence[TokenSequence]) -> int:
        """Insert a unit into the sorted `packed`, and count the tokens that it adds."""
        added = 0
        for sequence in unit:
            tokens = _context(sequence)
            at = bisect_left(packed, tokens)
            neighbours = packed[max(0, at - 1) : at + 1] if self.agent.fast else []
            added += len(tokens) - max((common_length(tokens, other) for other in neighbours), default=0)
            insort(packed, tokens)
        return added

    def __call__(
        self, sequences: Sequence[TokenSequence], temperature: float = 1.0, *, entropy: bool = False, model: Any = None
    ) -> Scores:
        """Score under the distribution that the sampler draws from. `model`, a reference, replaces the agent's."""
        if not (sequences := [sequence for sequence in sequences if 1 in sequence.mask]):
            width = self.agent.model.get_output_embeddings().weight.shape[1]
            nothing = torch.zeros(0, width, device=self.agent.device, requires_grad=True)
            return Scores(nothing.sum(1), nothing.sum(1) if entropy else None, nothing)
        network, read = self.policy.read(sequences, model, self._save_memory_if_over)
        places = [np.flatnonzero(sequence.mask) for sequence in read]
        states, nodes = (self._tree_states if self.agent.fast else self._padded_states)(network, read, places)
        # In float32, since a state that predicts for many episodes sums their gradients.
        states, temperature = states.float(), temperature or 1.0
        hidden = states[torch.from_numpy(nodes)]
        if self.policy.head:
            scores = self.policy.head(hidden, sequences, temperature, model)
        else:
            sampled = [(sequence, at) for sequence in sequences for at in np.flatnonzero(sequence.mask).tolist()]
            targets, legal = [s.tokens[at] for s, at in sampled], [s.legal.get(at) for s, at in sampled]
            scores = head_scores(network, states, nodes, targets, legal, temperature, entropy, self.logit_budget)
        return Scores(scores[:, 0], scores[:, 1] if entropy else None, hidden.to(network.dtype))

    def _tree_states(self, network: Network, sequences: list[TokenSequence], places: list[np.ndarray]) -> States:
        tree = Tree.pack([_context(sequence) for sequence in sequences])
        self.frozen_blocks.attach(network, tree, sequences)
        self._save_memory_if_over(network, len(tree.tokens))
        nodes = np.concatenate([path[at - 1] for path, at in zip(tree.paths, places, strict=True)])
        rows, nodes = np.unique(nodes, return_inverse=True)  # so that shared states sum their gradients in float32
        return tree.hidden(network, rows), nodes

    def _padded_states(self, network: Network, sequences: list[TokenSequence], places: list[np.ndarray]) -> States:
        switch = rope_switch(network.model.config)
        # Tokens sampled before LongRoPE's switch are scored without the tokens after it, as they were sampled.
        rows = [
            (sequence.tokens[: part[-1]], min(sequence.prompt_length, part[0]), part)
            for sequence, at in zip(sequences, places, strict=True)
            for part in (at[at <= switch], at[at > switch])
            if len(part)
        ]
        self._save_memory_if_over(network, sum(len(tokens) for tokens, _, _ in rows))
        states: dict[int, Tensor] = {}
        left = sorted(range(len(rows)), key=lambda row: -len(rows[row][0]))
        while left:
            longest = len(rows[left[0]][0])
            alike = [row for row in left if (len(rows[row][0]) > switch) == (longest > switch)]
            batch = alike[: max(1, self.token_budget // longest)]
            tokens, prompts, parts = zip(*(rows[row] for row in batch), strict=True)
            for row, hidden, prompt, at in zip(
                batch, padded_hidden(network, tokens, prompts), prompts, parts, strict=True
            ):
                states[row] = hidden[at - prompt]
            left = left[len(batch) :]
        return torch.cat([states[row] for row in range(len(rows))]), np.arange(sum(map(len, places)))

    def _save_memory_if_over(self, network: Network, tokens: int) -> None:
        """Past what fits, keep only each layer's input, and compute the rest again in the backward pass."""
        if tokens > self._most_kept and torch.is_grad_enabled():
            network.narrows = False  # A layer that is run again would no longer know which rows were wanted.
            for layer in network.model.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _context(sequence: TokenSequence) -> list[int]:
    """The tokens that come before the last sampled one. Nothing after them is needed."""
    return sequence.tokens[: len(sequence.mask) - 1 - sequence.mask[::-1].index(1)] if 1 in sequence.mask else []


def _tokens_that_fit(agent: ModelAgent) -> int:
    """How many tokens' activations fit in the memory that gradients and AdamW's two moments leave."""
    config, weights = agent.model.config.get_text_config(), list(agent.model.parameters())
    # A linear layer keeps about one input or output for each of its rows and columns.
    widths = sum(sum(weight.shape) for weight in weights if weight.dim() == 2 and config.vocab_size not in weight.shape)
    per_token = max(widths, 30 * config.hidden_size * config.num_hidden_layers) * agent.dtype.itemsize * 1.5
    state = sum(weight.numel() * (12 * weight.requires_grad + agent.dtype.itemsize) for weight in weights)
    state //= weights[0].device_mesh.size() if hasattr(weights[0], "device_mesh") else 1  # sharded
    room = free_memory(agent.device) * agent.memory_fraction - state
    if agent.device.type == "cpu":  # whose memory other programs want too
        room = min(room, max(6 << 30, 4096 * per_token))
    return max(512, int(room / per_token))


def score(agent: ModelAgent, data: InteractionDataProto) -> Tensor:
    """The log-prob of each sampled token under the current weights, and 0 elsewhere.  -> [B, P + R]"""
    sequences, scorer = data.sequences(), Scorer(agent)
    temperatures = torch.tensor(
        [episode.temperature for episode in data.no_tensor_batch["episodes"]], dtype=torch.float64
    )
    scores = torch.zeros(data.batch["info_mask"].shape, device=agent.device)
    for temperature in temperatures.unique().tolist():
        rows = temperatures == temperature
        flat = scorer([sequences[row] for row in rows.nonzero()[:, 0]], temperature).logprobs
        sampled = data.batch["info_mask"].bool() & data.batch["attention_mask"].bool()
        scores = scores.masked_scatter((sampled & rows[:, None].to(sampled.device)).to(agent.device), flat)
    return scores
