"""The processes of `torchrun`. Without it there is one, and nothing here does anything.

Every rank holds every episode of a step and computes the same advantages. Only playing and scoring are divided, so
their number cannot change an update. The first rank alone writes to the run's folder.
"""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..config.settings import TrainConfig
from ..run.folder import RunFolder


class Ranks:
    """Methods that involve the others must be called by all, in the same order and from the main thread."""

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self.index, self.count, self.leads = index, count, index == 0

    @classmethod
    def joined(cls, device: str) -> Ranks:
        """Meet the other ranks, and make this one's GPU the current device."""
        if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return cls()
        on_gpu = device != "cpu" and torch.cuda.is_available()
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        if not dist.is_initialized():
            # A rank may wait for as long as the others play. A dead one is noticed by its closed connection.
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timedelta(hours=12))
            if not on_gpu:  # NCCL could wait here for the others, and keep a rank that has failed from ending.
                atexit.register(dist.destroy_process_group)
        return cls(dist.get_rank(), dist.get_world_size())

    def folder(self, config: TrainConfig, **hooks: Any) -> RunFolder:
        """The run's folder, which only the first rank can change."""
        folder = (RunFolder if self.leads else _Unchanging)(config, **hooks)
        if self.count > 1 and config.output_dir is None:
            path = self.first(lambda: folder.path.resolve())
            return folder if self.leads else _Unchanging(config.model_copy(update={"output_dir": path}), **hooks)
        return folder

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, in their order."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            with self.in_touch():
                dist.all_gather_object(values, value)
        return values

    def first[T](self, work: Callable[[], T]) -> T:
        """What `work` returns on the first rank, which alone calls it."""
        result: Any = work() if self.leads else None
        return self.gather(result)[0]

    def combine(self, tensors: Iterable[Tensor], how: Any = dist.ReduceOp.SUM) -> None:
        """Reduce each tensor over the ranks, in place."""
        with self.in_touch():
            started: list[Any] = [dist.all_reduce(tensor, how, async_op=True) for tensor in tensors if self.count > 1]
            for work in started:
                work.wait()

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the first one's values, since a model that each process made for itself may differ."""
        with self.in_touch():
            for tensor in tensors if self.count > 1 else ():
                dist.broadcast(tensor, 0)

    def share(self, costs: Sequence[int]) -> list[int]:
        """The indices of this rank's items. Each, from the dearest down, goes to the rank that has least so far."""
        loads, mine = [0] * self.count, []
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            lightest = loads.index(min(loads))
            loads[lightest] += costs[index]
            mine += [index] * (lightest == self.index)
        return sorted(mine)

    @contextlib.contextmanager
    def in_touch(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error):
                raise
            raise ConnectionError(f"rank {self.index} lost touch with another, whose own error is the cause") from error


class _Unchanging(RunFolder):
    @contextlib.contextmanager
    def opened(self, step: int) -> Iterator[None]:
        yield

    def append(self, name: str, line: dict[str, Any]) -> None:
        pass

    def claim(self, **changes: Any) -> None:
        pass

    def prune(self) -> None:
        pass
