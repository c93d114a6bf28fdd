"""Which tile a kernel runs with. Pure functions of the shape, so nobody waits for autotuning.

The constants come from sweeps on an H200, of whole blocks of Llama-3-8B, Qwen2.5-7B, Phi-3-mini and Llama-3.2-1B at
one row, and of Llama-3-8B's linears at more. Near them, times are flat to a few percent.
"""

import functools
import math
from typing import NamedTuple

from qcompile.formats.bits import ceil_div
from qcompile.formats.format import Format
from qcompile.formats.tiled import TILE_ROWS, tile_columns
from qcompile.kernels.launch import Card

FEW_ROWS = 8
LONGEST_UNROLL = 14
MOST_SPLITS = 32
MOST_STAGES = 8  # each has a named barrier
BLOCK_OUTPUTS = 8 * TILE_ROWS  # of the many-rows kernel


class Shape(NamedTuple):
    """What a kernel needs to know of a weight's rows."""

    K: int
    bits: int
    group: int
    groups: int
    tile: int
    tiles: int

    @staticmethod
    def of(fmt: Format) -> "Shape":
        tile = tile_columns(fmt.bits)
        return Shape(fmt.K, fmt.bits, fmt.group_width, fmt.groups, tile, ceil_div(fmt.K, tile))


class FewRowsTile(NamedTuple):
    rows: int  # of the input, to a block
    strips: int  # of 16 outputs, to a block
    warps: int
    spans: int  # that a warp takes in one step; `rows * spans` is 8
    span: int  # columns, all of one group
    depth: int  # steps of weights in flight, with the steps unrolled; 0 for a loop
    registers: int
    sets: int = 1  # of `rows` rows, which share the decoded weights


class Coding(NamedTuple):
    """What the many-rows kernel needs to know of a format. It holds no size, so that weights share compiled kernels."""

    bits: int
    group: int  # 0 where scales are applied to the sums alone
    tile: int
    slice: int  # columns in 128 bytes of the input
    e4m3: bool
    entry_bytes: int  # of a scale and a zero point

    @staticmethod
    def of(fmt: Format, input_bytes: int) -> "Coding":
        group = 0 if input_bytes == 1 and fmt.is_plain_bytes else fmt.group_width
        entry_bytes = fmt.scale_dtype.itemsize + fmt.zero_dtype.itemsize
        return Coding(fmt.bits, group, tile_columns(fmt.bits), 128 // input_bytes, fmt.grid == "e4m3", entry_bytes)


class ManyRowsTile(NamedTuple):
    hopper: bool
    rows: int  # of the input, to a block
    tail: int  # more rows, since a tensor's sides are powers of two
    slices: int  # to a step
    runs: int  # to a step
    unrolled: int  # steps to a turn of the loop: weights need two sets of registers, since wgmma reads them late
    stages: int
    residents: int  # blocks to a multiprocessor
    loader_registers: int

    @staticmethod
    def of(card: Card, coding: Coding, height: int, slices: int, residents: int) -> "ManyRowsTile":
        """With as many stages as fit in shared memory."""
        step, rows = slices * coding.slice, 1 << height.bit_length() - 1
        runs = step // math.gcd(step, coding.group) if coding.group else 0
        stage_bytes = slices * height * 128 + BLOCK_OUTPUTS * (step * coding.bits // 8 + runs * coding.entry_bytes)
        stages = min((card.shared_bytes // residents - 1536) // stage_bytes, MOST_STAGES)
        unrolled = 2 if card.has_wgmma and slices == 1 else 1
        loaders = 56 if residents == 1 else 40
        return ManyRowsTile(card.has_wgmma, rows, height - rows, slices, runs, unrolled, stages, residents, loaders)


class MatmulTile(NamedTuple):
    M: int
    N: int
    K: int
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    tuned: bool
    block: int  # slots of the cache, to a turn
    rows: int  # query heads, to a block
    splits: int


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def few_rows_tile(M: int, N: int, shape: Shape, input_bytes: int, sides: int = 1) -> FewRowsTile:
    """`N` counts the outputs of all weights, and `sides` is 2 with a gate."""
    rows = min(power_of_two(M), FEW_ROWS)
    span = math.gcd(shape.group, shape.tile * (1 if rows == 1 else 2))
    if span < shape.tile:
        rows = min(rows, 4)  # a tile's two groups need a column of the operand each
    spans = 8 // rows
    shares = ceil_div(shape.K, spans * span)
    long = shape.K > 8192
    plenty = ceil_div(N, TILE_ROWS) >= 1024
    strips, most_warps, depth, registers = {
        1: (1, 4 if shares <= 8 and (sides == 1 or shares % 4 == 0) else 8, 2, 128),
        2: (1, 8, 2, 128),
        4: (2, 8, 2, 168) if long else (1, 4, 4, 168),
        8: (4, 4, 0, 128) if plenty else (2, 8 if long or N <= 4096 else 4, 4, 168),
    }[rows]
    if strips < sides:
        strips, depth = sides, depth // 2
    warps = min(most_warps, power_of_two(shares))
    if warps == 8 and shares < 0.75 * 8 * ceil_div(shares, 8):
        warps = 4  # too many of eight would idle in the last step
    steps = ceil_div(shares, warps)
    depth = 0 if steps > LONGEST_UNROLL else min(depth, steps)
    if rows == 1 and strips == 1 and depth < 2:
        registers = 80
    return FewRowsTile(rows, strips, warps, spans, span, depth, 255 if input_bytes == 4 else registers)


@functools.lru_cache(maxsize=4096)
def many_rows_tile(card: Card, M: int, blocks: int, K: int, coding: Coding) -> tuple[ManyRowsTile, int]:
    """The tile, and the number of splits of K. `blocks` counts those along the outputs."""
    height = min(max(power_of_two(M), 16), 256 if card.has_wgmma else 64)
    height = 160 if 128 < M <= 160 and card.has_wgmma else height
    residents = 2 if height <= 64 and card.has_wgmma else 1
    tile = next(t for slices in (2, 1) if (t := ManyRowsTile.of(card, coding, height, slices, residents)).stages >= 3)
    return tile, max(min(card.multiprocessors * residents // (blocks * ceil_div(M, height)), K // 512, 8), 1)


def matmul_tile(M: int, input_bytes: int) -> MatmulTile:
    if input_bytes == 4:
        return MatmulTile(32, 64, 64, 4, 2)
    if M <= 32:
        return MatmulTile(32, 32, 128, 4, 4)
    return MatmulTile(64, 64, 128, 4, 3) if M <= 64 else MatmulTile(128, 64, 64, 4, 4)


def attention_tile(card: Card, heads: int, L: int, width: int, input_bytes: int) -> AttentionTile:
    """`heads` counts the key heads of the whole batch."""
    tuned = card.capability >= 80 and input_bytes == 2
    block = (128 if tuned else 32) // ceil_div(width, 128)
    splits = min(ceil_div(L, block), max(card.multiprocessors * max(128 // block, 1) // heads, 1), MOST_SPLITS)
    return AttentionTile(tuned, block, 8 if tuned else 16, splits)
