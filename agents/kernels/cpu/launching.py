"""Runs kernels on torch's own OpenMP threads. A second team, such as Numba's, would spin on the same cores.

A launch is a *job*: a row of words that holds the kernel and its arguments. A `Tape` keeps jobs to run them later.
"""

import ctypes
import threading
import zlib
from collections.abc import Callable
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from ..linear import require_first_order
from .vectors import INDEX, Pointer, inlined, intrinsic, jit, scratch

_KINDS = {
    torch.float32: Pointer(types.float32),
    torch.float64: Pointer(types.float64),
    torch.bfloat16: Pointer(types.uint16),
    torch.int64: Pointer(types.int64),
    int: types.int64,
    float: types.float32,
}
_NEXT, _WORKER, _COUNT, _BODY, _ARGUMENTS, _WORDS = *range(5), 32
"""A job's fields, and its length."""
_Job = Pointer(types.int64)
_parallel: Any = types.ExternalFunction("GOMP_parallel", types.none(types.int64, _Job, types.int32, types.int32))
_dtype = attrgetter("dtype")
_EDITION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
binding.add_symbol("GOMP_parallel", ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value)


def _compiled(body: Callable[..., None]) -> Any:
    body.__qualname__ += f"_{_EDITION}"  # which names its cache, since Numba watches only a function's own file
    return jit(cache=True, nogil=True)(body)


@intrinsic
def _write(_: Any, place: Any, body: Any, count: Any, arguments: Any) -> Any:
    """Write a job. Its worker claims indices below `count`, and calls the compiled `body` with each."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        place, body, count, packed = values
        worker = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t]), "worker")
        worker.linkage = "internal"
        job = cgutils.make_anonymous_struct(builder, [count.type(0), worker, count, body, packed])
        builder.store(job, builder.bitcast(place, job.type.as_pointer()))

        inner = ir.IRBuilder(worker.append_basic_block())
        shared = inner.bitcast(worker.args[0], job.type.as_pointer())
        end, body, given = (
            inner.load(cgutils.gep_inbounds(inner, shared, 0, at)) for at in (_COUNT, _BODY, _ARGUMENTS)
        )
        signature = context.call_conv.get_function_type(types.none, (types.int64, *arguments))
        body = inner.inttoptr(body, signature.as_pointer())
        inner.branch(loop := worker.append_basic_block())
        inner.position_at_end(loop)
        index = inner.atomic_rmw("add", cgutils.gep_inbounds(inner, shared, 0, _NEXT), count.type(1), "monotonic")
        with inner.if_then(inner.icmp_signed(">=", index, end)):
            inner.ret_void()
        given = [index, *cgutils.unpack_tuple(inner, given)]
        outputs = [cgutils.alloca_once(inner, kind.pointee) for kind in signature.args[:2]]
        inner.call(body, [*outputs, *given])  # Numba's convention: places for a result and an error come first
        inner.branch(loop)
        return context.get_dummy_value()

    return types.none(place, body, count, arguments), generate


@intrinsic
def _at(_: Any, address: Any) -> Any:
    return _Job(address), lambda context, builder, _, values: builder.inttoptr(values[0], context.get_value_type(_Job))


@inlined
def _run(job: Any, threads: int) -> None:
    _parallel(job[_WORKER], job, threads if job[_COUNT] > 1 else 1, 0)


@_compiled
def _launch(body: int, count: int, threads: int, arguments: Any, place: int) -> None:
    """Run a job, or only write it if a `place` is given."""
    job = _at(place) if place else scratch(_WORDS, INDEX)
    _write(job, body, count, arguments)
    if not place:
        _run(job, threads)


@_compiled
def _replay(jobs: np.ndarray, addresses: np.ndarray, threads: int) -> None:
    job = scratch(_WORDS, INDEX)
    for repeat in range(len(addresses)):
        for number in range(len(jobs)):
            for at in range(_WORDS):
                job[at] = jobs[number, at]
                for which in range(addresses.shape[1]):
                    if jobs[number, at] == addresses[0, which]:
                        job[at] = addresses[repeat, which]
            _run(job, threads)


class _Thread(threading.local):
    tape: Tape | None = None


_thread = _Thread()


class Tape:
    """Within it, kernels are recorded and do not run, so no operator of torch may read or write what they do."""

    def __init__(self) -> None:
        self._jobs = np.zeros((32, _WORDS), np.int64)
        self._start = self._jobs.ctypes.data
        self._arguments: list[Any] = []

    def place(self, arguments: Any) -> int:
        """Where to write the next job. Its arguments are kept, so that their memory stays theirs."""
        assert len(self._arguments) < len(self._jobs)
        self._arguments.append(arguments)
        return self._start + (len(self._arguments) - 1) * self._jobs.strides[0]

    def __enter__(self) -> Self:
        _thread.tape = self
        return self

    def __exit__(self, *error: object) -> None:
        _thread.tape = None

    def replay(self, addresses: np.ndarray) -> None:
        """Run the jobs once for each row of addresses [R, N], with that row's tensors in place of the first row's."""
        _replay(self._jobs[: len(self._arguments)], addresses, torch.get_num_threads())


class Kernel:
    """`kernel(count, *arguments)` calls `body(index, *arguments)` for each index.

    Parameters annotated `Any` take tensors, and see pointers. A kernel is compiled on first use for each set of dtypes,
    and Numba keeps the result on disk.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body: Any = _compiled(body)
        self._kinds = list(body.__annotations__.values())[1:-1]
        self._tensors = itemgetter(*(at for at, kind in enumerate(self._kinds) if kind is Any))
        self._entries: dict[tuple[torch.dtype, ...], tuple[Callable, int]] = {}

    def __call__(self, count: int, *arguments: Tensor | int | float) -> None:
        dtypes = tuple(map(_dtype, self._tensors(arguments)))
        launch, address = self._entries.get(dtypes) or self._compile(dtypes)
        launch(address, count, torch.get_num_threads(), arguments, _thread.tape.place(arguments) if _thread.tape else 0)

    def _compile(self, dtypes: tuple[torch.dtype, ...]) -> tuple[Callable, int]:
        left = iter(dtypes)
        kinds = tuple(_KINDS[next(left) if kind is Any else kind] for kind in self._kinds)
        self._body.compile(signature := (types.int64, *kinds))
        body = self._body.overloads[signature]
        launch = _launch.compile((types.int64, types.int64, types.int64, types.Tuple(kinds), types.int64))
        self._entries[dtypes] = launch, body.library.get_pointer_to_function(body.fndesc.llvm_func_name)
        return self._entries[dtypes]


class Operation(torch.autograd.Function):
    """Kernels as a differentiable function. A subclass has `compute(*inputs)` and `gradients(to_out, *inputs)`."""

    compute: Callable[..., Tensor]
    gradients: Callable[..., tuple[Tensor | None, ...]]

    @classmethod
    def run(cls, *inputs: Any) -> Any:
        return cls.apply(cls, *inputs) if torch.is_grad_enabled() else cls.compute(*inputs)

    @staticmethod
    def forward(ctx: Any, kind: Any, *inputs: Any) -> Tensor:
        ctx.kind, ctx.others = kind, [None if isinstance(each, Tensor) else each for each in inputs]
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
        return kind.compute(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        require_first_order()
        inputs = (other if each is None else each for each, other in zip(ctx.saved_tensors, ctx.others, strict=True))
        return None, *ctx.kind.gradients(grads[0].contiguous(), *inputs)
