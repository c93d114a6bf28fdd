"""`attention.split_kernel` for 16-bit caches, in Gluon; needs sm_80. Bound by latency, or by the cache's bytes.

Each warp attends to 16 slots a turn on its own, and the warps meet once, at the end. The products are transposed, so
that the 8 columns of a tensor-core multiply hold query heads, and keys and values are operand A, straight from global
memory. Tensors have a leading axis of warps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from qcompile.kernels import chain
from qcompile.kernels.attention import NOTHING, busy_turns, leave, own_heads, prepared, slots, visible
from qcompile.kernels.fragments import axis, issue_loads, product_layout


@gluon.constexpr_function
def _values_layout(warps: int, width: int) -> gl.DistributedLinearLayout:
    """For `[warp, slot, column]`: the slots that a thread holds of an operand A, and 8 neighbouring columns of each."""
    wider = [[0, 0, 1 << bit] for bit in range(6, width.bit_length() - 1)]
    registers = [[0, 0, 1], [0, 0, 2], [0, 0, 4], [0, 1, 0], [0, 8, 0], *wider]
    lanes = [[0, 2, 0], [0, 4, 0], [0, 0, 8], [0, 0, 16], [0, 0, 32]]
    by_warp = [[1 << bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [warps, 16, width])


@gluon.constexpr_function
def _heads_layout(warps: int, width: int) -> gl.BlockedLayout:
    """For `[warp, head, column]`, where each thread holds all warps' entries."""
    rows = max(8 // warps, 1)
    return gl.BlockedLayout([1, 1, min(width * rows // 32, 8)], [1, rows, 32 // rows], [1, warps, 1], [2, 1, 0])


@gluon.jit
def _transposed(x: gl.tensor) -> gl.tensor:
    """`[warp, a, b]` as `[warp, b, a]`, with each 64 of `b` dealt out so that a thread's 8 are its rows of operands."""
    W: gl.constexpr = x.shape[0]
    A: gl.constexpr = x.shape[1]
    B: gl.constexpr = x.shape[2]
    return gl.reshape(gl.permute(gl.reshape(x, (W, A, B // 64, 8, 8)), (0, 2, 4, 3, 1)), (W, B, A))


@gluon.jit
def _restored(x: gl.tensor) -> gl.tensor:
    """Undoes `_transposed`."""
    W: gl.constexpr = x.shape[0]
    B: gl.constexpr = x.shape[1]
    A: gl.constexpr = x.shape[2]
    return gl.reshape(gl.permute(gl.reshape(x, (W, B // 64, 8, 8, A)), (0, 4, 1, 3, 2)), (W, A, B))


@gluon.jit
def _cached(
    Cache: gl.tensor, Mask: gl.tensor, turn: gl.tensor, position: gl.tensor, L: gl.tensor, H: gl.constexpr,
    BLOCK: gl.constexpr, LAYOUT: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """A turn's keys or values as `[warp, slot, column]`, with zeros for those that are hidden."""
    slot, d = slots(turn, axis(BLOCK // 16, 0, LAYOUT) * 16 + axis(16, 1, LAYOUT), BLOCK), axis(H.padded, 2, LAYOUT)
    return gl.load(Cache + slot * H.width + d, mask=visible(Mask, slot, position, L) & (d < H.width), other=0.0)


@gluon.jit
def _prefetch(
    Keys: gl.tensor, Values: gl.tensor, turn: gl.tensor, filled: gl.tensor, H: gl.constexpr, BLOCK: gl.constexpr
) -> None:
    start = slots(turn, 0, BLOCK)
    chain.prefetch(Keys + start * H.width, gl.minimum(filled - start, BLOCK) * H.width)
    chain.prefetch(Values + start * H.width, gl.minimum(filled - start, BLOCK) * H.width)


@gluon.jit
def _shared(x: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(x.dtype, x.shape, gl.SwizzledSharedLayout(4, 1, 8, [2, 1, 0]), x)


@gluon.jit(do_not_specialize=["L", "mask_stride"])
def tuned_split_kernel(
    Means: gl.tensor, Logs: gl.tensor, Keys: gl.tensor, Values: gl.tensor, Position: gl.tensor, Mask: gl.tensor,
    Query: gl.tensor, QueryGain: gl.tensor, Cos: gl.tensor, Sin: gl.tensor, mask_stride: gl.int64,
    query_stride: gl.tensor, table_stride: gl.tensor, eps: gl.float32, scale: gl.float32, L: gl.int32,
    H: gl.constexpr, BLOCK: gl.constexpr, ROWS: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    W: gl.constexpr = BLOCK // 16
    P: gl.constexpr = product_layout(W)
    KEYS: gl.constexpr = gl.DotOperandLayout(0, P, 8)
    VALUES: gl.constexpr = _values_layout(W, H.padded)
    MERGED: gl.constexpr = _heads_layout(W, H.padded)
    HEADS: gl.constexpr = gl.SliceLayout(0, MERGED)
    LINE: gl.constexpr = gl.BlockedLayout([1], [32], [W], [0])
    batch, d = gl.program_id(0).to(gl.int64), gl.arange(0, H.padded, layout=gl.SliceLayout(0, HEADS))[None, :]
    head, cache = own_heads(gl.arange(0, ROWS, layout=gl.SliceLayout(1, HEADS))[:, None], L, H)
    Keys, Values, Mask = Keys + cache, Values + cache, Mask + batch * mask_stride
    if CHAINED:
        filled = gl.minimum(gl.load(Position, volatile=True), L).to(gl.int32)  # read early, so no more than a hint
        _prefetch(Keys, Values, 0, filled, H, BLOCK)
    chain.wait(CHAINED)
    chain.release(CHAINED)

    position = gl.load(Position, volatile=True).to(gl.int32)
    query = prepared(Query + batch * query_stride + head * H.width, d, QueryGain, Cos, Sin, table_stride, eps, H)
    first, end = busy_turns(Mask, L, gl.arange(0, 8 * BLOCK, layout=LINE), BLOCK)
    query = gl.permute(query[None, :, :].broadcast_to(W, ROWS, H.padded), (0, 2, 1))
    query = gl.convert_layout(query, gl.DotOperandLayout(1, P, 8))
    top = gl.full([W, 1, ROWS], NOTHING, gl.float32, P)
    weight, total = gl.zeros([W, 16, ROWS], gl.float32, P), gl.zeros([W, H.padded, ROWS], gl.float32, P)
    for turn in range(first, end):
        if CHAINED:
            _prefetch(Keys, Values, turn + 1, gl.minimum(position, L), H, BLOCK)
        values = _cached(Values, Mask, turn, position, L, H, BLOCK, VALUES)
        seen = visible(Mask, slots(turn, axis(W, 0, P) * 16 + axis(16, 1, P), BLOCK), position, L)
        issue_loads()
        keys = _cached(Keys, Mask, turn, position, L, H, BLOCK, KEYS)
        scores = gl.where(seen, mma_v2(keys, query, gl.zeros_like(weight)) * scale, float("-inf"))
        higher = gl.maximum(top, gl.max(scores, 1)[:, None, :])
        weights, fade = gl.exp(scores - higher), gl.exp(top - higher)
        left = gl.convert_layout(_transposed(values), gl.DotOperandLayout(0, P, 2), assert_trivial=True)
        total = mma_v2(left, gl.convert_layout(weights.to(values.dtype), gl.DotOperandLayout(1, P, 2)), total * fade)
        top, weight = higher, weight * fade + weights

    totals = _shared(_restored(total))
    tops, sums = _shared(gl.permute(top, (0, 2, 1))), _shared(gl.permute(gl.sum(weight, 1)[:, None, :], (0, 2, 1)))
    top_of_warp = tops.load(MERGED)
    highest = gl.max(top_of_warp, 0)
    shares = gl.exp(top_of_warp - highest[None, :, :])
    merged = gl.sum(totals.load(MERGED) * shares, 0)
    leave(Means, Logs, merged, highest, gl.sum(sums.load(MERGED) * shares, 0), head, d, H)
