"""A training run in a terminal: its lines scroll by above a live panel. Into a pipe, only the lines go."""

import math
import time
from collections import deque
from datetime import timedelta
from statistics import fmean

from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..interactions import Episode
from ..rl.run.observers import Observed, Printer
from .display import console, say

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 40


class Terminal(Printer):
    def __init__(self) -> None:
        self._live = Live(self, console=console, transient=True, refresh_per_second=1)
        self._ends: deque[float] = deque(maxlen=21)
        """When the latest steps ended. Time left goes by these, so it counts evaluation and saving too."""

    def write(self, line: str) -> None:
        say(line, "bold" if line.startswith("eval") else "yellow" if line.startswith("diagnosis") else None)

    def started(self, trainer: Observed) -> None:
        super().started(trainer)
        self._step = trainer.progress.step
        if console.is_terminal and not console.is_dumb_terminal:
            self._live.start(refresh=True)

    def stepped(self, stats: dict[str, float], episodes: list[Episode]) -> None:
        self._step, now = int(stats["step"]), time.monotonic()
        super().stepped(stats, episodes)
        self._ends += [now] if self._ends else [now - stats["time/rollout"] - stats["time/update"], now]
        self._live.refresh()

    def stopped(self) -> None:
        if self._live.is_started:
            self._live.stop()

    def __rich__(self) -> Panel:
        rows, ends, history = Table.grid(padding=(0, 2)), list(self._ends), self.history[:]
        bar = ProgressBar(self._steps, self._step, _WIDTH)
        if len(ends) < 2:
            rows.add_row("step", bar, f"{self._step}/{self._steps}")
            return Panel(rows, expand=False, border_style="dim")
        pace, last = (ends[-1] - ends[0]) / (len(ends) - 1), history[-1]
        left = max(0, (self._steps - self._step) * pace - min(pace, time.monotonic() - ends[-1]))
        rows.add_row("step", bar, f"{self._step}/{self._steps}, {timedelta(seconds=round(left))} left")
        key = "reward/mean" if "reward/mean" in last else "loss"
        if values := [stats[key] for stats in history if stats.get(key) is not None and math.isfinite(stats[key])]:
            rows.add_row(key.partition("/")[0], Text(_sparkline(values), "cyan"), f"{values[-1]:.3f}")
        speed = f"{pace:.1f} s a step"
        if episodes := last.get("episodes"):
            speed += f", {episodes / pace:,.1f} episodes/s"
        sampled = (episodes or 0) * last.get("tokens/sampled", 0) / max(last["time/rollout"], 1e-9)
        rows.add_row("speed", speed, f"{sampled:,.0f} tokens/s sampled" if sampled else "")
        return Panel(rows, expand=False, border_style="dim")


def _sparkline(values: list[float]) -> str:
    """The whole run, with neighbouring steps averaged once there are too many."""
    width = min(len(values), _WIDTH)
    means = [fmean(values[at * len(values) // width : (at + 1) * len(values) // width]) for at in range(width)]
    low, span = min(means), max(means) - min(means) or 1
    return "".join(_BARS[round((mean - low) / span * (len(_BARS) - 1))] for mean in means)
