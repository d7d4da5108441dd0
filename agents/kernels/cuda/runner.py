"""The sampler's passes on a GPU: one upload and one graph launch each, and no wait for the device.

A pass is padded to a bucket's size, and all that varies within a bucket is read from one buffer on the device. Graphs
hold the addresses of a rollout's weights and pool, so they are freed with them and can never replay an old policy.
"""

import gc
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...model.attention import Segment
from ...model.network import Network, Runner
from ...model.recurrent import Recurrence
from ...sampling.runner import grown
from .attention import Layout, Pool, tile_length

BUCKETS = (16, 32, 64, 128, 192, 256, 320, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
Pass = Callable[[], Tensor]
Recorder = Callable[[Pass], Pass]
"""Records the device's work in a pass without doing it, and gives a function that does it."""

_capturing = threading.Lock()


@contextmanager
def _uncollected() -> Iterator[None]:
    """A dead graph that the collector found during a capture would break that capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class GraphRecorder:
    """Records CUDA graphs that share their scratch memory: a result holds only until the next of them runs."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.memory = device, torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # its own, since a graph that dies frees its stream's cuBLAS workspace
        free, total = torch.cuda.mem_get_info(device)
        if free < total / 8:  # a capture cannot take memory back from the allocator's cache, nor from dead graphs
            with _capturing:
                torch.cuda.empty_cache()

    def __call__(self, compute: Pass) -> Pass:
        # `torch.cuda.graph` would also wait for the device and empty the cache, at every capture.
        with _capturing, torch.cuda.device(self.device), torch.cuda.stream(self._stream), _uncollected():
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self.memory, capture_error_mode="thread_local")  # environments may use the GPU too
            try:
                result = compute()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class KernelRunner(Runner):
    """Without a `recorder`, it launches every kernel of every pass."""

    max_tokens, asynchronous = BUCKETS[-1], True

    def __init__(
        self,
        network: Network,
        capacity: int,
        recorder: Callable[[torch.device], Recorder] | None,
        first_size: int = 1 << 18,
    ) -> None:
        """The pool starts with `first_size` slots, and the buffer with a few times as many numbers. Both can grow."""
        self.network, self.capacity = network, capacity
        self.tile, self._recorder = tile_length(network.model.config), recorder
        empty = partial(torch.empty, 0, dtype=network.dtype, device=network.device)
        self.pool = {
            layer: (empty(heads.keys, heads.size), empty(heads.keys, heads.value_size))
            for layer, heads in network.traits.layers.items()
        }
        self._buffer = torch.empty(8 * first_size, dtype=torch.int32, device=network.device)
        self._grow_pool(first_size)

    def _grow_pool(self, slots: int) -> None:
        self._spare = min(slots, self.capacity)
        """The slot that padding writes to, just past those that hold keys."""
        for layer, (keys, values) in self.pool.items():
            self.pool[layer] = grown(keys, self._spare + 1), grown(values, self._spare + 1)
        self._forget_graphs()

    def _forget_graphs(self) -> None:
        self._graphs: dict[int, Pass | None] = {}
        """For each bucket that has run, its graph once it has one."""
        self._record = self._recorder and self._recorder(self.network.device)

    def forward(
        self, tokens: list[int], segments: list[Segment], rows: list[int], recur: Recurrence | None = None
    ) -> Tensor:
        size = BUCKETS[bisect_left(BUCKETS, len(tokens))]
        staged = self._stage(size, tokens, segments, rows)
        if len(staged) > len(self._buffer):
            self._buffer = self._buffer.new_empty(2 * len(staged))
            self._forget_graphs()
        self._buffer[: len(staged)].copy_(staged, non_blocking=True)
        if self.drawn is not None:
            ids = self._buffer[: len(tokens)]
            ids.copy_(torch.where(ids < 0, self.drawn[(-1 - ids).clamp_min(0)], ids))
        # A bucket's first pass compiles and loads whatever it needs, which a capture may not; its second is captured.
        compute = partial(self._compute, size)
        if size not in self._graphs or self._record is None:
            self._graphs[size] = None
        elif self._graphs[size] is None:
            self._graphs[size] = self._record(compute)
        hidden = (self._graphs[size] or compute)()
        return hidden.index_select(0, self._buffer[len(staged) - len(rows) : len(staged)])

    def _stage(self, size: int, tokens: list[int], segments: list[Segment], rows: list[int]) -> Tensor:
        """The buffer's content: `size` each of ids, positions, written slots and tiles, then the table, then `rows`."""
        layout = Layout(segments, self.tile)
        table_end = 7 * size + layout.table_size
        # A new tensor each time, as the last may still be on its way. torch reuses pinned memory once it has arrived.
        staged = torch.empty(table_end + len(rows), dtype=torch.int32, pin_memory=self._buffer.is_cuda)
        flat = staged.numpy()
        table = np.concatenate([segment.slots for segment in segments], out=flat[7 * size : table_end])
        flat[: 7 * size], flat[table_end:] = 0, rows
        written = table[layout.entries]
        if written.max() >= self._spare:
            self._grow_pool(2 * int(written.max()))
        columns = flat[: 3 * size].reshape(3, size)
        columns[2] = self._spare
        columns[:, : len(tokens)] = tokens, layout.positions, written
        flat[3 * size : 3 * size + layout.tiles.size] = layout.tiles.reshape(-1)
        return staged

    def _compute(self, size: int) -> Any:
        ids, positions, written = (column.long() for column in self._buffer[: 3 * size].view(3, size))
        tiles, table = self._buffer[3 * size : 7 * size].view(size, 4), self._buffer[7 * size :]
        attend = Pool(self.pool, written, tiles, table, self.tile)
        hidden, _ = self.network.body(input_ids=ids[None], position_ids=positions[None], use_cache=False, attend=attend)
        return hidden[0]
