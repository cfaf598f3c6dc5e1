"""`Quantizer` in Triton. `hadamard_ptr` is None in a layer that has none."""

import triton
import triton.language as tl

from kvpop.kernels.gpu_tiles import dot
from kvpop.kernels.paged.gpu_pages import load_rows, store_rows
from kvpop.kernels.paged.quantizer import LARGEST_ORDER, TINY

_TINY = tl.constexpr(TINY)
_LARGEST_ORDER = tl.constexpr(LARGEST_ORDER)


@triton.jit
def hadamard_transform(
    vectors: tl.tensor, hadamard_ptr: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """Multiply `[n, BLOCK_D]` by the Hadamard matrix, giving fp32. The matrix repeats its first corner."""
    WIDTH: tl.constexpr = min(BLOCK_D, _LARGEST_ORDER)
    dims = tl.arange(0, WIDTH)
    parts = tl.reshape(vectors, [vectors.shape[0] * BLOCK_D // WIDTH, WIDTH])
    return tl.reshape(dot(parts, load_rows(hadamard_ptr, dims, dims < DIM, DIM, WIDTH)), vectors.shape)


@triton.jit
def store_quantized(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    hadamard_ptr: tl.tensor,
    BITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    codes, key_scales, value_scales = quantized(keys, values, hadamard_ptr, BITS, DIM, BLOCK_D)
    store_rows(codes_ptr, rows, wanted, codes, DIM, BLOCK_D)
    tl.store(scales_ptr + 2 * rows.to(tl.int64), key_scales, mask=wanted)
    tl.store(scales_ptr + 2 * rows.to(tl.int64) + 1, value_scales, mask=wanted)


@triton.jit
def quantized(
    keys: tl.tensor,
    values: tl.tensor,
    hadamard_ptr: tl.tensor,
    BITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the codes, int32 `[n, BLOCK_D]`, and the bits of the keys' and the values' scales, int16 `[n]`."""
    key_codes, key_scales = _rounded(hadamard_transform(keys, hadamard_ptr, DIM, BLOCK_D), BITS + 1, DIM)
    value_codes, value_scales = _rounded(
        hadamard_transform(values, hadamard_ptr, DIM, BLOCK_D), BITS - 1, DIM
    )
    return (key_codes << (BITS - 1)) | value_codes, key_scales, value_scales


@triton.jit
def load_codes(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load what `quantized` returned; zero where not `wanted`."""
    codes = load_rows(codes_ptr, rows, wanted, DIM, BLOCK_D).to(tl.int32)
    scales = scales_ptr + 2 * rows.to(tl.int64)
    return codes, tl.load(scales, mask=wanted, other=0), tl.load(scales + 1, mask=wanted, other=0)


@triton.jit
def decoded(
    codes: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor, DTYPE: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return keys and values that still lack the Hadamard transform."""
    UNIT: tl.constexpr = 2 ** (BITS - 1)
    key_scale = _widened(key_scales)[:, None]
    value_scale = _widened(value_scales)[:, None]
    # As `_levels` times the scales, in one multiply-add for each number.
    keys = _as_float(codes & (4**BITS - UNIT)) * (key_scale / UNIT) - (2**BITS - 0.5) * key_scale
    values = _as_float(codes & (UNIT - 1)) * value_scale - (UNIT / 2 - 0.5) * value_scale
    return keys.to(DTYPE), values.to(DTYPE)


@triton.jit
def restored(
    codes: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    hadamard_ptr: tl.tensor,
    BITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Compute `Quantizer.dequantize`. The scales come last, since a 16-bit float holds a level better."""
    key_levels, value_levels = _levels(codes, BITS)
    keys = hadamard_transform(key_levels, hadamard_ptr, DIM, BLOCK_D) * _widened(key_scales)[:, None]
    values = hadamard_transform(value_levels, hadamard_ptr, DIM, BLOCK_D) * _widened(value_scales)[:, None]
    return keys, values


@triton.jit
def _levels(codes: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the keys' and the values' levels, counted from the middle."""
    UNIT: tl.constexpr = 2 ** (BITS - 1)
    keys = _as_float(codes & (4**BITS - UNIT)) * (1 / UNIT) - (2**BITS - 0.5)
    return keys, _as_float(codes & (UNIT - 1)) - (UNIT / 2 - 0.5)


@triton.jit
def _as_float(counts: tl.tensor) -> tl.tensor:
    """Convert integers below 2**23 by way of a float's last bits: a card converts at an eighth of its rate of adds."""
    return (counts | 0x4B000000).to(tl.float32, bitcast=True) - 2**23


@triton.jit
def _rounded(vectors: tl.tensor, BITS: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the vectors' codes, and the bits of their bf16 scales, which older cards have no type for."""
    half = tl.full([1], 2 ** (BITS - 1), tl.float32)
    step = tl.div_rn(tl.maximum(tl.max(tl.abs(vectors), 1), _TINY), half + 0.5)
    levels = tl.minimum(tl.maximum(tl.floor(tl.div_rn(vectors, step[:, None])), -half), half - 1)
    overlap = tl.maximum(tl.sum(vectors * (levels + 0.5), 1), _TINY)
    wide = (tl.div_rn(tl.sum(vectors * vectors, 1), overlap) / min(DIM & -DIM, _LARGEST_ORDER)).to(
        tl.int32, bitcast=True
    )
    # A card's NaN has all of its low bits set, and would round to zero.
    wide = tl.minimum(wide & 0x7FFFFFFF, 0x7FC00000)
    return (levels + half).to(tl.int32), ((wide + 0x7FFF + ((wide >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def _widened(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
