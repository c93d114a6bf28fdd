"""The fast Walsh-Hadamard transform with a stored factor, as `transforms.rotate`, and the work on either side of it.

    y[m] = epilogue(rotate(norm(x[m]) * columns) * scale * row_scale + bias)

A row is taken as a matrix `X[A, B]`, and becomes `kron(factor, H).T @ X @ H` on tensor cores. A block makes some rows
of that, for one output and a few `m`. It is bound by latency at a few rows, and by bytes at many. `J` is a
`RotationJob`, and `T` one of its tiles.
"""

import triton
import triton.language as tl

from qcompile.kernels import chain
from qcompile.kernels.elementwise import activate, amplify, statistics


@triton.jit
def _signs(i: tl.tensor, j: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Entries of the Sylvester-Hadamard matrix."""
    common = i & j & ORDER - 1
    for level in tl.static_range(3, -1, -1):
        if 2**2**level < ORDER:
            common ^= common >> 2**level
    return (common << 31 | 0x3F800000).to(tl.float32, bitcast=True)


@triton.jit
def _left(Factor: tl.tensor, made: tl.tensor, read: tl.tensor, T: tl.constexpr, J: tl.constexpr) -> tl.tensor:
    """The part of `kron(factor, H).T` that makes some rows of `X` from others."""
    INNER: tl.constexpr = T.A // T.order
    left = _signs(made[:, None], read[None, :], INNER)
    if Factor is not None:
        i, j = tl.minimum(made // INNER, T.order - 1)[:, None], tl.minimum(read // INNER, T.order - 1)[None, :]
        left *= tl.load(Factor + (i * T.order + j if J.transposed else j * T.order + i))
    return left


@triton.jit
def _rotated(X: tl.tensor, Factor: tl.tensor, made: tl.tensor, left: tl.tensor, right: tl.tensor, norm: tl.tuple,
             Gain: tl.tensor, Shift: tl.tensor, Columns: tl.tensor, T: tl.constexpr,
             J: tl.constexpr) -> tl.tensor:  # fmt: skip
    """`left` is that of the first chunk."""
    read, b = tl.arange(0, T.chunk), tl.arange(0, right.shape[0])[None, :]
    total = tl.zeros((T.rows, right.shape[0]), tl.float32)
    for start in range(0, T.A, T.chunk):
        k = (start + read)[:, None] * T.B + b
        inside = (k < T.reads) & (b < T.B)
        x = tl.load(X + k, mask=inside, other=0.0)
        if J.norm is not None or Columns is not None:
            x = amplify((x.to(tl.float32) - norm[0]) * norm[1], Gain, Shift, Columns, k, inside, J.plus_one)
            x = tl.where(inside, x, 0.0).to(right.dtype)
        part = left if T.chunk >= T.A else _left(Factor, made, start + read, T, J).to(right.dtype)
        total = tl.dot(part, x, total, input_precision="tf32x3")
    total = (total * (T.A // T.order * T.B) ** -0.5).to(right.dtype)
    return tl.dot(total, right, input_precision="tf32x3")


@triton.jit
def _output(Y: tl.tensor, Xs: tl.tuple, Factors: tl.tuple, Gain: tl.tensor, Shift: tl.tensor, Columns: tl.tensor,
            RowScales: tl.tuple, Biases: tl.tuple, Residual: tl.tensor, eps: tl.tensor, scale: tl.tensor, M: tl.tensor,
            block: tl.tensor, FIRST: tl.constexpr, J: tl.constexpr) -> None:  # fmt: skip
    T: tl.constexpr = J.tiles[FIRST]
    DTYPE: tl.constexpr = Y.dtype.element_ty
    top, made = tl.program_id(0) // J.blocks * J.repeats, block * T.rows + tl.arange(0, T.rows)
    b = tl.arange(0, max(T.B, 16))
    n = made[:, None] * T.B + b[None, :]
    inside = (n < T.writes) & (b < T.B)[None, :]
    right, lefts, factors = _signs(b[:, None], b[None, :], T.B).to(DTYPE), (), ()
    for side in tl.static_range(J.sides):
        Factor = None if Factors is None else Factors[FIRST + side]
        lefts += (_left(Factor, made, tl.arange(0, T.chunk), T, J).to(DTYPE),)
        factors += (scale if RowScales is None else tl.load(RowScales[FIRST + side] + n, mask=inside),)
    if J.chained and Columns is not None:
        chain.prefetch(Columns, tl.where(tl.program_id(0) == 0, T.reads, 0))
    if J.chained and Gain is not None:
        chain.prefetch(Gain, tl.where(tl.program_id(0) == 0, T.reads, 0))
    chain.wait(J.chained)
    for i in range(1 if J.repeats == 1 else tl.minimum(J.repeats, M - top)):
        row, norm, sides = (top + i).to(tl.int64), (0.0, 1.0), ()
        if J.norm is not None:
            k = tl.arange(0, T.padded)
            x = tl.load(Xs[0] + row * T.reads + k, mask=k < T.reads, other=0.0).to(tl.float32)
            norm = statistics(x, k < T.reads, eps, T.reads, J.norm)
        for side in tl.static_range(J.sides):
            X, Own = Xs[FIRST + side] + row * T.reads, None if Factors is None else Factors[FIRST + side]
            y = _rotated(X, Own, made, lefts[side], right, norm, Gain, Shift, Columns, T, J) * factors[side]
            sides += (y if Biases is None else y + tl.load(Biases[FIRST + side] + n, mask=inside).to(tl.float32),)
        y = activate(sides[0], J.activation)
        if J.sides == 2:
            y *= sides[1]
        if Residual is not None:
            y += tl.load(Residual + row * T.writes + n, mask=inside).to(tl.float32)
        tl.store(Y + row * T.writes + n, y, mask=inside)


@triton.jit(do_not_specialize=["M"])
def rotate_kernel(Ys: tl.tuple, Xs: tl.tuple, Factors: tl.tuple, Gain: tl.tensor, Shift: tl.tensor, Columns: tl.tensor,
                  RowScales: tl.tuple, Biases: tl.tuple, Residual: tl.tensor, eps: tl.float32, scale: tl.float32,
                  M: tl.int32, J: tl.constexpr) -> None:  # fmt: skip
    """With a gate, two inputs make the one output. `scale` counts where there are no row scales."""
    chain.release(J.chained)
    for i in tl.static_range(len(Ys)):
        block = tl.program_id(0) % J.blocks - J.tiles[i].first
        if (block >= 0) & (block * J.tiles[i].rows < J.tiles[i].A):
            _output(Ys[i], Xs, Factors, Gain, Shift, Columns, RowScales, Biases, Residual, eps, scale, M, block, i, J)
