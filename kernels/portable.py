"""Plain Triton kernels over the tiled layout. They run on any card, and in Triton's interpreter.

    matmul_kernel   y[M, N] = x[M, K] @ C.T + bias    any M; bound by decoding at few rows, by arithmetic at many
    gather_kernel   y[i] = C[index[i]] * factor       an embedding, or with no index the whole core; bound by bytes

Decoding is in float32, and so are sums. Offsets that can pass 2**31 are 64-bit.
"""

import triton
import triton.language as tl

from qcompile.kernels.narrow import high_bit, low_bits


@triton.jit
def _above(count: tl.tensor) -> tl.tensor:
    """`2**23 + count`: a small integer in the mantissa is a float, at a fraction of a conversion's cost."""
    return (count.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def affine(codes: tl.tensor, scale: tl.tensor, zero: tl.tensor, E4M3: tl.constexpr) -> tl.tensor:
    if E4M3:  # With its fields moved to a float32's, it is 2**120 too small.
        values = (codes << 24 >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    elif zero.dtype.is_int():
        values = _above(codes) - _above(zero)
    else:
        values = _above(codes) - 2.0**23 - zero.to(tl.float32)
    return values * scale.to(tl.float32)


@triton.jit
def _cells(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Codes `[R, columns]` from words `[R, words]` that are shifted so that the wanted row's fields come first."""
    R: tl.constexpr = words.shape[0]
    CELLS: tl.constexpr = words.shape[1] // 4
    halves = tl.join(words, words >> 16)
    if BITS == 4:
        codes = tl.permute(tl.reshape(tl.join(halves, halves >> 8), (R, CELLS, 8, 2)), (0, 1, 3, 2))
    else:
        codes = halves
    return tl.reshape(codes, (R, CELLS * 64 // BITS)) & ((1 << BITS) - 1)


@triton.jit
def _load_plane(Plane: tl.tensor, pair: tl.tensor, start: tl.tensor, K: tl.constexpr, BITS: tl.constexpr,
                WIDTH: tl.constexpr, EACH: tl.constexpr) -> tl.tensor:  # fmt: skip
    """`EACH` words of a tile belong to a pair of rows."""
    TILE: tl.constexpr = 256 // max(BITS, 4)
    TILES: tl.constexpr = (K + TILE - 1) // TILE
    SIZE: tl.constexpr = 32 * min(BITS, 4)
    word = tl.arange(0, WIDTH // TILE * EACH)[None, :]
    tile = tl.minimum(start // TILE + word // EACH, TILES - 1)
    Plane += ((pair // 8).to(tl.int64) * (TILES * SIZE) + pair % 8 * EACH)[:, None]
    return tl.load(Plane + tile * SIZE + word % EACH)


@triton.jit
def _load_words(Codes: tl.tensor, pair: tl.tensor, start: tl.tensor, K: tl.constexpr, BITS: tl.constexpr,
                WIDTH: tl.constexpr) -> tl.tensor:  # fmt: skip
    """The words of `WIDTH` columns from `start`, for each pair of rows."""
    if BITS >= 4:
        words = _load_plane(Codes, pair, start, K, BITS, WIDTH, 16)
    else:
        words = low_bits(_load_plane(Codes, pair, start, K, BITS, WIDTH, 8), (pair.shape[0], WIDTH // 4))
        if BITS == 3:
            words |= high_bit(_load_plane(Codes + 64, pair, start, K, BITS, WIDTH, 4), (pair.shape[0], WIDTH // 4))
    return words


@triton.jit
def _scaled(codes: tl.tensor, Scale: tl.tensor, Zero: tl.tensor, n: tl.tensor, start: tl.tensor, K: tl.constexpr,
            GROUP: tl.constexpr, E4M3: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Values from the codes `[R, WIDTH]` of rows `n` and columns from `start`."""
    R: tl.constexpr = codes.shape[0]
    WIDTH: tl.constexpr = codes.shape[1]
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    RUN: tl.constexpr = min(GROUP & -GROUP, WIDTH)  # columns that surely share a group
    row = (n // 16).to(tl.int64) * (GROUPS * 16) + n % 16
    if RUN == WIDTH:
        at = row + start // GROUP * 16
        return affine(codes, tl.load(Scale + at)[:, None], tl.load(Zero + at)[:, None], E4M3)
    else:
        at = row[:, None] + tl.minimum((start + tl.arange(0, WIDTH // RUN) * RUN) // GROUP, GROUPS - 1)[None, :] * 16
        runs = tl.reshape(codes, (R, WIDTH // RUN, RUN))
        values = affine(runs, tl.load(Scale + at)[:, :, None], tl.load(Zero + at)[:, :, None], E4M3)
        return tl.reshape(values, (R, WIDTH))


@triton.jit(do_not_specialize=["M"])
def matmul_kernel(X: tl.tensor, Codes: tl.tensor, Scale: tl.tensor, Zero: tl.tensor, Bias: tl.tensor, Y: tl.tensor,
                  M: tl.int32, N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
                  E4M3: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
                  BLOCK_K: tl.constexpr) -> None:  # fmt: skip
    FIELD: tl.constexpr = max(BITS, 4)
    LAST: tl.constexpr = (N + 15) // 16 * 16 - 1
    row_blocks = tl.cdiv(M, BLOCK_M)  # neighbouring blocks share their weights, which then come from L2
    m = (tl.program_id(0) % row_blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    first = tl.program_id(0) // row_blocks * BLOCK_N
    # The weights are the left operand, each strip's even rows before its odd ones, as tensor cores hold them.
    i = tl.arange(0, BLOCK_N)
    n = tl.minimum(first + i // 16 * 16 + i % 8 * 2 + i // 8 % 2, LAST)
    pair = tl.minimum(first // 2 + tl.arange(0, BLOCK_N // 2), LAST // 2)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(X + m[None, :] * K + k[:, None], mask=(m < M)[None, :] & (k < K)[:, None], other=0.0)
        words = _load_words(Codes, pair, start, K, BITS, BLOCK_K)
        both = tl.reshape(tl.join(_cells(words, FIELD), _cells(words >> FIELD, FIELD)), (BLOCK_N // 16, 8, BLOCK_K, 2))
        codes = tl.reshape(tl.permute(both, (0, 3, 1, 2)), (BLOCK_N, BLOCK_K))
        weights = _scaled(codes, Scale, Zero, n, start, K, GROUP, E4M3).to(x.dtype)
        total = tl.dot(weights, x, total, input_precision="tf32x3")
    y = tl.reshape(tl.permute(tl.reshape(total, (BLOCK_N // 16, 2, 8, BLOCK_M)), (3, 0, 2, 1)), (BLOCK_M, BLOCK_N))
    if Bias is not None:
        y += tl.load(Bias + first + i, mask=first + i < N).to(tl.float32)[None, :]
    tl.store(Y + m[:, None] * N + (first + i)[None, :], y, mask=(m < M)[:, None] & (first + i < N)[None, :])


@triton.jit(do_not_specialize=["count"])
def gather_kernel(Y: tl.tensor, Index: tl.tensor, Codes: tl.tensor, Scale: tl.tensor, Zero: tl.tensor, count: tl.int32,
                  Factor: tl.tensor, factor: tl.float32, N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr,
                  GROUP: tl.constexpr, E4M3: tl.constexpr, BLOCK_R: tl.constexpr,
                  BLOCK_K: tl.constexpr) -> None:  # fmt: skip
    FIELD: tl.constexpr = max(BITS, 4)
    column_blocks: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    r = (tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    start = tl.program_id(0) % column_blocks * BLOCK_K
    n = r
    if Index is not None:
        n = tl.load(Index + r, mask=r < count, other=0).to(tl.int64)
        tl.device_assert((n >= 0) & (n < N), "index out of range in embedding")
    n = tl.minimum(tl.maximum(n, 0), N - 1).to(tl.int32)
    words = _load_words(Codes, n // 2, start, K, BITS, BLOCK_K)
    values = _scaled(_cells(words >> (n % 2 * FIELD)[:, None], FIELD), Scale, Zero, n, start, K, GROUP, E4M3)
    k = start + tl.arange(0, BLOCK_K)
    if Factor is not None:
        factor = tl.load(Factor).to(tl.float32)
    values = values.to(Y.dtype.element_ty).to(tl.float32) * factor  # rounded first, as the two separate ops would
    tl.store(Y + r[:, None] * K + k[None, :], values, mask=(r < count)[:, None] & (k < K)[None, :])
