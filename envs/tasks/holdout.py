"""Which tasks a run trains on and which it evaluates on. No question is on both sides, across all of a run's files."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from .files.rows import Rows
from .identity import likely_question, question_identity

_MOST_HELD_OUT = 256
_NONE = np.zeros(0, dtype=np.uint64)

Played = Callable[[], Sequence[Any]]
"""Gives the tasks that a model has been trained on. That is slow, so it is called only where a row is in doubt."""


class TaskSet:
    """The run's tasks, or those of a member of a mixture, with any rows that the user `named` for evaluation.

    `question` is the columns that the model is shown, where they are known.
    """

    def __init__(
        self, name: str, rows: Sequence[Any], named: Sequence[Any] | None, question: Sequence[str], fraction: float
    ) -> None:
        self.name, self.rows, self.named, self.fraction = name, rows, named, fraction
        self.question = tuple(question) or likely_question(rows or named or ())
        self.named_question: tuple[str, ...] = ()
        """The same for the named rows, if evaluation shows other columns than training does."""
        self.trains = True
        """False where the rows serve only an evaluation."""
        self.training: Sequence[Any] = rows
        self.evaluation: Sequence[Any] = named or ()
        self.overlap = ""
        """What became of rows that were meant for evaluation and are trained on."""
        self._identities = lru_cache(lambda columns: _identities(rows, columns))

    @property
    def questions(self) -> np.ndarray:
        """The identity of each row's question."""
        return self._identities(self.question)

    @property
    def _asked(self) -> tuple[str, ...]:
        """The columns of the question in a row for evaluation."""
        first = self.named[0] if self.named else None
        lacks = isinstance(first, Mapping) and not first.keys() >= set(self.question)
        return self.named_question if lacks and self.named_question else self.question

    def proposal(self) -> np.ndarray:
        """The questions that it would hold out. They are the same for every seed, so that runs compare."""
        if self.named is not None:
            return _identities(self.named, self._asked)
        distinct, _ = np.unique(self.questions, return_index=True)  # With indices it sorts, which is quicker.
        return distinct[: self.share_of(len(distinct))]

    def share_of(self, count: int) -> int:
        return min(_MOST_HELD_OUT, int(count * self.fraction))

    def evaluate_on(self, rows: Sequence[Any], trained: np.ndarray) -> None:
        """Take those of `rows` whose questions are not among the `trained`."""
        unseen = np.flatnonzero(~_among(_identities(rows, self._asked), trained))
        self.evaluation, self.overlap = _chosen(rows, unseen), ""
        if self.named and not len(unseen):
            self.evaluation, self.overlap = rows, "all rows for evaluation are trained on too, so none is held out"
        elif len(unseen) < len(rows):
            self.overlap = f"{len(rows) - len(unseen):,} more are left out of evaluation because they are trained on"

    def describe(self) -> str:
        unused = len(self.rows) - len(self.training) - len(self.evaluation) * (self.named is None)
        repeats = f"{unused:,} more are left out of training because they ask a held-out question"
        sides = f"{len(self.training):,} to train on, {len(self.evaluation):,} to evaluate on"
        return "; ".join(filter(None, [sides, self.overlap or repeats * bool(unused)]))


@dataclass
class Split:
    """What a run records, so that it holds out the same questions however its files are changed afterwards."""

    held_out: list[str]
    """Their identities, in hexadecimal."""
    columns: dict[str, list[str]]
    """What makes up a question, for each set of tasks."""
    drawn: bool
    """Whether some were drawn from the run's own rows, rather than named by the user."""

    @property
    def questions(self) -> np.ndarray:
        return np.array([int(each, 16) for each in self.held_out], dtype=np.uint64)

    def matcher(self) -> Callable[[Any], bool]:
        """A test of whether a row of tasks, or a question's text, is held out."""
        held, ways = set(self.questions.tolist()), {tuple(columns) for columns in self.columns.values()}
        return lambda task: any(question_identity(task, columns) in held for columns in ways)


def new_split(sets: Sequence[TaskSet], inherited: Split | None = None, played: Played = tuple) -> Split:
    """A model that an earlier run trained keeps that run's held-out questions, and holds out none that it `played`."""
    held, before = _NONE, inherited.questions if inherited else _NONE
    for each in sets:
        own = each.proposal()
        if each.named is None and len(kept := np.intersect1d(each.questions, before)):
            own = kept[: each.share_of(len(each.rows))]
        elif not _among(own, before).all():
            own = own[~_among(own, _trained_on(played, each.question))]
        held = np.union1d(held, own)
    for each in sets:
        # Evaluating on all the training rows is a choice, and not a leak.
        if each.trains and _among(each.questions, held).all():
            held = np.setdiff1d(held, each.questions)
    return _split_of(sets, held)


def recovered_split(sets: Sequence[TaskSet], played: Sequence[Any], evaluated: Sequence[Any]) -> Split:
    """For a run that recorded no split: the questions that it has `evaluated` on, and never `played` in training."""
    unseen = [np.setdiff1d(_identities(evaluated, each.question), _identities(played, each.question)) for each in sets]
    return _split_of(sets, np.unique(np.concatenate(unseen)))


def _split_of(sets: Sequence[TaskSet], held: np.ndarray) -> Split:
    drawn = any(each.named is None and _among(each.questions, held).any() for each in sets)
    columns = {each.name: [*each.question] for each in sets}
    return Split([f"{question:016x}" for question in held.tolist()], columns, drawn)


def divide(sets: Sequence[TaskSet], split: Split, played: Played = tuple) -> None:
    """Give each set its two sides."""
    held, trained = split.questions, _NONE
    for each in sets:
        each.question = tuple(split.columns.get(each.name, each.question))
        is_held = _among(each.questions, held)
        each.training = _chosen(each.rows, np.flatnonzero(~is_held))
        trained = np.concatenate([trained, each.questions[~is_held & each.trains]])
    for each in sets:
        if each.named is None:
            _, places, _ = np.intersect1d(each.questions, held, return_indices=True)
            is_whole = not each.trains and not each.share_of(len(each.rows))
            each.evaluate_on(each.rows if is_whole else _chosen(each.rows, places[:_MOST_HELD_OUT]), trained)
        else:
            # A row that the run knows from neither side may have been moved here from its training file.
            is_known = _among(each.proposal(), np.concatenate([held, trained])).all()
            moved = _NONE if is_known else _trained_on(played, each.question)
            each.evaluate_on(each.named, np.concatenate([trained, moved]))


def divide_by_place(sets: Sequence[TaskSet], played: Played, evaluated: Iterable[Any]) -> None:
    """The split of a run that recorded none, which drew row numbers. `evaluated` is tasks that it has evaluated on."""
    trained, meant = _NONE, []
    for each in sets:
        count = each.share_of(len(each.rows)) if each.named is None else 0
        places = np.array(sorted(random.Random(0).sample(range(len(each.rows)), count)), dtype=int)
        kept = np.delete(np.arange(len(each.rows)), places)
        each.training = _chosen(each.rows, kept)
        trained = np.concatenate([trained, each.questions[kept] if each.trains else _NONE])
        meant.append(each.named or _chosen(each.rows, places))
    # Reading all of a run's episodes is slow, and needless if the rows in those places are still the same.
    known = {question_identity(row, ()) for rows in meant for row in rows}
    is_unchanged = known == {question_identity(task, ()) for task in evaluated}
    for each, rows in zip(sets, meant, strict=True):
        moved = _NONE if is_unchanged else _trained_on(played, each.question)
        each.evaluate_on(rows, np.concatenate([trained, moved]))


def _trained_on(played: Played, columns: Sequence[str]) -> np.ndarray:
    """The questions that were played, whose run may have read them from another column than these."""
    return np.concatenate([_identities(played(), each) for each in {tuple(columns), likely_question(played())}])


def _identities(rows: Iterable[Any], columns: Sequence[str]) -> np.ndarray:
    return np.fromiter((question_identity(row, columns) for row in rows), dtype=np.uint64)


def _among(questions: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `np.isin`, which would spend seconds on finding a million rows' distinct values."""
    others = np.sort(others)
    return others.searchsorted(questions, "right") > others.searchsorted(questions, "left")


def _chosen(rows: Sequence[Any], places: np.ndarray) -> Sequence[Any]:
    return Rows(len(places), lambda at: rows[int(places[at])])
