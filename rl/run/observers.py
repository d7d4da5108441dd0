"""Who hears of a run's progress. A terminal, a tracker or a test is an `Observer` in `trainer.observers`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ...envs import printable
from ...interactions import Episode
from ...interactions.diagnoses import diagnose
from ..config.settings import TrainConfig
from .folder import RunFolder

if TYPE_CHECKING:
    from .progress import Progress

_SHOWN = {
    "reward/mean": "reward {:.3f}",
    "success/mean": "success {:.0%}",
    "loss": "loss {:+.4f}",
    "dpo/accuracy": "accuracy {:.0%}",
    "entropy": "entropy {:.2f}",
    "kl": "kl {:.3f}",
    "logprob_gap": "gap {:.0e}",
}
_SHOWN_IF_ANY = {
    "end/error": "{:.0f} failed",
    "end/timeout": "{:.0f} timed out",
    "data/too_long": "{:.0f} rows too long",
    "updates/skipped": "{:.0f} updates skipped: gradient not finite",
}


class Observed(Protocol):
    """What the built-in observers use of a `Trainer`."""

    config: TrainConfig
    folder: RunFolder
    progress: Progress

    def describe(self) -> dict[str, str]: ...


class Observer:
    """Each method does nothing until it is overridden."""

    def started(self, trainer: Observed) -> None:
        """`learn` has its folder, and is about to take its first step."""

    def stepped(self, stats: dict[str, float], episodes: list[Episode]) -> None:
        """A step ended, with this line of metrics.jsonl, having played these episodes."""

    def evaluated(self, stats: dict[str, float]) -> None:
        """An evaluation ended, with this line of evaluations.jsonl."""

    def saved(self, checkpoint: Path) -> None:
        """A checkpoint is on disk."""

    def stopped(self) -> None:
        """`learn` is over, for whatever reason."""


class Printer(Observer):
    """A few lines at the start, and then one for each step and evaluation."""

    def write(self, line: str) -> None:
        print(printable(line), flush=True)

    def started(self, trainer: Observed) -> None:
        self._steps = trainer.config.steps
        self.history: list[dict[str, float]] = trainer.folder.lines("metrics.jsonl")
        self._diagnosed: set[str] = set()
        for label, text in trainer.describe().items():
            self.write(f"{label:<11}{text}")

    def stepped(self, stats: dict[str, float], episodes: list[Episode]) -> None:
        parts = [f"step {stats['step']:>{len(str(self._steps))}}/{self._steps}"]
        parts += [form.format(stats[key]) for key, form in _SHOWN.items() if key in stats]
        parts += [f"{stats['time/rollout']:.1f}s + {stats['time/update']:.1f}s"]
        self.write("  ".join(parts + _troubles(stats)))
        self.history.append(stats)
        for trouble, remedy in diagnose(self.history).items():
            if trouble not in self._diagnosed:
                self._diagnosed.add(trouble)
                self.write(f"{'diagnosis':<11}{trouble}. {remedy}")

    def evaluated(self, stats: dict[str, float]) -> None:
        for variant, results in by_variant(stats).items():
            self.write("  ".join([f"eval at step {stats['step']}{variant}", *headline(results)]))


def by_variant(stats: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """An evaluation's results under each suffix, such as "@beta=1", or under "" if there is none."""
    variants: dict[str, dict[str, float]] = {}
    for key in (key for key in stats if key != "step"):
        name = re.sub(r"(@\w+=[^@]+)+$", "", key)
        variants.setdefault(key.removeprefix(name), {})[name] = stats[key]
    return variants


def headline(results: Mapping[str, float]) -> list[str]:
    """The main figures of one evaluation, with their 95% intervals."""
    parts = []
    for name, form in ("reward", ".3f"), ("success", ".1%"):
        if (mean := results.get(f"{name}/mean")) is not None:
            low, high = results.get(f"{name}/low"), results.get(f"{name}/high")
            parts.append(f"{name} {mean:{form}}" + ("" if low is None else f" ({low:{form}} to {high:{form}})"))
    parts += [f"{key} {value:.1%}" for key, value in results.items() if key.startswith("pass@") and key != "pass@1"]
    parts += [f"{key[8:]} {value:.3f}" for key, value in results.items() if key.startswith("metrics/")]
    return parts + _troubles(results)


def _troubles(stats: Mapping[str, float]) -> list[str]:
    return [form.format(stats[key]) for key, form in _SHOWN_IF_ANY.items() if stats.get(key)]
