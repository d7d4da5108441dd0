"""Copies of a run's metrics, for TensorBoard and Weights & Biases. An evaluation's keys begin with `eval/`."""

import math
import secrets

from ...envs import require
from ...interactions import Episode
from .observers import Observed, Observer


class Tracker(Observer):
    def log(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def stepped(self, stats: dict[str, float], episodes: list[Episode]) -> None:
        self._log(stats, "")

    def evaluated(self, stats: dict[str, float]) -> None:
        self._log(stats, "eval/")

    def _log(self, stats: dict[str, float], prefix: str) -> None:
        finite = {key: value for key, value in stats.items() if value is not None and math.isfinite(value)}
        self.log(int(finite.pop("step")), {prefix + key: value for key, value in finite.items()})


class TensorBoard(Tracker):
    """Writes to `tensorboard/` in the run's folder."""

    def __init__(self) -> None:
        require("tensorboard", "tensorboard")
        self._writer = None

    def started(self, trainer: Observed) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run plays the steps after its checkpoint again, so what was logged of them is withdrawn.
        step = trainer.progress.step
        self._writer = SummaryWriter(str(trainer.folder.path / "tensorboard"), purge_step=step + 1 if step else 0)

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._writer:
            for key, value in values.items():
                self._writer.add_scalar(key, value, step)
            self._writer.flush()

    def stopped(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None


class WandB(Tracker):
    """Sends the metrics and the settings. Project, account and offline mode come from W&B's own variables."""

    def __init__(self) -> None:
        self._wandb, self._run = require("wandb", "wandb"), None

    def started(self, trainer: Observed) -> None:
        folder = trainer.folder.path.resolve()
        # The id is kept with the run, so that a resumed run goes on with the same curves.
        if not (kept := folder / "wandb-id.txt").exists():
            kept.write_text(secrets.token_hex(8))
        settings = self._wandb.Settings(console="off")  # Or it would upload the games that the terminal shows.
        self._run = self._wandb.init(
            dir=folder,
            name=folder.name,
            id=kept.read_text().strip(),
            resume="allow",
            config=trainer.folder.settings,
            settings=settings,
            reinit="create_new",
        )
        # W&B's own step cannot go back, as ours does when a run resumes.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._run:
            self._run.log({"step": step, **values})

    def stopped(self) -> None:
        if self._run:
            self._run.finish()
            self._run = None


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WandB}
