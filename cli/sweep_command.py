"""`turngym sweep`."""

from pathlib import Path

from .. import rl
from ..envs import EnvError
from ..rl.config.files import read_settings, refuse_recorded_objects
from .display import say


def sweep(
    config: Path, file: Path, /, *, output_dir: Path | None = None, cpus: float = 1, gpus: float | None = None
) -> None:
    """Train once for each trial of a sweep file, on Ray Tune, and rank the trials.

    Args:
        config: A TOML file with the settings that the trials share.
        file: A YAML file in trlX's format.
        output_dir: Where the trials go, in place of the config's.
        cpus: For each trial.
        gpus: For each trial: one if there are any.
    """
    settings = read_settings(config) | ({"output_dir": output_dir} if output_dir else {})
    refuse_recorded_objects(settings)
    trials = rl.sweep(settings, file, cpus, gpus)
    keys = list(dict.fromkeys(key for trial in trials for key in trial.values))
    rows = [["rank", "score", "step", *keys, "folder"]]
    for rank, trial in enumerate(trials, 1):
        step = f"{trial.step}, stopped" if trial.stopped else trial.step
        values = [trial.score if trial.score is not None else "failed", step, *map(trial.values.get, keys)]
        cells = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values]
        rows.append([str(rank), *cells, Path(trial.folder).name])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
    for trial in trials:
        if trial.error:
            say(f"{Path(trial.folder).name} failed: {trial.error}")
    if trials[0].score is None:
        raise EnvError("no trial gave a score")
    say(f"The best settings are in {Path(trials[0].folder).with_name('best.toml')}.")
