"""Plain Triton kernels over the tiled layout. They run on any card, and in Triton's interpreter.

    matmul_kernel   y[M, N] = x[M, K] @ C.T + bias    any M; bound by decoding at few rows, by arithmetic at many
    gather_kernel   y[i] = C[index[i]] * factor       an embedding, or with no index the whole core; bound by bytes

Decoding is in float32, and so are sums. Offsets that can pass 2**31 are 64-bit. `F` is a `Shape`.
With a stack, the rows are grouped by matrix, `Ends` says where each one's end, and `J` is a `Job`.
"""

import triton
import triton.language as tl

from qcompile.kernels import stacks
from qcompile.kernels.words import terms_of


@triton.jit
def _above(count: tl.tensor) -> tl.tensor:
    """`2**23 + count`: a small integer in the mantissa is a float, at a fraction of a conversion's cost."""
    return (count.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def affine(codes: tl.tensor, scale: tl.tensor, zero: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.grid == "e4m3":  # With its fields moved to a float32's, it is 2**120 too small.
        values = (codes << 24 >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
        if not zero.dtype.is_int():  # An integer zero point is 0 here.
            values -= zero.to(tl.float32)
    elif zero.dtype.is_int():
        values = _above(codes) - _above(zero)
    else:
        values = _above(codes) - 2.0**23 - zero.to(tl.float32)
    return values * scale.to(tl.float32)


@triton.jit
def _codes(words: tl.tensor, side: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Codes `[R, columns]` of the even or the odd row of each pair, from its words `[R, words]`."""
    R: tl.constexpr = words.shape[0]
    CELLS: tl.constexpr = words.shape[1] // 4
    BY_BYTE: tl.constexpr = F.family == "table"
    words >>= side * (8 if BY_BYTE else F.bits)
    codes = tl.join(words, words >> (4 if BY_BYTE else 16))
    if F.bits == 4:
        eights = tl.join(codes, codes >> (16 if BY_BYTE else 8))
        codes = tl.permute(tl.reshape(eights, (R, CELLS, 8, 2)), (0, 1, 3, 2))
    return tl.reshape(codes, (R, CELLS * 64 // F.bits)) & (2**F.bits - 1)


@triton.jit
def _load_terms(Codes: tl.tensor, Table: tl.tensor, pair: tl.tensor, start: tl.tensor, F: tl.constexpr,
                WIDTH: tl.constexpr) -> tl.tuple:  # fmt: skip
    """The words of `WIDTH` columns from `start`, for each pair of rows and each term."""
    SIZE: tl.constexpr = 32 * min(F.stored, 4)
    EACH: tl.constexpr = 4 if F.decodes else 16  # cells or words, of a pair in a tile
    at = tl.arange(0, WIDTH // F.tile * EACH)[None, :]
    Codes += ((pair // 8).to(tl.int64) * (F.tiles * SIZE))[:, None]
    Codes += tl.minimum(start // F.tile + at // EACH, F.tiles - 1) * SIZE
    at = (pair % 8 * EACH)[:, None] + at % EACH
    if F.decodes:
        FIRST: tl.constexpr = 4 if F.stored == 4 else 2  # words in the first plane
        cell, terms = (), ()
        for w in tl.static_range(F.stored):
            cell += (tl.load(Codes + (at * FIRST + w if w < FIRST else 64 + at)),)
        other = tl.load(Codes + (at ^ 1) * FIRST), tl.load(Codes + (at ^ 1) * FIRST + 1)
        decoded = terms_of(cell, other, Table, F)
        for t in tl.static_range(len(decoded)):
            words = tl.join(tl.join(decoded[t][0], decoded[t][2]), tl.join(decoded[t][1], decoded[t][3]))
            terms += (tl.reshape(words, (pair.shape[0], WIDTH // 4)),)
        return terms
    else:
        return (tl.load(Codes + at),)


@triton.jit
def _values(terms: tl.tuple, Scale: tl.tensor, Zero: tl.tensor, at: tl.tensor, F: tl.constexpr) -> tl.tensor:
    scale = tl.load(Scale + at)
    if F.family == "table":
        return tl.load(Zero + terms[0]) * scale.to(tl.float32)
    elif F.family == "lattice":
        levels = _above(terms[0]) - 2.0**23 - F.centre
        if len(terms) == 2:
            levels += (_above(terms[1]) - 2.0**23) * F.residual
        return levels * (scale.to(tl.float32) * 0.5)
    else:
        values = affine(terms[0], scale, tl.load(Zero + at), F)
        return tl.where(terms[1] != 0, values, 0.0) if F.family == "sparse" else values


@triton.jit
def _scaled(terms: tl.tuple, Scale: tl.tensor, Zero: tl.tensor, n: tl.tensor, start: tl.tensor,
            F: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Values from the terms' codes `[R, WIDTH]`, of rows `n` and columns from `start`."""
    R: tl.constexpr = terms[0].shape[0]
    WIDTH: tl.constexpr = terms[0].shape[1]
    RUN: tl.constexpr = min(F.group & -F.group, WIDTH)  # columns that surely share a group
    row = ((n // 16).to(tl.int64) * (F.groups * 16) + n % 16)[:, None]
    if RUN == WIDTH:
        return _values(terms, Scale, Zero, row + start // F.group * 16, F)
    else:
        at, runs = row + tl.minimum((start + tl.arange(0, WIDTH // RUN) * RUN) // F.group, F.groups - 1) * 16, ()
        for t in tl.static_range(len(terms)):
            runs += (tl.reshape(terms[t], (R, WIDTH // RUN, RUN)),)
        return tl.reshape(_values(runs, Scale, Zero, at[:, :, None], F), (R, WIDTH))


@triton.jit(do_not_specialize=["M"])
def matmul_kernel(X: tl.tensor, Codes: tl.tensor, Scale: tl.tensor, Zero: tl.tensor, Bias: tl.tensor, Y: tl.tensor,
                  Ends: tl.tensor, M: tl.int32, N: tl.constexpr, F: tl.constexpr, J: tl.constexpr,
                  BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr) -> None:  # fmt: skip
    K: tl.constexpr = F.K
    LAST: tl.constexpr = (N + 15) // 16 * 16 - 1
    row_blocks = tl.num_programs(0) // ((N + BLOCK_N - 1) // BLOCK_N)
    block, above = tl.program_id(0) % row_blocks, 0  # neighbouring blocks share their weights, which then come from L2
    top = block.to(tl.int64) * BLOCK_M
    if Ends is not None:
        matrix, own_top, M = stacks.rows_of_block(Ends, block, M, tl.arange(0, J.slots), BLOCK_M, J)
        if own_top >= M:
            return
        top, above = own_top.to(tl.int64), stacks.first_output(matrix, N)
    m = top + tl.arange(0, BLOCK_M)
    first = tl.program_id(0) // row_blocks * BLOCK_N
    # The weights are the left operand, each strip's even rows before its odd ones, as tensor cores hold them.
    i = tl.arange(0, BLOCK_N)
    n = above + tl.minimum(first + i // 16 * 16 + i % 8 * 2 + i // 8 % 2, LAST)
    pair = above // 2 + tl.minimum(first // 2 + tl.arange(0, BLOCK_N // 2), LAST // 2)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(X + m[None, :] * K + k[:, None], mask=(m < M)[None, :] & (k < K)[:, None], other=0.0)
        words, terms = _load_terms(Codes, Zero, pair, start, F, BLOCK_K), ()
        for t in tl.static_range(len(words)):
            both = tl.reshape(tl.join(_codes(words[t], 0, F), _codes(words[t], 1, F)), (BLOCK_N // 16, 8, BLOCK_K, 2))
            terms += (tl.reshape(tl.permute(both, (0, 3, 1, 2)), (BLOCK_N, BLOCK_K)),)
        weights = _scaled(terms, Scale, Zero, n, start, F).to(x.dtype)
        total = tl.dot(weights, x, total, input_precision="tf32x3")
    y = tl.reshape(tl.permute(tl.reshape(total, (BLOCK_N // 16, 2, 8, BLOCK_M)), (3, 0, 2, 1)), (BLOCK_M, BLOCK_N))
    if Bias is not None:
        y += tl.load(Bias + first + i, mask=first + i < N).to(tl.float32)[None, :]
    tl.store(Y + m[:, None] * N + (first + i)[None, :], y, mask=(m < M)[:, None] & (first + i < N)[None, :])


@triton.jit(do_not_specialize=["count"])
def gather_kernel(Y: tl.tensor, Index: tl.tensor, Codes: tl.tensor, Scale: tl.tensor, Zero: tl.tensor, count: tl.int32,
                  Factor: tl.tensor, factor: tl.float32, N: tl.constexpr, F: tl.constexpr, BLOCK_R: tl.constexpr,
                  BLOCK_K: tl.constexpr) -> None:  # fmt: skip
    K: tl.constexpr = F.K
    column_blocks: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    r = (tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    start = tl.program_id(0) % column_blocks * BLOCK_K
    n = r
    if Index is not None:
        n = tl.load(Index + r, mask=r < count, other=0).to(tl.int64)
        tl.device_assert((n >= 0) & (n < N), "index out of range in embedding")
    n = tl.minimum(tl.maximum(n, 0), N - 1).to(tl.int32)
    words, terms = _load_terms(Codes, Zero, n // 2, start, F, BLOCK_K), ()
    for t in tl.static_range(len(words)):
        terms += (_codes(words[t], (n % 2)[:, None], F),)
    values = _scaled(terms, Scale, Zero, n, start, F)
    k = start + tl.arange(0, BLOCK_K)
    if Factor is not None:
        factor = tl.load(Factor).to(tl.float32)
    values = values.to(Y.dtype.element_ty).to(tl.float32) * factor  # rounded first, as the two separate ops would
    tl.store(Y + r[:, None] * K + k[None, :], values, mask=(r < count)[:, None] & (k < K)[None, :])
