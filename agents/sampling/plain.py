"""The sampler of the plain path: a padded batch at a time."""

import torch
from torch import Tensor

from ..model.network import Network
from ..model.padded import CachedBatch, padded_hidden, rope_switch
from .drawing import Guide, draw
from .generation import Generation

_BATCH_TOKENS = 16384


class PlainStepper:
    """Finishes a batch of generations at a time. Without `cached`, each token reads its whole context again."""

    def __init__(self, network: Network, cached: bool, guide: Guide | None = None) -> None:
        self.network, self.cached, self.guide = network, cached, guide
        self._switch = rope_switch(network.model.config)
        self._generations: list[Generation] = []

    def step(self, generations: list[Generation]) -> None:
        waiting = set(generations)
        live = [row for row, d in enumerate(self._generations) if d in waiting and self._side(d) == self._batch_side]
        if live and self.cached:
            tokens, positions = [0] * len(self._generations), [0] * len(self._generations)
            for row in live:
                tokens[row], positions[row] = self._generations[row].tokens[self._fed[row]], self._fed[row]
                self._fed[row] += 1
            self._batch.feed(tokens, positions)
        else:
            self._begin(generations)
            live = list(range(len(self._generations)))
        ready = [row for row in live if self._fed[row] == len(self._generations[row].tokens)]
        draw(self.network, self._hidden()[ready], [self._generations[row] for row in ready], self.guide)

    def _side(self, generation: Generation) -> bool:
        return len(generation.tokens) > self._switch

    def _begin(self, generations: list[Generation]) -> None:
        self._batch_side = self._side(generations[0])
        generations = [generation for generation in generations if self._side(generation) == self._batch_side]
        self._generations = generations[
            : max(1, _BATCH_TOKENS // max(len(generation.tokens) for generation in generations))
        ]
        from_prompt = self.cached and self.network.model.config.is_encoder_decoder
        self._fed = [
            generation.sequence.prompt_length if from_prompt else len(generation.tokens)
            for generation in self._generations
        ]
        if self.cached:
            self._batch = CachedBatch(
                self.network, [d.tokens[:n] for d, n in zip(self._generations, self._fed, strict=True)]
            )

    def _hidden(self) -> Tensor:
        if self.cached:
            return self._batch.hidden
        rows, prompts = [d.tokens for d in self._generations], [d.sequence.prompt_length for d in self._generations]
        return torch.stack([states[-1] for states in padded_hidden(self.network, rows, prompts)])
