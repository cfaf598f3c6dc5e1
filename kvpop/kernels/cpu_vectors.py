"""A vector of `LANES` floats for numba, which LLVM holds in a few registers.

numba vectorises only a loop's innermost level, so its own loops cannot keep a matmul's sums in registers.
These functions exist only inside compiled code. A number may stand wherever a vector does.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Four vectors of sums take half of the registers: 16 of AVX-512's 32, 8 of AVX2's 16, 16 of NEON's 32.
LANES = 64 if "+avx512f" in _FEATURES else 16

Vector: TypeAlias = Any

_FLOATS, _INTEGERS = (ir.VectorType(element, LANES) for element in (ir.FloatType(), ir.IntType(32)))


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _FLOATS)


_VECTOR = _VectorType("kvpop.Vector")


def _as_vector(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type) -> ir.Value:
    if kind == _VECTOR:
        return value
    return _repeated(builder, _FLOATS, context.cast(builder, value, kind, types.float32))


def _repeated(builder: ir.IRBuilder, vector: ir.VectorType, number: ir.Value) -> ir.Value:
    first = builder.insert_element(vector(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _lanewise(emit: Callable[..., ir.Value], *kinds: types.Type) -> tuple[Any, Callable[..., ir.Value]]:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return emit(
            builder, *(_as_vector(context, builder, *pair) for pair in zip(values, kinds, strict=True))
        )

    return _VECTOR(*kinds), generate


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value, **flags: Any) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **flags)


def _address(builder: ir.IRBuilder, array: Any, offset: ir.Value) -> ir.Value:
    vectors = ir.VectorType(array.data.type.pointee, LANES)
    return builder.bitcast(builder.gep(array.data, [offset]), vectors.as_pointer())


def _widened(builder: ir.IRBuilder, value: ir.Value, kind: types.Type) -> ir.Value:
    """A number or a vector as fp32. The bits of a bf16 come as uint16, and those of an fp16 as int16."""
    many = isinstance(value.type, ir.VectorType)
    floats, integers = (_FLOATS, _INTEGERS) if many else (ir.FloatType(), ir.IntType(32))

    def constant(of: ir.Type, number: float) -> ir.Value:
        return of([number] * LANES if many else number)

    if kind == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(value, integers), constant(integers, 16)), floats)
    if kind == types.int16:
        # By hand: on a processor without the instruction, LLVM would call a library that numba does not link.
        shifted = builder.shl(builder.sext(value, integers), constant(integers, 13))
        bits = builder.and_(shifted, constant(integers, 0x8FFFE000))
        exponent = constant(integers, 0x1F << 23)
        special = builder.icmp_unsigned("==", builder.and_(bits, exponent), exponent)
        bits = builder.select(special, builder.or_(bits, constant(integers, 0xFF << 23)), bits)
        return builder.fmul(builder.bitcast(bits, floats), constant(floats, 2.0**112))
    return value if kind == types.float32 else builder.fptrunc(value, floats)


def _is_packed(array: types.Type) -> bool:
    return isinstance(array, types.Array) and (array.layout, array.ndim, array.dtype) == (
        "C",
        2,
        types.float32,
    )


@intrinsic
def load(_: Any, tile: types.Type, row: types.Type) -> Any:
    """A row of `tile` `[rows, LANES]`. Here and below, arrays are contiguous and tiles fp32."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        array = context.make_array(tile)(context, builder, values[0])
        row = values[1]
        return builder.load(_address(builder, array, builder.mul(row, row.type(LANES))), align=4)

    return (_VECTOR(tile, types.intp), generate) if _is_packed(tile) else None


@intrinsic
def load_piece(_: Any, vectors: types.Type, row: types.Type, piece: types.Type, mask: types.Type) -> Any:
    """Of a row of `vectors` `[rows, D]`, the columns from `piece * LANES` on, widened; zeros past its end.

    With a `mask` that is not None they are integers, of which only those bits count.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        array, row, piece = context.make_array(vectors)(context, builder, values[0]), *values[1:3]
        dim = builder.extract_value(array.shape, 1)
        first = builder.mul(piece, piece.type(LANES))
        address = _address(builder, array, builder.add(builder.mul(row, dim), first))
        left = builder.sub(dim, first)
        stored = address.type.pointee
        vector = cgutils.alloca_once_value(builder, stored(None))
        with builder.if_else(builder.icmp_signed(">=", left, left.type(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=1), vector)
            with part:
                limit = _as_vector(context, builder, left, types.intp)
                inside = builder.fcmp_ordered("<", _FLOATS(list(range(LANES))), limit)
                name = f"llvm.masked.load.v{LANES}{stored.element.intrinsic_name}.p0"
                arguments = address, ir.IntType(32)(1), inside, stored(None)
                builder.store(_call(builder, name, stored, *arguments), vector)
        if mask == types.none:
            return _widened(builder, builder.load(vector), vectors.dtype)
        bits = _repeated(builder, _INTEGERS, context.cast(builder, values[3], mask, types.int32))
        return builder.sitofp(builder.and_(builder.zext(builder.load(vector), _INTEGERS), bits), _FLOATS)

    quantized = (vectors.layout, vectors.ndim) == ("C", 2)
    return (_VECTOR(vectors, types.intp, types.intp, mask), generate) if quantized else None


@intrinsic
def widen(_: Any, number: types.Type) -> Any:
    """One stored number as fp32."""
    return types.float32(number), lambda context, builder, signature, values: _widened(
        builder, values[0], number
    )


@intrinsic
def store(_: Any, tile: types.Type, row: types.Type, vector: types.Type) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        array = context.make_array(tile)(context, builder, values[0])
        row = values[1]
        address = _address(builder, array, builder.mul(row, row.type(LANES)))
        builder.store(_as_vector(context, builder, values[2], vector), address, align=4)

    return (types.none(tile, types.intp, vector), generate) if _is_packed(tile) else None


@intrinsic
def sum_lanes(_: Any, vector: types.Type) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        start = ir.FloatType()(-0.0)
        return _call(builder, name, ir.FloatType(), start, *values, fastmath=("reassoc",))

    return types.float32(_VECTOR), generate


@intrinsic
def add(_: Any, left: types.Type, right: types.Type) -> Any:
    return _lanewise(ir.IRBuilder.fadd, left, right)


@intrinsic
def subtract(_: Any, left: types.Type, right: types.Type) -> Any:
    return _lanewise(ir.IRBuilder.fsub, left, right)


@intrinsic
def multiply(_: Any, left: types.Type, right: types.Type) -> Any:
    return _lanewise(ir.IRBuilder.fmul, left, right)


@intrinsic
def divide(_: Any, left: types.Type, right: types.Type) -> Any:
    return _lanewise(ir.IRBuilder.fdiv, left, right)


@intrinsic
def multiply_add(_: Any, left: types.Type, right: types.Type, addend: types.Type) -> Any:
    def emit(builder: ir.IRBuilder, *vectors: ir.Value) -> ir.Value:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *vectors)

    return _lanewise(emit, left, right, addend)


@intrinsic
def where_less(_: Any, left: types.Type, right: types.Type, then: types.Type, otherwise: types.Type) -> Any:
    """`then` in the lanes where `left < right`, which a NaN never is."""

    def emit(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, *choices: ir.Value) -> ir.Value:
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    return _lanewise(emit, left, right, then, otherwise)


@intrinsic
def low_bits_as_exponent(_: Any, vector: types.Type) -> Any:
    def emit(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
        return builder.bitcast(
            builder.shl(builder.bitcast(vector, _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS
        )

    return _lanewise(emit, vector)


@intrinsic
def butterflies(_: Any, vector: types.Type, order: types.Type) -> Any:
    """The Hadamard transform of each run of `order` lanes, a power of two; or of all lanes, if there are fewer."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        lanes, size = values
        for distance in (1 << bit for bit in range(LANES.bit_length() - 1)):
            partners = builder.shuffle_vector(
                lanes, lanes, _INTEGERS([lane ^ distance for lane in range(LANES)])
            )
            signs = _FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)])
            paired = _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, lanes, signs, partners)
            lanes = builder.select(builder.icmp_signed(">", size, size.type(distance)), paired, lanes)
        return lanes

    return _VECTOR(_VECTOR, types.intp), generate
