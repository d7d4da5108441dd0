"""Sampling with memory: trigger, weaver and reasoner each have a scheduler and a pool, so none reads anything twice.

A step runs at most one pass of each. A generation that still waits for its decision or its latents sits out the
reasoner's pass, and the others go on.
"""

import random
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..model.attention import Segment
from ..model.network import Network
from ..model.recurrent import Recurrence
from ..sampling.cache import Path
from ..sampling.drawing import Guide, draw, sample
from ..sampling.generation import Generation
from ..sampling.insert_runner import InsertRunner
from ..sampling.scheduler import Scheduler
from ..types import Decision, InsertKind, Sampling, TokenSequence, Transcript
from .insertions import LatentStore, Points, Woven
from .parts import Memory


@dataclass(frozen=True, slots=True)
class MemorySampling(Sampling):
    """Its `temperature` is the text's alone."""

    trigger_temperature: float = 0.0


class _WeaverRunner(InsertRunner):
    """Keeps the latent of every query that passes through, however the scheduler cuts an insertion."""

    def __init__(self, network: Network, slots: int, store: LatentStore) -> None:
        super().__init__(network, slots, store.weaver_inputs)
        self._store = store

    def forward(
        self, tokens: list[int], segments: list[Segment], rows: list[int], recur: Recurrence | None = None
    ) -> Tensor:
        rows = self._store.query_rows(tokens)
        states = super().forward(tokens, segments, rows, recur)
        self._store.keep([tokens[row] for row in rows], states)
        return states


@dataclass(eq=False)
class _Strand:
    """What is kept of a sequence between steps and turns."""

    sequence: TokenSequence
    paths: dict[str, Path]
    woven: Woven = field(default_factory=Woven)
    examined: int = 0
    """Every insertion point before this position has its decision."""
    finished: int = 0
    """How many of its insertions have their latents."""


class MemoryStepper:
    def __init__(
        self, memory: Memory, points: Points, networks: dict[str, Network], slots: int, guide: Guide | None
    ) -> None:
        """`networks` are those of the reasoner, the weaver and any trigger. Each gets a pool of `slots`."""
        self.points, self.guide, self.trigger = points, guide, memory.trigger
        self.reasoner = networks["reasoner"]
        self.store = LatentStore(memory.weaver, self.reasoner)
        self.schedulers = {
            "reasoner": Scheduler(InsertRunner(self.reasoner, slots, self.store.reasoner_inputs)),
            "weaver": Scheduler(_WeaverRunner(networks["weaver"], slots, self.store)),
        }
        if self.trigger:
            self.schedulers["trigger"] = Scheduler(networks["trigger"].kernels.runner(networks["trigger"], slots))
        self._strands = WeakKeyDictionary[Transcript, _Strand]()

    def step(self, generations: list[Generation]) -> None:
        strands = {generation: self._strand(generation) for generation in generations}
        self._decide(strands)
        strands = {
            generation: strand for generation, strand in strands.items() if not self._open_point(generation, strand)
        }
        for strand in strands.values():
            self.store.weave(strand.woven, strand.sequence.tokens, strand.sequence.decisions)
        if waiting := [strand for strand in strands.values() if self._lacks_latents(strand)]:
            wanted = [(strand.woven.ids, strand.woven.insertions[strand.finished]) for strand in waiting]
            self._read("weaver", waiting, [ids[: insertion.at] + insertion.queries for ids, insertion in wanted])
        if generations := [generation for generation, strand in strands.items() if not self._lacks_latents(strand)]:
            going = [strands[generation] for generation in generations]
            hidden, ready = self._read("reasoner", going, [strand.woven.ids for strand in going])
            draw(self.reasoner, hidden, [generations[index] for index in ready], self.guide)

    def _read(self, part: str, strands: list[_Strand], contexts: list[list[int]]) -> tuple[Tensor, list[int]]:
        return self.schedulers[part].read(contexts, [strand.paths[part] for strand in strands])

    def _open_point(self, generation: Generation, strand: _Strand) -> tuple[int, InsertKind] | None:
        """The first point that waits for the trigger. Without a trigger, every point is taken at once."""
        while point := self.points.first(
            strand.sequence, generation.request.turn, strand.examined, len(generation.tokens)
        ):
            if self.trigger:
                strand.examined = point[0]
                return point
            self._record(strand, Decision(*point, inserted=True))
        strand.examined = len(generation.tokens) + 1
        return None

    def _decide(self, strands: dict[Generation, _Strand]) -> None:
        asking = [
            (generation, point)
            for generation, strand in strands.items()
            if (point := self._open_point(generation, strand))
        ]
        if not (asking and self.trigger):
            return
        contexts = [generation.tokens[:at] for generation, (at, _) in asking]
        hidden, ready = self._read("trigger", [strands[generation] for generation, _ in asking], contexts)
        logits, asking = self.trigger.head(hidden.float()).cpu(), [asking[index] for index in ready]
        samplings: list[Any] = [generation.request.sampling for generation, _ in asking]
        for temperature in {sampling.trigger_temperature for sampling in samplings}:
            rows = [row for row, sampling in enumerate(samplings) if sampling.trigger_temperature == temperature]
            some = [asking[row] for row in rows]
            uniform = [
                random.Random(f"{generation.request.seed} trigger {at}").random() for generation, (at, _) in some
            ]
            picks, logprobs = sample(logits[rows], torch.tensor(uniform, dtype=torch.float64), Sampling(temperature))
            for (generation, point), pick, logprob in zip(some, picks.tolist(), logprobs.tolist(), strict=True):
                self._record(strands[generation], Decision(*point, bool(pick), logprob))

    def _record(self, strand: _Strand, decision: Decision) -> None:
        strand.sequence.decisions.append(decision)
        strand.examined = decision.at + 1

    def _lacks_latents(self, strand: _Strand) -> bool:
        woven, path = strand.woven, strand.paths["weaver"]
        while strand.finished < len(woven.insertions):
            if not (insertion := woven.insertions[strand.finished]).ready:
                return True
            # The weaver goes on from before the queries. If another episode ran it, this one now holds those keys too.
            path.length = min(path.length, insertion.at)
            self.schedulers["weaver"].cache.match(path, woven.ids[path.length : insertion.at])
            strand.finished += 1
        return False

    def _strand(self, generation: Generation) -> _Strand:
        transcript, sequence = generation.request.transcript, generation.sequence
        strand = self._strands.get(transcript)
        if strand is None or strand.sequence is not sequence:
            if before := _copied_from(generation):  # it keeps that one's latents, though it chose none of them
                sequence.decisions = [replace(each, logprob=None) for each in before.decisions]
            paths = {part: scheduler.cache.new_path() for part, scheduler in self.schedulers.items()}
            strand = _Strand(sequence, paths)
            strand.examined = sequence.decisions[-1].at + 1 if sequence.decisions else 0
            if before:  # now, while the last strand still holds those insertions
                self.store.weave(strand.woven, sequence.tokens[: max(0, strand.examined - 1)], sequence.decisions)
            self._strands[transcript] = strand
        return strand


def _copied_from(generation: Generation) -> TokenSequence | None:
    """A reply that ends before its `choices_after` marker goes on in a copy of its sequence, without the last token."""
    *earlier, sequence = generation.request.transcript.sequences
    if not earlier or sequence.decisions or earlier[-1].turns[-1] != generation.request.turn:
        return None
    kept = earlier[-1].tokens[:-1]
    return earlier[-1] if sequence.tokens[: len(kept)] == kept else None
