"""Which tile a kernel runs with. Pure functions of the shape, so nobody waits for autotuning.

The constants come from sweeps on an H200 and an H100: of whole blocks of Llama-3-8B, Qwen2.5-7B, Gemma-2-9B, Phi-3-mini
and Llama-3.2-1B at one row, and of Llama-3-8B's linears at more.
"""

import functools
import itertools
import math
from typing import NamedTuple

from qcompile.formats.bits import ceil_div
from qcompile.formats.families import family_of
from qcompile.formats.format import Format
from qcompile.formats.tiled import TILE_ROWS, tile_columns
from qcompile.kernels.launch import Card

FEW_ROWS = 8
LONGEST_UNROLL = 14
MOST_SPLITS = 32
BLOCK_OUTPUTS = 8 * TILE_ROWS  # of the many-rows kernel


class Decoding(NamedTuple):
    """What a kernel needs to know of a weight's codes; see `words.py`. Kernels read these as fields of their `F`."""

    family: str
    grid: str
    bits: int  # of a code in the words that it is decoded to
    stored: int  # bits a weight
    decodes: bool
    has_table: bool  # in the place of zero points
    residual: float
    centre: float
    ptx: bool

    @staticmethod
    def of(fmt: Format, ptx: bool = True) -> "Decoding":
        family, centre = family_of(fmt), 7.5 + fmt.residual * (8 if fmt.bits == 3 else 7.5)
        decodes = family.stored_bits < 4 or family.name == "lattice"
        sizes, grid = (fmt.field_bits, family.stored_bits), "e4m3" if fmt.is_e4m3 else fmt.grid
        return Decoding(family.name, grid, *sizes, decodes, bool(family.table_spec), fmt.residual, centre, ptx)


class Shape(NamedTuple):
    """What a kernel needs to know of a weight's rows."""

    K: int
    group: int
    groups: int
    tile: int
    tiles: int
    decoding: Decoding

    @staticmethod
    def of(fmt: Format, ptx: bool = True) -> "Shape":
        tile = tile_columns(fmt.bits)
        return Shape(fmt.K, fmt.group_width, fmt.groups, tile, ceil_div(fmt.K, tile), Decoding.of(fmt, ptx))


class FewRowsTile(NamedTuple):
    rows: int  # of the input, to a block
    strips: int  # of 16 outputs, to a block
    warps: int
    spans: int  # that a warp takes in one step; `rows * spans` is 8
    span: int  # columns, all of one group
    depth: int  # steps of weights in flight, with the steps unrolled; 0 for a loop
    registers: int
    sets: int  # of `rows` rows, which share the decoded weights


class Coding(NamedTuple):
    """What the many-rows kernel needs to know of a format. It holds no size, so that weights share compiled kernels."""

    group: int  # 0 where scales are applied to the sums alone
    tile: int
    slice: int  # columns in 128 bytes of the input
    entry_bytes: int  # of a scale and a zero point
    decoding: Decoding

    @staticmethod
    def of(fmt: Format, input_bytes: int) -> "Coding":
        group = 0 if input_bytes == 1 and fmt.is_plain_bytes else fmt.group_width
        entry_bytes = fmt.scale_dtype.itemsize + fmt.zero_dtype.itemsize
        return Coding(group, tile_columns(fmt.bits), 128 // input_bytes, entry_bytes, Decoding.of(fmt))


class ManyRowsTile(NamedTuple):
    hopper: bool
    rows: int  # of the input, to a block
    tail: int  # more rows, since a tensor's sides are powers of two
    slices: int  # to a step
    runs: int  # to a step
    unrolled: int  # steps to a turn of the loop: weights need two sets of registers, since wgmma reads them late
    stages: int  # at most 8, since each has a named barrier
    residents: int  # blocks to a multiprocessor
    loader_registers: int

    @staticmethod
    def of(card: Card, coding: Coding, height: int, slices: int, residents: int) -> "ManyRowsTile":
        """With as many stages as fit in shared memory."""
        step, rows = slices * coding.slice, 1 << height.bit_length() - 1
        runs = step // math.gcd(step, coding.group) if coding.group else 0
        output_bytes = step * coding.decoding.stored // 8 + runs * coding.entry_bytes
        stage_bytes = slices * height * 128 + BLOCK_OUTPUTS * output_bytes
        unrolled = 2 if card.has_wgmma and slices == 1 else 1
        stages = min((card.shared_bytes // residents - 1536) // stage_bytes, 8 // residents) // unrolled * unrolled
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


def takes_two_sets(M: int, N: int, shape: Shape, input_bytes: int) -> bool:
    """Whether the few-rows kernel is the faster for 9 to 16 rows: where splits of K would cost more than its loads."""
    small = N <= 4224 or (N <= 8448 and shape.K <= 7168)
    return FEW_ROWS < M <= 2 * FEW_ROWS and small and (shape.tile, shape.group % 128, input_bytes) == (64, 0, 2)


def few_rows_tile(M: int, N: int, shape: Shape, input_bytes: int, sides: int = 1, factors: int = 0) -> FewRowsTile:
    """`N` counts the outputs of all weights, `sides` is 2 with a gate, and `factors` is what the prologue applies."""
    rows = min(power_of_two(M), FEW_ROWS)
    span = math.gcd(shape.group, shape.tile * (1 if rows == 1 else 2))
    rows = min(rows, 8 * span // shape.tile)  # each of a tile's groups needs a column of the operand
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
    sets = 2 if takes_two_sets(M, N, shape, input_bytes) else 1
    if sets == 2:
        strips, most_warps, depth, registers = (
            (4, 8, 2, 255) if N > 4224 else (2, 16, 2, 128) if long else (2, 8, 2, 255)
        )
    if rows == sides == 1 and shape.decoding.family != "affine" and not (plenty or long):
        most_warps, depth, registers = 8, 0, 96  # decoding, not loading, is what takes the time
    if rows == sides == 1 and shape.decoding.family == "lattice" and plenty:
        depth, registers = 1, 96
    is_plain = rows == sides == 1 and shape.decoding.family == "affine" and not factors
    follows_attention = is_plain and 6 <= shares <= 8 and N <= 4224
    if follows_attention:
        most_warps = 8  # The weights have come already, and one step is sooner done than two.
    if strips < sides:
        strips, depth = sides, depth // 2
    warps = min(most_warps, power_of_two(shares))
    if warps == 8 and shares < 0.75 * 8 * ceil_div(shares, 8):
        warps = 4  # too many of eight would idle in the last step
    steps = ceil_div(shares, warps)
    depth = 0 if steps > LONGEST_UNROLL else min(depth, steps)
    if rows == 1 and strips == 1 and depth < 2 and registers == 128 and not follows_attention:
        registers = 80
    if rows == sides == 1 and factors == 2 and registers == 128 and not (plenty or long):
        registers = 168  # or it spills
        if shares <= 8 and N > 6336:
            warps = 2  # Blocks of four would not all fit on the card at once.
    return FewRowsTile(rows, strips, warps, spans, span, depth, 255 if input_bytes == 4 else registers, sets)


def _microseconds(card: Card, M: int, blocks: int, K: int, coding: Coding, height: int, splits: int) -> float:
    """Roughly, with one block to a multiprocessor: whole waves of blocks, and then the splits' sums."""
    waves = ceil_div(blocks * ceil_div(M, height) * splits, card.multiprocessors)
    per_128 = (0.25 + 0.0035 * height + 0.06 * (height.bit_count() - 1)) * (0.6 if coding.slice == 128 else 1)
    partial_bytes = 4 * splits * M * blocks * BLOCK_OUTPUTS
    return waves * (3 + ceil_div(K, 128 * splits) * per_128) + (splits > 1) * (2 + partial_bytes / 1.6e6)


@functools.lru_cache(maxsize=4096)
def many_rows_tile(
    card: Card, M: int, blocks: int, K: int, coding: Coding, matrices: int = 0
) -> tuple[ManyRowsTile, int]:
    """The tile, and the number of splits of K. `blocks` counts those along one matrix's outputs."""
    blocks, most_splits = (blocks * matrices, 1) if matrices else (blocks, min(max(K // 512, 1), 8))
    if card.has_wgmma and M > 64:
        choices = itertools.product((128, 160, 192, 256), range(1, most_splits + 1))
        (height, splits), residents = min(choices, key=lambda each: _microseconds(card, M, blocks, K, coding, *each)), 1
    else:
        height, residents = min(max(power_of_two(M), 16), 64), 2 if card.has_wgmma else 1
        splits = max(min(2 * card.multiprocessors // (blocks * ceil_div(M, height)), most_splits), 1)
    widths = (1,) if not card.has_wgmma else (4, 2, 1) if height <= 32 else (2, 1)
    tiles = (ManyRowsTile.of(card, coding, height, slices, residents) for slices in widths)
    return next(tile for tile in tiles if tile.stages >= 3), splits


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
