"""Sampling with memory: trigger, weaver and reasoner each have a scheduler and a pool, so none reads anything twice.

A step runs at most one pass of each. A draft that still waits for its decision or its latents sits out the reasoner's
pass, and the others go on.
"""

import random
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..attention import Run
from ..cache import Path
from ..draft import Draft
from ..drawing import Guide, draw, sample
from ..insert_runner import InsertRunner
from ..network import Network
from ..scheduler import Scheduler
from ..types import Decision, Latents, Sampling, TokenSequence, Transcript
from .loom import Loom, Points, Woven
from .parts import Memory


@dataclass(frozen=True, slots=True)
class MemorySampling(Sampling):
    """Its `temperature` is the text's alone."""

    trigger_temperature: float = 0.0


class _WeaverRunner(InsertRunner):
    """Keeps the latent of every query that passes through, however the scheduler cuts an insertion."""

    def __init__(self, network: Network, slots: int, loom: Loom) -> None:
        super().__init__(network, slots, loom.weaver_inputs)
        self._loom = loom

    def forward(self, tokens: list[int], runs: list[Run], rows: list[int]) -> Tensor:
        rows = self._loom.query_rows(tokens)
        states = super().forward(tokens, runs, rows)
        self._loom.keep([tokens[row] for row in rows], states)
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
        self.loom = Loom(memory.weaver, self.reasoner)
        self.schedulers = {
            "reasoner": Scheduler(InsertRunner(self.reasoner, slots, self.loom.reasoner_inputs)),
            "weaver": Scheduler(_WeaverRunner(networks["weaver"], slots, self.loom)),
        }
        if self.trigger:
            self.schedulers["trigger"] = Scheduler(networks["trigger"].kernels.runner(networks["trigger"], slots))
        self._strands = WeakKeyDictionary[Transcript, _Strand]()

    def step(self, drafts: list[Draft]) -> None:
        strands = {draft: self._strand(draft) for draft in drafts}
        self._decide(strands)
        strands = {draft: strand for draft, strand in strands.items() if not self._open_point(draft, strand)}
        for strand in strands.values():
            self.loom.weave(strand.woven, strand.sequence.tokens, strand.sequence.decisions)
        if waiting := [strand for strand in strands.values() if self._lacks_latents(strand)]:
            wanted = [(strand.woven.ids, strand.woven.insertions[strand.finished]) for strand in waiting]
            self._read("weaver", waiting, [ids[: insertion.at] + insertion.queries for ids, insertion in wanted])
        if drafts := [draft for draft, strand in strands.items() if not self._lacks_latents(strand)]:
            going = [strands[draft] for draft in drafts]
            hidden, ready = self._read("reasoner", going, [strand.woven.ids for strand in going])
            draw(self.reasoner, hidden, [drafts[index] for index in ready], self.guide)

    def _read(self, part: str, strands: list[_Strand], contexts: list[list[int]]) -> tuple[Tensor, list[int]]:
        return self.schedulers[part].read(contexts, [strand.paths[part] for strand in strands])

    def _open_point(self, draft: Draft, strand: _Strand) -> tuple[int, Latents] | None:
        """The first point that waits for the trigger. Without a trigger, every point is taken at once."""
        while point := self.points.first(strand.sequence, draft.request.turn, strand.examined, len(draft.tokens)):
            if self.trigger:
                strand.examined = point[0]
                return point
            self._record(strand, Decision(*point, inserted=True))
        strand.examined = len(draft.tokens) + 1
        return None

    def _decide(self, strands: dict[Draft, _Strand]) -> None:
        asking = [(draft, point) for draft, strand in strands.items() if (point := self._open_point(draft, strand))]
        if not (asking and self.trigger):
            return
        contexts = [draft.tokens[:at] for draft, (at, _) in asking]
        hidden, ready = self._read("trigger", [strands[draft] for draft, _ in asking], contexts)
        logits, asking = self.trigger.head(hidden.float()).cpu(), [asking[index] for index in ready]
        samplings: list[Any] = [draft.request.sampling for draft, _ in asking]
        for temperature in {sampling.trigger_temperature for sampling in samplings}:
            rows = [row for row, sampling in enumerate(samplings) if sampling.trigger_temperature == temperature]
            some = [asking[row] for row in rows]
            uniform = [random.Random(f"{draft.request.seed} trigger {at}").random() for draft, (at, _) in some]
            picks, logprobs = sample(logits[rows], torch.tensor(uniform, dtype=torch.float64), Sampling(temperature))
            for (draft, point), pick, logprob in zip(some, picks.tolist(), logprobs.tolist(), strict=True):
                self._record(strands[draft], Decision(*point, bool(pick), logprob))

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

    def _strand(self, draft: Draft) -> _Strand:
        transcript, sequence = draft.request.transcript, draft.sequence
        strand = self._strands.get(transcript)
        if strand is None or strand.sequence is not sequence:
            if before := _copied_from(draft):  # it keeps that one's latents, though it chose none of them
                sequence.decisions = [replace(each, logprob=None) for each in before.decisions]
            paths = {part: scheduler.cache.new_path() for part, scheduler in self.schedulers.items()}
            strand = _Strand(sequence, paths)
            strand.examined = sequence.decisions[-1].at + 1 if sequence.decisions else 0
            if before:  # now, while the last strand still holds those insertions
                self.loom.weave(strand.woven, sequence.tokens[: max(0, strand.examined - 1)], sequence.decisions)
            self._strands[transcript] = strand
        return strand


def _copied_from(draft: Draft) -> TokenSequence | None:
    """A reply that ends before its `choices_after` marker goes on in a copy of its sequence, without the last token."""
    *earlier, sequence = draft.request.transcript.sequences
    if not earlier or sequence.decisions or earlier[-1].turns[-1] != draft.request.turn:
        return None
    kept = earlier[-1].tokens[:-1]
    return earlier[-1] if sequence.tokens[: len(kept)] == kept else None
