"""The operations of CPU kernels, as Numba intrinsics on scalars and on vectors of LANES numbers.

Explicit vectors make every kernel SIMD, whatever its formats, and fix the order of its sums on every machine.
Scalars are broadcast where they meet a vector. 16-bit floats travel as int16, since Numba has no type for them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16

_I1, _I8, _I32, _I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
_CONTRACT = ("contract",)


class Lanes(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"Lanes({element})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.element).get_value_type(), LANES))


def _element(kind: Any) -> Any:
    return kind.element if isinstance(kind, Lanes) else kind


def _like(element: Any, *kinds: Any) -> Any:
    return Lanes(element) if any(isinstance(kind, Lanes) for kind in kinds) else element


def _is_vector(value: Any) -> bool:
    return isinstance(value.type, ir.VectorType)


def _scalar_type(value: Any) -> Any:
    return value.type.element if _is_vector(value) else value.type


def _shaped(scalar: Any, value: Any) -> Any:
    return ir.VectorType(scalar, LANES) if _is_vector(value) else scalar


def _is_float(value: Any) -> bool:
    return not isinstance(_scalar_type(value), ir.IntType)


def _splat(builder: Any, value: Any) -> Any:
    if _is_vector(value):
        return value
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _suffix(kind: Any) -> str:
    return f"v{LANES}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def _operation(emit: Callable[..., Any], arity: int, result: Any = None) -> Any:
    """An element-wise intrinsic. Its elements have the type of its last argument's, unless `result` is given."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if any(map(_is_vector, args)):
            args = [_splat(builder, arg) for arg in args]
        return emit(builder, *args)

    def typed(*kinds: Any) -> Any:
        return _like(result or _element(kinds[-1]), *kinds)(*kinds), generate

    by_arity = (lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c))
    return intrinsic(by_arity[arity - 1])


def _arithmetic(name: str) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return getattr(builder, "f" + name)(a, b, flags=_CONTRACT) if _is_float(a) else getattr(builder, name)(a, b)

    return _operation(emit, 2)


def _comparison(symbol: str) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return (floats if _is_float(a) else builder.icmp_signed)(symbol, a, b)

    return _operation(emit, 2, types.boolean)


def _library(name: str, arity: int = 1) -> Any:
    return _operation(
        lambda builder, *args: _call(builder, f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, *args), arity
    )


add, sub, mul, div = map(_arithmetic, ("add", "sub", "mul", "div"))
lt, le, eq, ne = map(_comparison, ("<", "<=", "==", "!="))
absolute, sqrt, exp, log, floor = map(_library, ("fabs", "sqrt", "exp", "log", "floor"))
power = _library("pow", 2)
neg = _operation(ir.IRBuilder.fneg, 1)
bit_and, bit_or, bit_xor = (_operation(emit, 2) for emit in (ir.IRBuilder.and_, ir.IRBuilder.or_, ir.IRBuilder.xor))
shift_left, shift_right = (_operation(emit, 2) for emit in (ir.IRBuilder.shl, ir.IRBuilder.lshr))
where = _operation(ir.IRBuilder.select, 3)


class _Half(ir.HalfType):
    intrinsic_name = "f16"


def _reinterpret(builder: Any, value: Any, scalar: Any) -> Any:
    return builder.bitcast(value, _shaped(scalar, value))


def _from_bfloat16(builder: Any, bits: Any) -> Any:
    wide = builder.zext(bits, _shaped(_I32, bits))
    return _reinterpret(builder, builder.shl(wide, wide.type(16)), ir.FloatType())


def _to_bfloat16(builder: Any, value: Any) -> Any:
    bits = _reinterpret(builder, value, _I32)
    return builder.trunc(builder.lshr(bits, bits.type(16)), _shaped(ir.IntType(16), bits))


def _from_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(_reinterpret(builder, bits, _Half()), _shaped(ir.FloatType(), bits))


def _to_float16(builder: Any, value: Any) -> Any:
    return _reinterpret(builder, builder.fptrunc(value, _shaped(_Half(), value)), ir.IntType(16))


from_bfloat16, from_float16 = (_operation(emit, 1, types.float32) for emit in (_from_bfloat16, _from_float16))
to_bfloat16, to_float16 = (_operation(emit, 1, types.int16) for emit in (_to_bfloat16, _to_float16))
float_bits = _operation(lambda builder, value: _reinterpret(builder, value, _I32), 1, types.int32)
bits_float = _operation(lambda builder, value: _reinterpret(builder, value, ir.FloatType()), 1, types.float32)


@intrinsic
def convert(_: Any, value: Any, to: Any) -> Any:
    """A numeric conversion. Floats become integers by way of int64, so large ones wrap."""
    source, target = _element(value), to.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, result = args[0], context.get_value_type(signature.return_type)
        signed = getattr(source, "signed", False)
        if target == types.boolean:
            return builder.fcmp_unordered("!=", x, x.type(None))
        if isinstance(target, types.Float):
            if not _is_float(x):
                return (builder.sitofp if signed else builder.uitofp)(x, result)
            return (builder.fpext if target == types.float64 else builder.fptrunc)(x, result)
        if not _is_float(x) and source.bitwidth < target.bitwidth:
            return (builder.sext if signed else builder.zext)(x, result)
        return builder.trunc(builder.fptosi(x, _shaped(_I64, x)) if _is_float(x) else x, result)

    return _like(target, value)(value, to), generate


@intrinsic
def spread(_: Any, value: Any) -> Any:
    """A scalar in every lane."""
    return Lanes(_element(value))(value), lambda context, builder, signature, args: _splat(builder, args[0])


@intrinsic
def offsets(_: Any, start: Any) -> Any:
    """The low 32 bits of `start`, `start + 1` and so on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(_splat(builder, builder.trunc(args[0], _I32)), _iota())

    return Lanes(types.int32)(types.int64), generate


def _iota() -> Any:
    return ir.VectorType(_I32, LANES)([_I32(lane) for lane in range(LANES)])


def _mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _iota(), _splat(builder, builder.trunc(count, _I32)))


def _is_full(builder: Any, count: Any) -> Any:
    return builder.if_else(builder.icmp_signed("==", count, _I64(LANES)), likely=True)


@intrinsic
def first_lanes(_: Any, value: Any, count: Any, filler: Any) -> Any:
    """`value` with `filler` from lane `count` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(_mask(builder, args[1]), _splat(builder, args[0]), _splat(builder, args[2]))

    return Lanes(_element(value))(value, types.int64, filler), generate


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (vector,), half = args, LANES // 2
        while half:
            upper = ir.VectorType(_I32, LANES)([_I32((lane + half) % LANES) for lane in range(LANES)])
            vector, half = combine(builder, vector, builder.shuffle_vector(vector, vector, upper)), half // 2
        return builder.extract_element(vector, _I32(0))

    return intrinsic(lambda _, value: (value.element(value), generate))


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return _call(builder, f"llvm.{'maximum' if _is_float(a) else 'smax'}.{_suffix(a.type)}", a.type, a, b)


larger = _operation(_maximum, 2)
lane_add, lane_larger = _reduction(ir.IRBuilder.fadd), _reduction(_maximum)


def _address(builder: Any, base: Any, index: Any, scalar: Any, pointee: Any) -> Any:
    return builder.bitcast(builder.gep(builder.inttoptr(base, scalar.as_pointer()), [index]), pointee.as_pointer())


@intrinsic
def read(_: Any, base: Any, index: Any, of: Any) -> Any:
    """Number `index` of the array at the integer address `base`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = context.get_value_type(signature.return_type)
        return builder.load(_address(builder, args[0], args[1], scalar, scalar), align=1)

    return of.instance_type(types.int64, types.int64, of), generate


@intrinsic
def write(_: Any, base: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(builder, args[0], args[1], args[2].type, args[2].type), align=1)

    return types.void(types.int64, types.int64, value), generate


@intrinsic
def load(_: Any, base: Any, index: Any, count: Any, of: Any) -> Any:
    """`count` numbers from `index` on, then zeros. Nothing past them is touched."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        pointer = _address(builder, args[0], args[1], vector.element, vector)
        result = cgutils.alloca_once(builder, vector)
        with _is_full(builder, args[2]) as (full, partial):
            with full:
                builder.store(builder.load(pointer, align=1), result)
            with partial:
                name = f"llvm.masked.load.{_suffix(vector)}.p0"
                builder.store(
                    _call(builder, name, vector, pointer, _I32(1), _mask(builder, args[2]), vector(None)), result
                )
        return builder.load(result)

    return Lanes(of.instance_type)(types.int64, types.int64, types.int64, of), generate


@intrinsic
def store(_: Any, base: Any, index: Any, count: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _splat(builder, args[3])
        pointer = _address(builder, args[0], args[1], vector.type.element, vector.type)
        with _is_full(builder, args[2]) as (full, partial):
            with full:
                builder.store(vector, pointer, align=1)
            with partial:
                name = f"llvm.masked.store.{_suffix(vector.type)}.p0"
                _call(builder, name, ir.VoidType(), vector, pointer, _I32(1), _mask(builder, args[2]))

    return types.void(types.int64, types.int64, types.int64, value), generate


def _strided(builder: Any, args: Any, scalar: Any, lane: Any) -> Any:
    return _address(builder, args[0], builder.add(args[1], builder.mul(args[2], lane)), scalar, scalar)


def _each_lane(builder: Any, args: Any, vector: Any, contiguous: Callable[[Any], Any], one: Callable[..., Any]) -> None:
    """One access for a whole vector that lies in a row. Else one for each lane, which beats the gather instructions."""
    with _is_full(builder, args[3]) as (full, partial):
        with full, builder.if_else(builder.icmp_signed("==", args[2], _I64(1))) as (adjacent, apart):
            with adjacent:
                contiguous(_address(builder, args[0], args[1], vector.element, vector))
            with apart:
                for lane in map(_I64, range(LANES)):
                    one(_strided(builder, args, vector.element, lane), lane)
        with partial, cgutils.for_range(builder, args[3]) as loop:
            one(_strided(builder, args, vector.element, loop.index), loop.index)


@intrinsic
def gather(_: Any, base: Any, index: Any, stride: Any, count: Any, of: Any) -> Any:
    """`load` of numbers that lie `stride` apart."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        result = cgutils.alloca_once_value(builder, vector(None))

        def one(pointer: Any, lane: Any) -> None:
            builder.store(builder.insert_element(builder.load(result), builder.load(pointer, align=1), lane), result)

        _each_lane(builder, args, vector, lambda pointer: builder.store(builder.load(pointer, align=1), result), one)
        return builder.load(result)

    return Lanes(of.instance_type)(*[types.int64] * 4, of), generate


@intrinsic
def scatter(_: Any, base: Any, index: Any, stride: Any, count: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = _splat(builder, args[4])

        def one(pointer: Any, lane: Any) -> None:
            builder.store(builder.extract_element(vector, lane), pointer, align=1)

        _each_lane(builder, args, vector.type, lambda pointer: builder.store(vector, pointer, align=1), one)

    return types.void(*[types.int64] * 4, value), generate


@intrinsic(prefer_literal=True)
def stack_bytes(_: Any, size: Any) -> Any:
    """The address of `size` bytes that last as long as the kernel call."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = cgutils.alloca_once(builder, _I8, size=size.literal_value)
        memory.align = 64
        return builder.ptrtoint(memory, _I64)

    return types.int64(size), generate


@intrinsic
def prefetch(_: Any, address: Any, size: Any) -> Any:
    """Start fetching `size` bytes into the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first = builder.and_(args[0], _I64(-64))
        with cgutils.for_range_slice(builder, first, builder.add(*args), _I64(64)) as (line, _):
            pointer = builder.inttoptr(line, _I8.as_pointer())
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.void(types.int64, types.int64), generate


@intrinsic
def take_ticket(_: Any, address: Any) -> Any:
    """Add one to the int64 at `address` atomically, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _I64.as_pointer()), _I64(1), "acq_rel")

    return types.int64(types.int64), generate


@intrinsic
def wait_for(_: Any, address: Any, count: Any) -> Any:
    """Spin until `count` tickets have been taken at `address`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        again, done = builder.append_basic_block("again"), builder.append_basic_block("done")
        builder.branch(again)
        builder.position_at_end(again)
        taken = builder.load_atomic(builder.inttoptr(args[0], _I64.as_pointer()), "acquire", 8)
        builder.cbranch(builder.icmp_signed("<", taken, args[1]), again, done)
        builder.position_at_end(done)

    return types.void(types.int64, types.int64), generate


@intrinsic
def call(_: Any, function: Any, a: Any, b: Any) -> Any:
    """Call the C function at an address. Its arguments, of which it may ignore the second, and its result are words."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(_I64, [_I64, _I64]).as_pointer()), args[1:])

    return types.int64(types.int64, types.int64, types.int64), generate
