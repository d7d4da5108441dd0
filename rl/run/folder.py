"""What a run leaves, and how it is taken up again.

A checkpoint appears by one rename, after its files are on disk, and it is the only thing that a resumed run trusts:
whatever was logged after it is dropped and played again. So a run that is killed at any moment loses and doubles
nothing. A folder that holds anything else is never written to.
"""

import contextlib
import itertools
import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from ...envs import UsageError, name_of
from ..config.files import recorded
from ..config.saved import FORMAT, checkpoints_in, numbered, record_of, step_of
from ..config.settings import TrainConfig
from .identity import difference, identity_of

STATE = "state.json"
OPTIMIZER = "optimizer.safetensors"
KEEP = "keep"
"""A checkpoint that holds a file of this name is never pruned."""
METRICS, EVALUATIONS = "metrics.jsonl", "evaluations.jsonl"
_CONTENTS = ("config.toml", METRICS, EVALUATIONS, "episodes", "advantages", "eval", "checkpoints", "model")


class RunFolder:
    """A run's `output_dir`. Constructing it only reads, and refuses a folder that holds something else."""

    def __init__(self, config: TrainConfig, **hooks: Any) -> None:
        self.config = config
        self._path = config.output_dir.expanduser() if config.output_dir else None
        self.settings = recorded(config)
        self.identity = identity_of(self.settings) | {name: name_of(hook) for name, hook in hooks.items() if hook}
        self.split: dict[str, Any] | None = record_of(self._path).get("split")
        """The questions that the run holds out."""
        self._refuse_other_contents()

    @property
    def path(self) -> Path:
        self._path = self._path or new_folder(self.config.algorithm.name)
        return self._path

    @property
    def finished(self) -> bool:
        """Whether `model/` already holds the weights after `steps` steps, or more."""
        return record_of(self._path).get("finished", 0) >= self.config.steps and (self.path / "model").is_dir()

    def difference(self, identity: Mapping[str, Any]) -> str | None:
        """How an `identity` that was recorded for this folder differs from this run's, if it does."""
        here = self.path.resolve()
        return difference(identity, self.identity, record_of(here).get("folder", here), here)

    def checkpoints(self) -> list[Path]:
        """The complete ones, oldest first."""
        return checkpoints_in(self._path) if self._path else []

    def scores(self) -> dict[int, float]:
        """The mean reward of each step that was evaluated; that of the best variant, if there are several."""
        lines = self.lines(EVALUATIONS)
        rewards = [(line["step"], line[key]) for line in lines for key in line if key.split("@")[0] == "reward/mean"]
        return dict(sorted(pair for pair in rewards if pair[1] is not None))

    def best_checkpoint(self) -> Path | None:
        """The one that was evaluated best, and of equals the newest."""
        scores = self.scores()
        rated = [path for path in reversed(self.checkpoints()) if step_of(path) in scores]
        return max(rated, key=lambda path: scores[step_of(path)], default=None)

    def is_saved(self, step: int) -> bool:
        return step in (0, *map(step_of, self.checkpoints()))

    def is_best(self, step: int) -> bool:
        """Whether `step` was evaluated better than every checkpoint."""
        scores, best = self.scores(), self.best_checkpoint()
        return step in scores and (best is None or scores[step] > scores[step_of(best)])

    def require_room(self, size: int = 0) -> None:
        """Refuse a place that cannot take a checkpoint of `size` bytes, before any work is done that would be lost."""
        path = (self._path / "checkpoints" if self._path else Path("runs")).absolute()
        place = next(each for each in (path, *path.parents) if os.path.exists(each))
        if not (place.is_dir() and os.access(place, os.W_OK | os.X_OK)):
            raise UsageError(f"cannot write to {path}: {place} is read-only, or no folder; set another output_dir")
        if (free := shutil.disk_usage(place).free) < size:
            raise UsageError(f"a checkpoint takes {size / 1e6:,.1f} MB, and {path} has {free / 1e6:,.1f} MB free")

    def lines(self, name: str) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl or evaluations.jsonl, but for any that a kill or a power cut left broken."""
        file, lines = self.path / name, []
        for line in file.read_bytes().splitlines() if file.exists() else ():
            with contextlib.suppress(ValueError):
                lines.append(json.loads(line))
        return [line for line in lines if isinstance(line, dict) and "step" in line]

    def append(self, name: str, line: dict[str, Any]) -> None:
        append_line(self.path / name, line)

    @contextlib.contextmanager
    def opened(self, step: int) -> Iterator[None]:
        """Hold the folder against other processes, as it was when `step` ended."""
        with _locked(self.path):
            self._refuse_other_contents()
            # A finished run whose checkpoints were deleted must not start again over its own results.
            saved = [*map(step_of, self.checkpoints())]
            has_results = not saved or (self.path / "model").exists()
            reached = max([record_of(self._path).get("finished", 0) * has_results, *saved])
            if reached > step:
                raise UsageError(
                    f"{self.path} has reached step {reached}, but this trainer is at step {step}; set a new "
                    f"output_dir, and {self.path / 'model'} as the model if its checkpoints are gone"
                )
            self.claim()
            self._rewind(step)
            yield

    def claim(self, **changes: Any) -> None:
        """Record whose folder this is."""
        make_folder(self.path)
        own = {"format": FORMAT, "folder": str(self.path.resolve()), "settings": self.identity, "split": self.split}
        record = record_of(self._path) | own | changes
        write_whole(self.path / "run.json", json.dumps(record, indent=1))
        write_whole(self.path / "config.toml", tomli_w.dumps(self.settings | {"output_dir": str(self.path.resolve())}))

    def checkpoint_path(self, step: int) -> Path:
        """Where the checkpoint of `step` goes. The logs are first put on disk, since it vouches for them."""
        synced = max(map(step_of, self.checkpoints()), default=0)
        for file in [*self.path.glob("*.jsonl"), *(each for each in self._logs("episodes") if step_of(each) > synced)]:
            _sync(file)
        return self.path / "checkpoints" / f"step-{step:06d}"

    def free_place(self, path: Path) -> Path:
        """`path`, if a checkpoint may take its place and stay there: it is absent, empty, or a checkpoint itself."""
        path = path.expanduser()
        if path.exists() and (not path.is_dir() or (any(path.iterdir()) and not (path / OPTIMIZER).exists())):
            raise UsageError(f"{path} is not a checkpoint, and saving would replace it; name a new folder")
        if self._path and path.resolve().is_relative_to(self._path.resolve() / "model"):
            raise UsageError(f"the run's final weights will replace {path}; name another folder")
        return path.resolve()

    def prune(self) -> None:
        scheduled = [path for path in self.checkpoints() if not (path / KEEP).exists()]
        for path in set(scheduled[: -self.config.keep_checkpoints]) - {self.best_checkpoint()}:
            _remove(path)

    def publish(self) -> None:
        """Make `model/` the weights of the newest checkpoint, without a second copy where links are possible."""
        newest = self.checkpoints()[-1]
        with atomic_folder(self.path / "model") as folder:
            ignore = shutil.ignore_patterns(STATE, KEEP, OPTIMIZER.replace(".", "*."), "buffer")
            shutil.copytree(newest, folder, ignore=ignore, copy_function=_link_or_copy, dirs_exist_ok=True)
        self.claim(finished=step_of(newest))

    def _refuse_other_contents(self) -> None:
        if self._path is None:
            return
        if not (record := record_of(self._path)):
            require_unused(self._path)
        has_results = record and (self.checkpoints() or self.lines(METRICS) or (self._path / "model").exists())
        if has_results and (how := self.difference(record.get("settings", {}))):
            raise UsageError(f"{self._path} holds a different run: {how}; set another output_dir")

    def _rewind(self, step: int) -> None:
        for pattern in "model*.partial", "vllm-*.partial", "checkpoints/*.partial":
            for path in list(self.path.glob(pattern)):
                shutil.rmtree(path)
        evaluations = [line for line in self.lines(EVALUATIONS) if 0 < step >= line["step"]]
        metrics = [line for line in self.lines(METRICS) if line["step"] <= step]
        for name, lines in (EVALUATIONS, evaluations), (METRICS, metrics):
            write_whole(self.path / name, "".join(json.dumps(line) + "\n" for line in lines))
        evaluated = {line["step"] for line in evaluations}
        stale = [file for file in self._logs("episodes") + self._logs("advantages") if step_of(file) > step]
        for file in stale + [file for file in self._logs("eval/**") if step_of(file) not in evaluated]:
            file.unlink()

    def _logs(self, folder: str) -> list[Path]:
        return numbered(self.path, folder, ".jsonl")


def append_line(file: Path, line: Mapping[str, Any]) -> None:
    # JSON has no NaN or infinity, and strict readers refuse a file that holds them.
    line = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in line.items()}
    with file.open("a") as lines:
        lines.write(json.dumps(line) + "\n")


def new_folder(label: str) -> Path:
    """Make a folder under runs/ that no other process has."""
    make_folder(Path("runs"))
    stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    for path in (Path(f"{stem}-{count}" if count > 1 else stem) for count in itertools.count(1)):
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return path
    raise AssertionError


@contextlib.contextmanager
def fresh_folder(path: Path | None) -> Iterator[None]:
    """Hold a folder that has no results yet against other processes, while it gets its own."""
    with _locked(path.expanduser()) if path else contextlib.nullcontext():
        require_unused(path)
        yield


def _locked(path: Path) -> contextlib.AbstractContextManager[Any]:
    make_folder(path)
    try:
        return filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"another process is training or playing in {path}; set another output_dir") from None


def require_unused(path: Path | None) -> None:
    for name in (name for name in _CONTENTS if path and (path.expanduser() / name).exists()):
        raise UsageError(f"{path} already has its own {name}, which would be overwritten; set another output_dir")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {path}: {error.strerror}") from None


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` only once it is whole and on disk."""
    partial = path.with_name(path.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for each in [*partial.rglob("*"), partial]:
            if each.suffix == ".safetensors":  # That library lets only the owner read, whatever the umask.
                each.chmod(partial.stat().st_mode & 0o666)
            _sync(each)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    if path.exists():
        _remove(path)
    partial.rename(path)
    _sync(path.parent)


def _remove(folder: Path) -> None:
    """Renamed first, so that a half-deleted checkpoint is never taken for a whole one."""
    doomed = folder.with_name(folder.name + ".old.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def write_whole(file: Path, text: str) -> None:
    """Replace a file, so that a kill leaves either its old text or its new."""
    temporary = file.with_name(file.name + ".tmp")
    temporary.write_text(text, encoding="utf-8")
    _sync(temporary)
    temporary.replace(file)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy(source, target)
