"""Rounding to 8 bits, by the formula of `formats/inputs.py`. Both kernels are bound by bytes.

round_rows_kernel     norm(x[m]) * columns against its own peak    one block to a row
round_matrix_kernel   a matrix against one peak, as int8           in any strides, so transposed too
"""

import triton
import triton.language as tl

from qcompile.formats import inputs
from qcompile.kernels import chain
from qcompile.kernels.elementwise import amplify, statistics

LEAST_PEAK = tl.constexpr(inputs.LEAST_PEAK)


@triton.jit
def _peak(x: tl.tensor) -> tl.tensor:
    """Compares magnitudes as integers, so that NaN wins, and in their own width, which spares registers."""
    BITS: tl.constexpr = tl.int32 if x.dtype == tl.float32 else tl.int16
    return (
        tl.max(x.to(BITS, bitcast=True) & (1 << BITS.primitive_bitwidth - 1) - 1, 0)
        .to(BITS)
        .to(x.dtype, bitcast=True)
        .to(tl.float32)
    )


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    """As `transforms.mix`."""
    RUNS: tl.constexpr = x.shape[0] // 16
    x = tl.reshape(x * 0.0625, (RUNS, 8, 2))
    for _ in tl.static_range(4):
        even, odd = tl.split(x)
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (RUNS, 8, 2))
    return tl.reshape(x, (16 * RUNS,))


@triton.jit
def _scaled(x: tl.tensor, peak: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """`TOP * x / peak`. One step of Newton's method rounds as a division would, at a fifth of its cost."""
    peak = tl.where(peak < LEAST_PEAK, 1.0, peak)
    inverse = tl.div_rn(1.0, peak)
    near = x * TOP * inverse
    return tl.fma(tl.fma(-near, peak, x * TOP), inverse, near)


@triton.jit
def _nearest(x: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    """The nearest code, as a float. Adding a large number pushes the unwanted bits off the end of the mantissa."""
    large = 1.5 * 2**23
    if E4M3:
        large = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 2**-6) * large / 8
    return x + large - large


@triton.jit
def _int8(x: tl.tensor) -> tl.tensor:
    return (x + 1.5 * 2**23).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def round_rows_kernel(Y: tl.tensor, Unit: tl.tensor, X: tl.tensor, Gain: tl.tensor, Shift: tl.tensor,
                      Columns: tl.tensor, eps: tl.float32, K: tl.constexpr, KIND: tl.constexpr, PLUS_ONE: tl.constexpr,
                      MIXED: tl.constexpr, E4M3: tl.constexpr, BLOCK: tl.constexpr,
                      CHAINED: tl.constexpr) -> None:  # fmt: skip
    """With `Unit`, writes codes in the order in which a tile's words give them. Without, writes their values."""
    TOP: tl.constexpr = 448.0 if E4M3 else 127.0
    chain.release(CHAINED)
    row, k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    chain.wait(CHAINED)
    x = tl.load(X + row * K + k, mask=k < K, other=0.0)
    if KIND is not None:
        x = x.to(tl.float32)
        mean, factor = statistics(x, k < K, eps, K, KIND)
        x = tl.where(k < K, amplify((x - mean) * factor, Gain, Shift, Columns, k, k < K, PLUS_ONE), 0.0)
    elif Columns is not None:
        x = amplify(x.to(tl.float32), None, None, Columns, k, k < K, False)
    if MIXED:
        x = _mixed(x)
    peak = _peak(x)
    x, unit = _scaled(x.to(tl.float32), peak, TOP), peak * TOP / (TOP * TOP)
    if Unit is None:
        tl.store(Y + row * K + k, _nearest(x, E4M3) * unit, mask=k < K)
    else:
        PADDED: tl.constexpr = (K + 15) // 16 * 16
        codes = x.to(tl.float8e4nv) if E4M3 else _int8(x)
        codes = tl.reshape(tl.permute(tl.reshape(codes, (BLOCK // 16, 2, 4, 2)), (0, 2, 3, 1)), (BLOCK,))
        tl.store(Y + row * PADDED + k, codes, mask=k < PADDED)
        tl.store(Unit + row, unit)


@triton.jit
def round_matrix_kernel(Y: tl.tensor, X: tl.tensor, Peak: tl.tensor, N: tl.tensor, K: tl.tensor, y_strides: tl.tuple,
                        x_strides: tl.tuple, BLOCK: tl.constexpr) -> None:  # fmt: skip
    across = tl.cdiv(K, BLOCK)
    n = (tl.program_id(0) // across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    k = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(X + n * x_strides[0] + k * x_strides[1], mask=(n < N) & (k < K), other=0.0).to(tl.float32)
    codes = _int8(_scaled(x, tl.load(Peak).to(tl.float32), 127.0))
    tl.store(Y + n * y_strides[0] + k * y_strides[1], codes, mask=(n < N) & (k < K))
