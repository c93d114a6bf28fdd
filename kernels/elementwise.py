"""Norms and epilogues in float32: as functions that other kernels call, and as kernels for where none does.

    norm_kernel       y[m] = norm(x[m])[order] * columns + residual    a block to each `PIECE` of a row
    epilogue_kernel   y = activation(y) * other + residual             in place

The functions name no layout, so Gluon kernels call them too.
"""

import triton
import triton.language as tl

from qcompile.kernels import chain


@triton.jit
def statistics(x: tl.tensor, inside: tl.tensor, eps: tl.tensor, K: tl.constexpr, KIND: tl.constexpr) -> tl.tuple:
    """The mean that is taken out of one row, and the factor that follows. `x` is zero where not `inside`."""
    mean = 0.0
    if KIND == "layer":
        mean = tl.sum(x, 0) / K
        x = tl.where(inside, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 0) / K + eps)


@triton.jit
def amplify(x: tl.tensor, Gain: tl.tensor, Shift: tl.tensor, Columns: tl.tensor, k: tl.tensor, inside: tl.tensor,
            PLUS_ONE: tl.constexpr) -> tl.tensor:  # fmt: skip
    """A norm's gain and shift, and then a weight's column scales, at the columns `k`."""
    if Gain is not None:
        gain = tl.load(Gain + k, mask=inside, other=0.0).to(tl.float32)
        x *= gain + 1 if PLUS_ONE else gain
    if Shift is not None:
        x += tl.load(Shift + k, mask=inside, other=0.0).to(tl.float32)
    if Columns is not None:
        x *= tl.load(Columns + k, mask=inside, other=0.0).to(tl.float32)
    return x


@triton.jit
def _sigmoid(y: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(1 + tl.exp2(y * -1.4426950408889634))  # a third of the instructions of `exp` and a division
    return root * root


@triton.jit
def activate(y: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "silu":
        y *= _sigmoid(y)
    elif NAME == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif NAME == "gelu_tanh":
        y *= _sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    elif NAME == "quick_gelu":
        y *= _sigmoid(1.702 * y)
    elif NAME == "relu":
        y = tl.where(y < 0, 0.0, y)  # keeps NaN
    elif NAME == "relu_squared":
        y = tl.where(y < 0, 0.0, y * y)
    elif NAME == "sigmoid":
        y = _sigmoid(y)
    else:
        tl.static_assert(NAME is None)
    return y


@triton.jit
def norm_kernel(Y: tl.tensor, X: tl.tensor, Gain: tl.tensor, Shift: tl.tensor, Columns: tl.tensor, Residual: tl.tensor,
                Order: tl.tensor, eps: tl.float32, K: tl.constexpr, KIND: tl.constexpr, PLUS_ONE: tl.constexpr,
                PIECE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr) -> None:  # fmt: skip
    """With an order, there are no column scales."""
    chain.release(CHAINED)
    k, start = tl.program_id(1) * PIECE + tl.arange(0, PIECE), tl.program_id(0).to(tl.int64) * K
    at = start + k
    if CHAINED and Gain is not None:
        chain.prefetch(Gain, tl.where(tl.program_id(0) + tl.program_id(1) == 0, K, 0))
    if CHAINED and Columns is not None:
        chain.prefetch(Columns, tl.where(tl.program_id(0) == 0, K, 0))
    source = k if Order is None else tl.load(Order + k, mask=k < K, other=0)
    chain.wait(CHAINED)
    x = tl.load(X + start + source, mask=k < K, other=0.0).to(tl.float32)
    residual = 0.0 if Residual is None else tl.load(Residual + at, mask=k < K).to(tl.float32)
    if KIND is not None:
        every = tl.arange(0, BLOCK)
        row = x if PIECE == BLOCK else tl.load(X + start + every, mask=every < K, other=0.0).to(tl.float32)
        mean, factor = statistics(row, every < K, eps, K, KIND)
        x = (x - mean) * factor
    tl.store(Y + at, amplify(x, Gain, Shift, Columns, source, k < K, PLUS_ONE) + residual, mask=k < K)


@triton.jit
def epilogue_kernel(Y: tl.tensor, Other: tl.tensor, Residual: tl.tensor, count: tl.int64, ACTIVATION: tl.constexpr,
                    BLOCK: tl.constexpr) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    y = activate(tl.load(Y + at, mask=at < count, other=0.0).to(tl.float32), ACTIVATION)
    if Other is not None:
        y *= tl.load(Other + at, mask=at < count).to(tl.float32)
    if Residual is not None:
        y += tl.load(Residual + at, mask=at < count).to(tl.float32)
    tl.store(Y + at, y, mask=at < count)
