"""The many-rows kernel's ring of stages in shared memory, and the copies that fill it.

A stage holds one *step* along K: some *slices*, each 128 bytes of every input row with the codes that meet them, and
the scales and zero points of each *run* of columns that share a group.
`F` is a `Coding` and `T` a `ManyRowsTile`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qcompile.kernels import tiles

OUTPUTS = gl.constexpr(tiles.BLOCK_OUTPUTS)

# Triton 3.6 has only the long names, and 3.9 only the short ones.
copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
bulk_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.constexpr_function
def rows_layout(columns: int, each: int, warps: int) -> gl.BlockedLayout:
    """For a matrix in memory. A thread takes `each` neighbouring columns."""
    lanes = min(columns // each, 32)
    return gl.BlockedLayout([1, each], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def indices(like: gl.tensor) -> gl.tuple:
    L: gl.constexpr = like.type.layout
    rows = gl.arange(0, like.shape[0], layout=gl.SliceLayout(1, L))
    return rows[:, None], gl.arange(0, like.shape[1], layout=gl.SliceLayout(0, L))[None, :]


@gluon.jit
def buffers(COUNT: gl.constexpr, DTYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Apart, since Triton puts a barrier between two writes to one buffer, or two waits on it."""
    made = ()
    for _ in gl.static_range(COUNT):
        made += (gl.allocate_shared_memory(DTYPE, SHAPE, LAYOUT),)
    return made


@gluon.constexpr_function
def _plane_width(stored: int, count: int, plane: int) -> int:
    """The words that a pair of outputs has in a plane of `count` tiles."""
    return count * (16 if stored >= 4 else 8 >> plane)


@gluon.jit
def _plane_buffers(WORDS: gl.constexpr, F: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    PHASES: gl.constexpr = 1 if F.decodes else min(WORDS // 4, 8)  # Threads that take whole cells share no bank.
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(4, max(32 // WORDS, 1), PHASES, [1, 0])
    return buffers(T.slices, gl.int32, [T.stages, OUTPUTS // 2, WORDS], SWIZZLED)


@gluon.jit
def allocate(Scale: gl.tensor, Zero: gl.tensor, DTYPE: gl.constexpr, F: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """Codes by plane and then slice, scales and zero points by run, inputs by part and then slice, and any table."""
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    INPUTS: gl.constexpr = gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth)
    inputs = buffers(T.slices, DTYPE, [T.stages, T.rows, F.slice], INPUTS)
    if T.tail:
        inputs += buffers(T.slices, DTYPE, [T.stages, T.tail, F.slice], INPUTS)
    codes = ()
    for p in gl.static_range(1 + (F.stored == 3)):
        codes += _plane_buffers(_plane_width(F.stored, F.slice // F.tile, p), F, T)
    scales = buffers(T.runs, Scale.dtype.element_ty, [T.stages, OUTPUTS], FLAT)
    zeros = buffers(0 if F.has_table else T.runs, Zero.dtype.element_ty, [T.stages, OUTPUTS], FLAT)
    return codes, scales, zeros, inputs, Zero


@gluon.jit
def by_output(sides: gl.tuple, n: gl.tensor, first: gl.tensor) -> gl.tuple:
    """For a block's outputs `n`: the pointer of the side that each belongs to, and its row in that weight."""
    WIDTH: gl.constexpr = OUTPUTS // len(sides)
    return sides[0] if len(sides) == 1 else gl.where(n // WIDTH == 0, sides[0], sides[1]), first + n % WIDTH


@gluon.jit
def _strips(sides: gl.tuple, n: gl.tensor, size: gl.tensor, place: gl.tuple) -> gl.tensor:
    """The start of each output's strip of `size` entries. Strips past a weight's end repeat its last."""
    Start, row = by_output(sides, n, place[0])
    return Start + gl.minimum(row // 16, (place[1] - 1) // 16).to(gl.int64) * size


@gluon.jit
def _entries(sides: gl.tuple, groups: gl.tensor, place: gl.tuple) -> gl.tensor:
    EACH: gl.constexpr = 128 // sides[0].dtype.element_ty.primitive_bitwidth
    n = gl.arange(0, OUTPUTS, layout=gl.BlockedLayout([EACH], [32], [gl.num_warps()], [0]))
    return gl.multiple_of(gl.max_contiguous(_strips(sides, n, groups * 16, place) + n % 16, [16]), [16])


@gluon.jit
def _plane(sides: gl.tuple, place: gl.tuple, K: gl.tensor, WORDS: gl.constexpr, START: gl.constexpr,
           F: gl.constexpr) -> gl.tensor:  # fmt: skip
    pair, word = indices(gl.zeros([OUTPUTS // 2, WORDS], gl.int32, rows_layout(WORDS, 4, gl.num_warps())))
    Codes = _strips(sides, pair // 8 * 16, gl.cdiv(K, F.tile) * (32 * min(F.stored, 4)), place)
    Codes += START + word // 16 * 128 + pair % 8 * min(WORDS, 16) + word % 16
    return gl.multiple_of(gl.max_contiguous(Codes, [1, 4]), [16, 16])


@gluon.jit
def sources(weights: gl.tuple, place: gl.tuple, K: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """Pointers to a block's first slice of codes and first group. `place` is its first row, and the weights' N."""
    groups, planes = gl.cdiv(K, max(F.group, 1)), ()
    for p in gl.static_range(1 + (F.stored == 3)):
        planes += (_plane(weights[0], place, K, _plane_width(F.stored, F.slice // F.tile, p), 64 * p, F),)
    return (
        planes,
        _entries(weights[1], groups, place),
        weights[2] if F.has_table else _entries(weights[2], groups, place),
    )


@gluon.jit
def fetch_weights(ring: gl.tuple, stage: gl.tensor, source: gl.tuple, k: gl.tensor, K: gl.tensor, F: gl.constexpr,
                  T: gl.constexpr) -> None:  # fmt: skip
    """Starts the copies of the step from column `k`. Columns from `K` on become zeros."""
    planes, Scale, Zero = source
    for i in gl.static_range(len(ring[0])):
        start, Codes = k + i % T.slices * F.slice, planes[i // T.slices]
        inside = start + indices(Codes)[1] // 16 * F.tile < K
        copy(ring[0][i].index(stage), Codes + start // F.tile * (32 * min(F.stored, 4)), inside, cache_modifier=".cg")
    for r in gl.static_range(T.runs):
        start = k + r * (T.slices * F.slice // T.runs)
        copy(ring[1][r].index(stage), Scale + start // F.group * 16, start < K)
        if not F.has_table:
            copy(ring[2][r].index(stage), Zero + start // F.group * 16, start < K)


@gluon.jit
def fetch_inputs(ring: gl.tuple, stage: gl.tensor, X: gl.tensor, rows: gl.tensor, stride: gl.tensor, k: gl.tensor,
                 K: gl.tensor, F: gl.constexpr, T: gl.constexpr) -> None:  # fmt: skip
    """The same for `rows` inputs, the last repeated as padding."""
    m, column = indices(gl.zeros([T.rows, F.slice], gl.int32, rows_layout(F.slice, F.slice // 8, gl.num_warps())))
    for s in gl.static_range(T.slices):
        at = k + s * F.slice + column
        copy(ring[3][s].index(stage), X + gl.minimum(m, rows - 1) * stride + at, at < K)


@gluon.jit
def fetch_inputs_in_bulk(ring: gl.tuple, stage: gl.tensor, parts: gl.tuple, first_row: gl.tensor, k: gl.tensor,
                         arrived: gl.shared_memory_descriptor, F: gl.constexpr, T: gl.constexpr) -> None:  # fmt: skip
    """The same by TMA, with a descriptor for each part of the rows."""
    mbarrier.expect(arrived, T.slices * (T.rows + T.tail) * 128)
    for i in gl.static_range(len(ring[3])):
        corner = [first_row + i // T.slices * T.rows, k + i % T.slices * F.slice]
        bulk_copy(parts[i // T.slices], corner, arrived, ring[3][i].index(stage))
