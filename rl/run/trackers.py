"""Copies of a run's metrics, for TensorBoard and Weights & Biases. An evaluation's keys begin with `eval/`."""

import contextlib
import math
import secrets
from collections.abc import Callable, Iterator

from ...envs import require
from ...interactions import Episode
from .observers import Observed, Observer

Log = Callable[[int, dict[str, float]], None]


class Tracker(Observer):
    """Logs to the library of this name, for as long as the trainer learns."""

    def __init__(self, name: str) -> None:
        require(name, name)
        self._open, self._opened = contextlib.contextmanager(_TRACKERS[name]), contextlib.ExitStack()
        self._log: Log | None = None

    def started(self, trainer: Observed) -> None:
        self._log = self._opened.enter_context(self._open(trainer))

    def stepped(self, stats: dict[str, float], episodes: list[Episode]) -> None:
        self._send(stats, "")

    def evaluated(self, stats: dict[str, float]) -> None:
        self._send(stats, "eval/")

    def stopped(self) -> None:
        self._log = None
        self._opened.close()

    def _send(self, stats: dict[str, float], prefix: str) -> None:
        finite = {key: value for key, value in stats.items() if value is not None and math.isfinite(value)}
        if self._log:
            self._log(int(finite.pop("step")), {prefix + key: value for key, value in finite.items()})


def _tensorboard(trainer: Observed) -> Iterator[Log]:
    """Writes to `tensorboard/` in the run's folder."""
    from torch.utils.tensorboard import SummaryWriter

    def log(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)
        writer.flush()

    # A resumed run plays the steps after its checkpoint again, so what was logged of them is withdrawn.
    step = trainer.progress.step
    with SummaryWriter(str(trainer.folder.path / "tensorboard"), purge_step=step + 1 if step else 0) as writer:
        yield log


def _wandb(trainer: Observed) -> Iterator[Log]:
    """Sends the metrics and the settings. Project, account and offline mode come from W&B's own variables."""
    wandb, folder = require("wandb", "wandb"), trainer.folder.path.resolve()
    # The id is kept with the run, so that a resumed run goes on with the same curves.
    if not (kept := folder / "wandb-id.txt").exists():
        kept.write_text(secrets.token_hex(8))
    own = {"dir": folder, "name": folder.name, "id": kept.read_text().strip(), "config": trainer.folder.settings}
    settings = wandb.Settings(console="off")  # Or it would upload the games that the terminal shows.
    with wandb.init(**own, resume="allow", settings=settings, reinit="create_new") as run:
        run.define_metric("*", step_metric="step")  # W&B's own step cannot go back, as ours does when a run resumes.
        yield lambda step, values: run.log({"step": step, **values})


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
