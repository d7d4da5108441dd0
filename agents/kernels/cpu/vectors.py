"""What Numba lacks for writing kernels as Triton does: pointers into tensors, and vectors of `LANES` floats.

A pointer to `uint16` is one to bfloat16, which `load` and `store` convert. Nothing here checks bounds.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, lower_builtin, models, register_model, type_callable, unbox

_numba: Any = numba
_target = _numba.config.CPU_FEATURES
FEATURES = (binding.get_host_cpu_features().flatten() if _target is None else _target).split(",")
LANES = 16 if "+avx512f" in FEATURES else 8
ROWS = LANES // 2
"""Of a tile of sums. Two tiles fit in the registers, and it takes two to keep the multipliers busy."""
_NATIVE_HALVES = "+avx512bf16" in FEATURES

_INT = ir.IntType(32)
_FLOATS, _INTS, _HALVES = (ir.VectorType(each, LANES) for each in (ir.FloatType(), _INT, ir.IntType(16)))

jit = partial(_numba.njit, error_model="numpy", no_cfunc_wrapper=True)
function = jit(no_cpython_wrapper=True)
"""For functions that kernels call."""
inlined = jit(no_cpython_wrapper=True, forceinline=True)
intrinsic: Callable[[Callable], Any] = _numba.extending.intrinsic


class Pointer(types.CPointer):
    """To the first number of a tensor, which is what Python passes for it."""


class Vector(types.Type):
    pass


_vector = Vector("vector")
register_model(Pointer)(models.PointerModel)
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


@unbox(Pointer)
def _unbox(kind: Pointer, tensor: Any, c: Any) -> NativeValue:
    address = c.pyapi.call_method(tensor, "data_ptr")
    pointer = c.builder.bitcast(c.pyapi.long_as_voidptr(address), c.context.get_value_type(kind))
    c.pyapi.decref(address)
    return NativeValue(pointer)


def _operation(result: Any) -> Callable[[Callable], Any]:
    """Make a function on LLVM values callable from kernels. It gets a builder, and gives a value of type `result`."""

    def define(emit: Callable) -> Any:
        def typer(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                return emit(builder, *cgutils.unpack_tuple(builder, packed[0])) or context.get_dummy_value()

            return result(types.StarArgTuple.from_types(kinds)), generate

        return intrinsic(typer)

    return define


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _repeat(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
    return builder.shuffle_vector(one, one, _INTS(None))


def _floats(builder: Any, value: Any) -> Any:
    """A vector as it is, or a number in every lane."""
    if isinstance(value.type, ir.IntType):
        value = builder.sitofp(value, ir.FloatType())
    elif isinstance(value.type, ir.DoubleType):
        value = builder.fptrunc(value, ir.FloatType())
    return value if value.type == _FLOATS else _repeat(builder, value)


def _read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _is_half(pointer: Any) -> bool:
    return pointer.type.pointee == _HALVES.element


def _raw(pointer: Any, count: int = LANES) -> Any:
    return ir.VectorType(pointer.type.pointee, count)


def _widened(builder: Any, raw: Any) -> Any:
    return raw if raw.type == _FLOATS else builder.bitcast(builder.shl(builder.zext(raw, _INTS), _INTS(16)), _FLOATS)


def _narrowed(builder: Any, value: Any, pointer: Any) -> Any:
    """Floats as they are stored at the pointer: in bfloat16, the nearest, with ties to even."""
    if not _is_half(pointer):
        return value
    if _NATIVE_HALVES:
        return _call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", _HALVES, value)
    bits = builder.bitcast(value, _INTS)
    odd = builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1))
    nearest = builder.lshr(builder.add(builder.add(bits, _INTS(0x7FFF)), odd), _INTS(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), _INTS(0x7FC0), nearest), _HALVES)


def _shuffled(builder: Any, first: Any, second: Any, order: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(order))(list(order)))


def _interleaved(builder: Any, first: Any, second: Any) -> Any:
    return _shuffled(builder, first, second, [at // 2 + at % 2 * LANES for at in range(2 * LANES)])


def _arithmetic(sign: Callable, name: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return _vector if _vector in (left, right) else None

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return getattr(builder, name)(*(_floats(builder, value) for value in values), flags=["contract"])

    type_callable(sign)(lambda _: typer)
    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(sign, *kinds)(generate)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _arithmetic(getattr(operator, _name), _instruction)
    _arithmetic(getattr(operator, f"i{_name}"), _instruction)
for _sign in operator.add, operator.iadd:
    type_callable(_sign)(lambda _: lambda pointer, count: pointer if isinstance(pointer, Pointer) else None)
    lower_builtin(_sign, Pointer, types.Integer)(lambda _, builder, __, values: builder.gep(values[0], values[1:]))

full = _operation(_vector)(_floats)


@_operation(_vector)
def load(builder: Any, pointer: Any) -> Any:
    return _widened(builder, _read(builder, pointer, _raw(pointer)))


@_operation(types.none)
def store(builder: Any, pointer: Any, value: Any) -> None:
    _write(builder, pointer, _narrowed(builder, value, pointer))


@_operation(_vector)
def as_stored(builder: Any, pointer: Any, value: Any) -> Any:
    return _widened(builder, _narrowed(builder, value, pointer))


@_operation(types.none)
def store_pairs(builder: Any, pointer: Any, *sources: Any) -> None:
    """Interleave two vectors. Each may instead be a pointer of the target's dtype, which saves converting."""
    first, second = (
        _narrowed(builder, each, pointer) if each.type == _FLOATS else _read(builder, each, _raw(pointer))
        for each in sources
    )
    _write(builder, pointer, _interleaved(builder, first, second))


@_operation(types.none)
def copy_pair(builder: Any, target: Any, source: Any) -> None:
    _write(builder, target, _read(builder, source, _raw(target, 2)))


@_operation(types.boolean)
def is_half(builder: Any, pointer: Any) -> Any:
    """Whether it points to bfloat16. This is a constant, so a branch on it costs nothing."""
    return ir.IntType(1)(_is_half(pointer))


@_operation(types.none)
def store_transposed(builder: Any, target: Any, target_stride: Any, source: Any, stride: Any) -> None:
    """Transpose a square of `LANES` words a side. A word of the target is one float32, or two bfloat16."""

    def words(row: int) -> Any:
        at = [
            builder.gep(source, [builder.add(builder.mul(stride, stride.type(row)), stride.type(i))])
            for i in (0, LANES)
        ]
        first, second = (_read(builder, each, _raw(source)) for each in at)
        if source.type != target.type:
            first, second = (_narrowed(builder, _widened(builder, each), target) for each in (first, second))
        return builder.bitcast(
            _shuffled(builder, first, second, range(2 * LANES)) if _is_half(target) else first, _FLOATS
        )

    rows, half = [words(row) for row in range(LANES)], LANES // 2
    for _ in range(half.bit_length()):
        zips = [[start + at // 2 + at % 2 * LANES for at in range(LANES)] for start in (0, half)]
        rows = [_shuffled(builder, rows[i], rows[i + half], order) for i in range(half) for order in zips]
    for i, row in enumerate(rows):
        _write(builder, builder.gep(target, [builder.mul(target_stride, target_stride.type(i))]), row)


@_operation(types.UniTuple(_vector, 2))
def load_pairs(builder: Any, pointer: Any) -> Any:
    """The even and the odd ones of `2 * LANES` numbers."""
    pairs = _read(builder, pointer, _raw(pointer, 2 * LANES))
    return _array(builder, (_of_pairs(builder, pairs, half) for half in (0, 1)))


def _of_pairs(builder: Any, pairs: Any, half: int) -> Any:
    if pairs.type.element != _HALVES.element:
        return _shuffled(builder, pairs, pairs, range(half, 2 * LANES, 2))
    words = builder.bitcast(pairs, _INTS)
    return builder.bitcast(builder.and_(words, _INTS(-1 << 16)) if half else builder.shl(words, _INTS(16)), _FLOATS)


@_operation(types.none)
def prefetch(builder: Any, pointer: Any) -> None:
    """Start reading a cache line into the second-level cache. Any address will do."""
    _call(
        builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(pointer, cgutils.voidptr_t), *map(_INT, (0, 2, 1))
    )


@_operation(_vector)
def if_less(builder: Any, *values: Any) -> Any:
    """`third if first < second else fourth`, in each lane."""
    first, second, third, fourth = (_floats(builder, value) for value in values)
    return builder.select(builder.fcmp_ordered("<", first, second), third, fourth)


@_operation(types.float32)
def total(builder: Any, value: Any) -> Any:
    summed = _call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType(), ir.FloatType()(0), value)
    summed.fastmath.add("reassoc")
    return summed


_WHOLE = 1.5 * 2**23 + 127
"""Added to a float, it leaves in the lowest bits the nearest integer, with the bias of an exponent."""
_POINTS = np.cos(np.linspace(0, math.pi, 64)) / 2
_SERIES = tuple(np.polynomial.polynomial.polyfit(_POINTS, 2**_POINTS - 1, range(1, 6), w=2**-_POINTS)[1:].tolist())
"""Of 2 ** r - 1, for r within a half of 0."""
LOG2_E = 1 / math.log(2)


@_operation(_vector)
def _as_exponent(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(value, _INTS), _INTS(23)), _FLOATS)


@inlined
def nearest_integer(x: Any) -> Any:
    return x + _WHOLE - _WHOLE


@inlined
def exp2(x: Any, less: Any) -> Any:
    """2 ** (x - less), up to 2 ** 127, to float32's precision. `less` is an integer, and changes only the exponent.

    It is 0 below 2 ** -87, since products of smaller numbers are denormal, and slow.
    """
    whole = x + (_WHOLE - less)
    r, (a, b, c, d, e) = x - (whole - (_WHOLE - less)), _SERIES
    series = 1 + r * (a + r * (b + r * (c + r * (d + r * e))))
    return if_less(x, less - 87, 0, series * _as_exponent(whole))


@inlined
def exp(x: Any) -> Any:
    return exp2(x * LOG2_E, 0)


_sums, _offsets = types.UniTuple(_vector, ROWS), types.UniTuple(types.int64, ROWS)


@_operation(_sums)
def zeros(builder: Any) -> Any:
    return ir.ArrayType(_FLOATS, ROWS)(None)


def _array(builder: Any, values: Iterable[Any]) -> Any:
    return cgutils.pack_array(builder, list(values))


@_operation(_offsets)
def spaced(builder: Any, stride: Any, rows: Any) -> Any:
    """The offsets of a tile's rows. If there are too few `rows`, the last is repeated."""
    last = builder.sub(rows, rows.type(1))
    indices = (builder.select(builder.icmp_signed("<", last, last.type(i)), last, last.type(i)) for i in range(ROWS))
    return _array(builder, (builder.mul(index, stride) for index in indices))


@_operation(_offsets)
def listed(builder: Any, stride: Any, rows: Any) -> Any:
    """The offsets of a tile's rows, whose numbers are at the pointer `rows`."""
    return _array(builder, (builder.mul(builder.load(builder.gep(rows, [_INT(i)])), stride) for i in range(ROWS)))


@_operation(_sums)
def load_rows(builder: Any, pointer: Any, offsets: Any) -> Any:
    rows = cgutils.unpack_tuple(builder, offsets)
    return _array(builder, (_read(builder, builder.gep(pointer, [offset]), _FLOATS) for offset in rows))


@_operation(types.none)
def store_rows(builder: Any, pointer: Any, offsets: Any, sums: Any) -> None:
    for i, offset in enumerate(cgutils.unpack_tuple(builder, offsets)):
        _write(builder, builder.gep(pointer, [offset]), builder.extract_value(sums, i))


@_operation(types.none)
def rolled(builder: Any) -> None:
    """Keep LLVM from unrolling the loop that calls this, which costs it more registers than there are."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], True).attributes.add("convergent")


@_operation(_sums)
def outer(builder: Any, sums: Any, left: Any, offsets: Any, *right: Any) -> Any:
    """Add to lane l of `sums[i]` the dot product of the pairs at `left + offsets[i]` and at `right + 2 * l`.

    Given two pointers on the right, lane l's pair is the number l of each.
    """
    if len(right) == 1:
        pairs = _read(builder, right[0], _raw(left, 2 * LANES))
    else:
        pairs = _interleaved(builder, *(_read(builder, each, _raw(left)) for each in right))
    for i, offset in enumerate(cgutils.unpack_tuple(builder, offsets)):
        value, pair = builder.extract_value(sums, i), builder.gep(left, [offset])
        if _is_half(left) and _NATIVE_HALVES:
            factors = _repeat(builder, _read(builder, pair, _INT)), builder.bitcast(pairs, _INTS)
            value = _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, value, *factors)
        else:
            for half in 0, 1:
                if _is_half(left):
                    both = builder.bitcast(_repeat(builder, _read(builder, pair, _INT)), pairs.type)
                    one = _of_pairs(builder, both, half)
                else:
                    one = _repeat(builder, builder.load(builder.gep(pair, [_INT(half)])))
                value = _multiply_add(builder, one, _of_pairs(builder, pairs, half), value)
        sums = builder.insert_value(sums, value, i)
    return sums


@_operation(_sums)
def single_outer(builder: Any, sums: Any, left: Any, offsets: Any, right: Any) -> Any:
    """Add to `sums[i]` the number at `left + offsets[i]`, times the vector `right`."""
    for i, offset in enumerate(cgutils.unpack_tuple(builder, offsets)):
        one = _widened(builder, _repeat(builder, builder.load(builder.gep(left, [offset]))))
        sums = builder.insert_value(sums, _multiply_add(builder, one, right, builder.extract_value(sums, i)), i)
    return sums


def _multiply_add(builder: Any, *values: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *values)


@intrinsic
def scratch(_: Any, count: Any, like: Any) -> Any:
    """Room on the stack, until the calling function returns, for `count` numbers of a dtype or a pointer's."""
    kind = like if isinstance(like, Pointer) else Pointer(like.instance_type)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        room = builder.alloca(context.get_value_type(kind.dtype), values[0])
        room.align = 64
        return room

    return kind(count, like), generate


FLOAT, INDEX = np.float32, np.int64
