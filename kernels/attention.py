"""One decode step of grouped-query attention, as two plain Triton kernels.

    split_kernel    attends to a share of the cache's old slots
    finish_kernel   adds the new key and value to the cache, attends to them, and merges the shares in a fixed order

The cache is dealt out to the splits in blocks, turn by turn, so that all have work however little of it is filled. Only
slots that the mask lets through are read. A split leaves its weighted mean of values and the logarithm of its total
weight. Each kernel norms and rotates the queries for itself. `H` is a `Heads`.
"""

import triton
import triton.language as tl

from qcompile.kernels import chain
from qcompile.kernels.elementwise import amplify

NOTHING = tl.constexpr(-1e30)  # the logarithm of no weight; finite, so that differences of it are too


@triton.jit
def prepared(Rows: tl.tensor, d: tl.tensor, Gain: tl.tensor, Cos: tl.tensor, Sin: tl.tensor, table_stride: tl.tensor,
             eps: tl.tensor, H: tl.constexpr) -> tl.tensor:  # fmt: skip
    """Columns `d` of the heads that start at `Rows`, normed and rotated."""
    x = tl.load(Rows + d, mask=d < H.width, other=0.0).to(tl.float32)
    if Cos is not None:
        turns, low = d < H.rotated, d < H.rotated // 2
        mirror = tl.where(low, d + H.rotated // 2, d - H.rotated // 2)
        other = amplify(
            tl.load(Rows + mirror, mask=turns, other=0.0).to(tl.float32), Gain, None, None, mirror, turns, H.plus_one
        )
        at = tl.program_id(0).to(tl.int64) * table_stride + d
        cos, sin = tl.load(Cos + at, mask=turns, other=1.0), tl.load(Sin + at, mask=turns, other=0.0)
    y = amplify(x, Gain, None, None, d, d < H.width, H.plus_one)
    if Cos is not None:
        y = y * cos.to(tl.float32) + tl.where(low, -other, other) * sin.to(tl.float32)
    if H.normed:
        y *= tl.rsqrt(tl.sum(x * x, 1) / H.width + eps)[:, None]
    return y.to(Rows.dtype.element_ty)


@triton.jit
def slots(turn: tl.tensor, within: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return (turn * tl.num_programs(2) + tl.program_id(2)) * BLOCK + within


@triton.jit
def visible(Mask: tl.tensor, slot: tl.tensor, position: tl.tensor, L: tl.tensor) -> tl.tensor:
    return (tl.load(Mask + slot, mask=slot < L, other=0) != 0) & (slot != position)


@triton.jit
def _widest(first: tl.tensor, end: tl.tensor, other_first: tl.tensor, other_end: tl.tensor) -> tl.tuple:
    return tl.minimum(first, other_first), tl.maximum(end, other_end)


@triton.jit
def _scan(Mask: tl.tensor, L: tl.tensor, start: tl.tensor, lane: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    turn = start + lane // BLOCK
    seen = visible(Mask, slots(turn, lane % BLOCK, BLOCK), -1, L)
    return tl.where(seen, turn, L), tl.where(seen, turn + 1, 0)


@triton.jit
def busy_turns(Mask: tl.tensor, L: tl.tensor, lane: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The range of this split's turns outside which the mask hides everything. `lane` is an `arange` to scan with."""
    TURNS: tl.constexpr = lane.shape[0] // BLOCK
    first, end = _scan(Mask, L, 0, lane, BLOCK)  # outside the loop, so that its loads go out with the caller's
    for start in range(TURNS, tl.cdiv(L, tl.num_programs(2) * BLOCK), TURNS):
        first, end = _widest(first, end, *_scan(Mask, L, start, lane, BLOCK))
    return tl.reduce((first, end), 0, _widest)


@triton.jit
def own_heads(g: tl.tensor, L: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """A block's query heads, the last repeated as padding, and the offset of their key head in the cache."""
    SHARES: tl.constexpr = (H.group + g.shape[0] - 1) // g.shape[0]
    key_head = tl.program_id(1) // SHARES
    head = key_head * H.group + tl.minimum(tl.program_id(1) % SHARES * g.shape[0] + g, H.group - 1)
    return head, (tl.program_id(0).to(tl.int64) * (H.queries // H.group) + key_head) * L * H.width


@triton.jit
def leave(Means: tl.tensor, Logs: tl.tensor, total: tl.tensor, top: tl.tensor, weight: tl.tensor, head: tl.tensor,
          d: tl.tensor, H: tl.constexpr) -> None:  # fmt: skip
    """Stores a split's result. `top`, `weight` and `head` are columns."""
    row = (tl.program_id(0).to(tl.int64) * H.queries + head) * tl.num_programs(2) + tl.program_id(2)
    tl.store(Means + row * H.width + d, total * tl.where(weight == 0, 0.0, 1 / weight), mask=d < H.width)
    tl.store(Logs + row, tl.where(weight == 0, NOTHING, top + tl.log(weight)))


@triton.jit(do_not_specialize=["L", "mask_stride"])
def split_kernel(Means: tl.tensor, Logs: tl.tensor, Keys: tl.tensor, Values: tl.tensor, Position: tl.tensor,
                 Mask: tl.tensor, Query: tl.tensor, QueryGain: tl.tensor, Cos: tl.tensor, Sin: tl.tensor,
                 mask_stride: tl.int64, query_stride: tl.tensor, table_stride: tl.tensor, eps: tl.float32,
                 scale: tl.float32, L: tl.int32, H: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
                 CHAINED: tl.constexpr) -> None:  # fmt: skip
    chain.wait(CHAINED)
    chain.release(CHAINED)
    batch, d = tl.program_id(0).to(tl.int64), tl.arange(0, H.padded)[None, :]
    head, cache = own_heads(tl.arange(0, ROWS)[:, None], L, H)
    query = prepared(Query + batch * query_stride + head * H.width, d, QueryGain, Cos, Sin, table_stride, eps, H)
    Mask += batch * mask_stride
    position = tl.load(Position)
    top, weight = tl.full((ROWS, 1), NOTHING, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    total = tl.zeros((ROWS, H.padded), tl.float32)
    first, end = busy_turns(Mask, L, tl.arange(0, 1024), BLOCK)
    for turn in range(first, end):
        slot = slots(turn, tl.arange(0, BLOCK), BLOCK)
        seen = visible(Mask, slot, position, L)
        at, inside = cache + slot[:, None] * H.width + d, seen[:, None] & (d < H.width)
        keys, values = tl.load(Keys + at, mask=inside, other=0.0), tl.load(Values + at, mask=inside, other=0.0)
        scores = tl.where(seen[None, :], tl.dot(query, keys.T, input_precision="tf32x3") * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1)[:, None])
        weights, fade = tl.exp(scores - higher), tl.exp(top - higher)
        total = tl.dot(weights.to(values.dtype), values, total * fade, input_precision="tf32x3")
        top, weight = higher, weight * fade + tl.sum(weights, 1)[:, None]
    leave(Means, Logs, total, top, weight, head, d, H)


@triton.jit(do_not_specialize=["L", "mask_stride", "splits"])
def finish_kernel(Y: tl.tensor, Key: tl.tensor, Value: tl.tensor, KeyGain: tl.tensor, key_stride: tl.tensor,
                  value_stride: tl.tensor, splits: tl.int32, Means: tl.tensor, Logs: tl.tensor, Keys: tl.tensor,
                  Values: tl.tensor, Position: tl.tensor, Mask: tl.tensor, Query: tl.tensor, QueryGain: tl.tensor,
                  Cos: tl.tensor, Sin: tl.tensor, mask_stride: tl.int64, query_stride: tl.tensor,
                  table_stride: tl.tensor, eps: tl.float32, scale: tl.float32, L: tl.int32, H: tl.constexpr,
                  SPLITS: tl.constexpr, CHAINED: tl.constexpr) -> None:  # fmt: skip
    # The splits let this kernel start only after their own wait, so all but their results can be read at once.
    chain.release(CHAINED)
    batch, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, H.padded)[None, :]
    key_head = head // H.group
    query = prepared(Query + batch * query_stride + head * H.width, d, QueryGain, Cos, Sin, table_stride, eps, H)
    key = prepared(Key + batch * key_stride + key_head * H.width, d, KeyGain, Cos, Sin, table_stride, eps, H)
    value = tl.load(Value + batch * value_stride + key_head * H.width + d, mask=d < H.width, other=0.0)
    position = tl.load(Position)
    valid = (position >= 0) & (position < L)
    tl.device_assert(valid, "the position is outside the KV cache")
    seen = tl.load(Mask + batch * mask_stride + position, mask=valid, other=0) != 0
    score = tl.where(seen, tl.sum(query.to(tl.float32) * key.to(tl.float32)) * scale, float("-inf"))
    chain.wait(CHAINED)

    row = batch * H.queries + head
    split = tl.arange(0, SPLITS)[:, None]
    logs = tl.load(Logs + row * splits + split, mask=split < splits, other=NOTHING)
    means = tl.load(Means + (row * splits + split) * H.width + d, mask=(split < splits) & (d < H.width), other=0.0)
    top = tl.maximum(tl.max(logs), score)
    weights, own = tl.exp(logs - top), tl.exp(score - top)
    total = tl.sum(weights * means, 0)[None, :] + own * value.to(tl.float32)
    tl.store(Y + row * H.width + d, total / (tl.sum(weights) + own), mask=d < H.width)
    at = ((batch * (H.queries // H.group) + key_head) * L + position) * H.width + d
    writes = d < tl.where(valid & (head % H.group == 0), H.width, 0)
    tl.store(Keys + at, key, mask=writes)
    tl.store(Values + at, value, mask=writes)
