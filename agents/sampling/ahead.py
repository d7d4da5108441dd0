"""A scheduler that plans and launches the next pass while the device still runs the last.

Tokens that the host has not yet seen stand in their contexts as negative numbers, which the runner replaces on the
device. A reply's end is therefore known one pass late: that pass stores the keys of its last token, which its next
turn needs anyway, and what it draws is dropped.
"""

import torch
from torch import Tensor

from ..model.network import Runner
from .drawing import Guide, accept, draw, draw_alike
from .generation import Generation
from .scheduler import Scheduler


class _Flight:
    """Tokens on their way to the host. Waiting for them does not wait for the work that was launched after them."""

    def __init__(self, generations: list[Generation], tokens: Tensor, logprobs: Tensor) -> None:
        self.rows = {generation: row for row, generation in enumerate(generations)}
        self._copies = tokens.to("cpu", non_blocking=True), logprobs.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def land(self, generations: list[Generation]) -> None:
        if self._arrival:
            self._arrival.synchronize()
        rows = [self.rows[generation] for generation in generations]
        accept(generations, *(copy[rows] for copy in self._copies))


class AheadScheduler(Scheduler):
    def __init__(self, runner: Runner, guide: Guide | None = None) -> None:
        super().__init__(runner, guide)
        self._flight: _Flight | None = None

    def step(self, generations: list[Generation]) -> None:
        flight, self._flight = self._flight, None
        rows, paths = flight.rows if flight else {}, [self._path(generation) for generation in generations]
        tails = [[-1 - rows[generation]] if generation in rows else [] for generation in generations]
        hidden, ready = self.read([generation.tokens for generation in generations], paths, tails)
        drawing = [generations[index] for index in ready]

        # Where tokens are restricted, the legal ones depend on the last, so the host must have it first.
        ahead = (
            all(generation.free for generation in drawing)
            and len({generation.request.sampling for generation in drawing}) == 1
        )
        if ahead:
            self.runner.drawn, logprobs = draw_alike(self.runner.network, hidden, drawing, self.guide)
            self._flight = _Flight(drawing, self.runner.drawn, logprobs)
        if flight:
            flight.land([generation for generation in generations if generation in rows])
            for generation, path in zip(generations, paths, strict=True):
                if generation in rows and path.length == len(generation.tokens):
                    self.cache.name_last(path, -1 - rows[generation], generation.tokens[-1])
        if not ahead and (going := [row for row, generation in enumerate(drawing) if not generation.stop]):
            draw(self.runner.network, hidden[going], [drawing[row] for row in going], self.guide)


def scheduler_for(runner: Runner, guide: Guide | None, most_states: int) -> Scheduler:
    return AheadScheduler(runner, guide) if runner.asynchronous else Scheduler(runner, guide, most_states)
