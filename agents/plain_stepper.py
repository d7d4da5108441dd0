"""The sampler of the plain path: a padded batch at a time."""

import torch
from torch import Tensor

from .draft import Draft
from .drawing import Guide, draw
from .network import Network
from .plain import CachedBatch, padded_hidden, rope_switch

_BATCH_TOKENS = 16384


class PlainStepper:
    """Takes a batch of waiting drafts and finishes it. Without `cached`, each token reads its whole context again."""

    def __init__(self, network: Network, cached: bool, guide: Guide | None = None) -> None:
        self.network, self.cached, self.guide = network, cached, guide
        self._switch = rope_switch(network.model.config)
        self._drafts: list[Draft] = []

    def step(self, drafts: list[Draft]) -> None:
        waiting = set(drafts)
        live = [row for row, d in enumerate(self._drafts) if d in waiting and self._side(d) == self._batch_side]
        if live and self.cached:
            tokens, positions = [0] * len(self._drafts), [0] * len(self._drafts)
            for row in live:
                tokens[row], positions[row] = self._drafts[row].tokens[self._fed[row]], self._fed[row]
                self._fed[row] += 1
            self._batch.feed(tokens, positions)
        else:
            self._begin(drafts)
            live = list(range(len(self._drafts)))
        ready = [row for row in live if self._fed[row] == len(self._drafts[row].tokens)]
        draw(self.network, self._hidden()[ready], [self._drafts[row] for row in ready], self.guide)

    def _side(self, draft: Draft) -> bool:
        return len(draft.tokens) > self._switch

    def _begin(self, drafts: list[Draft]) -> None:
        self._batch_side = self._side(drafts[0])
        drafts = [draft for draft in drafts if self._side(draft) == self._batch_side]
        self._drafts = drafts[: max(1, _BATCH_TOKENS // max(len(draft.tokens) for draft in drafts))]
        from_prompt = self.cached and self.network.model.config.is_encoder_decoder
        self._fed = [draft.sequence.prompt_length if from_prompt else len(draft.tokens) for draft in self._drafts]
        if self.cached:
            self._batch = CachedBatch(
                self.network, [d.tokens[:n] for d, n in zip(self._drafts, self._fed, strict=True)]
            )

    def _hidden(self) -> Tensor:
        if self.cached:
            return self._batch.hidden
        rows, prompts = [d.tokens for d in self._drafts], [d.sequence.prompt_length for d in self._drafts]
        return torch.stack([states[-1] for states in padded_hidden(self.network, rows, prompts)])
