"""A scheduler that plans and launches the next pass while the device still runs the last.

Tokens that the host has not yet seen stand in their contexts as negative numbers, which the runner replaces on the
device. A reply's end is therefore known one pass late: that pass stores the keys of its last token, which its next
turn needs anyway, and what it draws is dropped.
"""

import torch
from torch import Tensor

from .draft import Draft
from .drawing import Guide, accept, draw, draw_alike
from .network import Runner
from .scheduler import Scheduler


class _Flight:
    """Tokens on their way to the host. Waiting for them does not wait for the work that was launched after them."""

    def __init__(self, drafts: list[Draft], tokens: Tensor, logprobs: Tensor) -> None:
        self.rows = {draft: row for row, draft in enumerate(drafts)}
        self._copies = tokens.to("cpu", non_blocking=True), logprobs.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def land(self, drafts: list[Draft]) -> None:
        if self._arrival:
            self._arrival.synchronize()
        rows = [self.rows[draft] for draft in drafts]
        accept(drafts, *(copy[rows] for copy in self._copies))


class AheadScheduler(Scheduler):
    def __init__(self, runner: Runner, guide: Guide | None = None) -> None:
        super().__init__(runner, guide)
        self._flight: _Flight | None = None

    def step(self, drafts: list[Draft]) -> None:
        flight, self._flight = self._flight, None
        rows, paths = flight.rows if flight else {}, [self._path(draft) for draft in drafts]
        tails = [[-1 - rows[draft]] if draft in rows else [] for draft in drafts]
        hidden, ready = self.read([draft.tokens for draft in drafts], paths, tails)
        drawing = [drafts[index] for index in ready]

        # Where tokens are restricted, the legal ones depend on the last, so the host must have it first.
        ahead = all(draft.free for draft in drawing) and len({draft.request.sampling for draft in drawing}) == 1
        if ahead:
            self.runner.drawn, logprobs = draw_alike(self.runner.network, hidden, drawing, self.guide)
            self._flight = _Flight(drawing, self.runner.drawn, logprobs)
        if flight:
            flight.land([draft for draft in drafts if draft in rows])
            for draft, path in zip(drafts, paths, strict=True):
                if draft in rows and path.length == len(draft.tokens):
                    self.cache.name_last(path, -1 - rows[draft], draft.tokens[-1])
        if not ahead and (going := [row for row, draft in enumerate(drawing) if not draft.stop]):
            draw(self.runner.network, hidden[going], [drawing[row] for row in going], self.guide)


def scheduler_for(runner: Runner, guide: Guide | None) -> Scheduler:
    return (AheadScheduler if runner.asynchronous else Scheduler)(runner, guide)
