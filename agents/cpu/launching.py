"""Runs kernels on torch's own OpenMP threads. A second team, such as Numba's, would spin on the same cores."""

import ctypes
import zlib
from collections.abc import Callable
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from . import require_first_order
from .vectors import Pointer, intrinsic, jit

_KINDS = {
    torch.float32: Pointer(types.float32),
    torch.bfloat16: Pointer(types.uint16),
    torch.int64: Pointer(types.int64),
    int: types.int64,
    float: types.float32,
}
_dtype = attrgetter("dtype")
_EDITION = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
binding.add_symbol("GOMP_parallel", ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value)


def _compiled(body: Callable[..., None]) -> Any:
    body.__qualname__ += f"_{_EDITION}"  # which names its cache, since Numba watches only a function's own file
    return jit(cache=True, nogil=True)(body)


@intrinsic
def _in_parallel(_: Any, address: Any, count: Any, threads: Any, arguments: Any) -> Any:
    """Have each thread claim indices below `count`, and call the compiled function at `address` with them."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address, count, threads, packed = values
        kinds, void, pointer = (types.int64, *arguments), ir.VoidType(), cgutils.voidptr_t
        job = cgutils.make_anonymous_struct(builder, [count.type(0), count, address, packed])

        worker = ir.Function(builder.module, ir.FunctionType(void, [pointer]), "worker")
        worker.linkage = "internal"
        inner = ir.IRBuilder(worker.append_basic_block())
        shared = inner.bitcast(worker.args[0], job.type.as_pointer())
        end, body, given = (inner.load(cgutils.gep_inbounds(inner, shared, 0, field)) for field in (1, 2, 3))
        signature = context.call_conv.get_function_type(types.none, kinds)
        body = inner.inttoptr(body, signature.as_pointer())
        inner.branch(loop := worker.append_basic_block())
        inner.position_at_end(loop)
        index = inner.atomic_rmw("add", cgutils.gep_inbounds(inner, shared, 0, 0), count.type(1), "monotonic")
        with inner.if_then(inner.icmp_signed(">=", index, end)):
            inner.ret_void()
        given = [index, *cgutils.unpack_tuple(inner, given)]
        outputs = [cgutils.alloca_once(inner, kind.pointee) for kind in signature.args[:2]]
        inner.call(body, [*outputs, *given])  # Numba's convention: places for a result and an error come first
        inner.branch(loop)

        data, int32 = builder.bitcast(cgutils.alloca_once_value(builder, job), pointer), ir.IntType(32)
        kind = ir.FunctionType(void, [worker.type, pointer, int32, int32])
        start = cgutils.get_or_insert_function(builder.module, kind, "GOMP_parallel")
        builder.call(start, [worker, data, builder.trunc(threads, int32), int32(0)])
        return context.get_dummy_value()

    return types.none(address, count, threads, arguments), generate


@_compiled
def _launch(address: int, count: int, threads: int, arguments: Any) -> None:
    _in_parallel(address, count, threads, arguments)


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
        launch(address, count, torch.get_num_threads() if count > 1 else 1, arguments)

    def _compile(self, dtypes: tuple[torch.dtype, ...]) -> tuple[Callable, int]:
        left = iter(dtypes)
        kinds = tuple(_KINDS[next(left) if kind is Any else kind] for kind in self._kinds)
        self._body.compile(signature := (types.int64, *kinds))
        body = self._body.overloads[signature]
        launch = _launch.compile((types.int64, types.int64, types.int64, types.Tuple(kinds)))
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
