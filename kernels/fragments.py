"""Tiles of codes as tensor-core operands, in registers. Tensors have a leading axis of warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from qcompile.kernels.words import terms_of


@gluon.jit
def axis(size: gl.constexpr, dim: gl.constexpr, L: gl.constexpr) -> gl.tensor:
    """`arange(size)` along one axis of a rank-3 tensor in layout `L`."""
    if dim == 0:
        return gl.arange(0, size, layout=gl.SliceLayout(1, gl.SliceLayout(2, L)))[:, None][:, :, None]
    elif dim == 1:
        return gl.arange(0, size, layout=gl.SliceLayout(0, gl.SliceLayout(2, L)))[None, :][:, :, None]
    else:
        return gl.arange(0, size, layout=gl.SliceLayout(0, gl.SliceLayout(1, L)))[None, :][:, None, :]


@gluon.constexpr_function
def _repeated_layout(warps: int) -> gl.SliceLayout:
    return gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0]))


@gluon.jit
def in_each_warp(size: gl.constexpr) -> gl.tensor:
    """`arange(size)`, whose reductions need no barrier."""
    return gl.arange(0, size, layout=_repeated_layout(gl.num_warps()))


@gluon.jit
def stack(tensors: gl.tuple, first: gl.constexpr, stride: gl.constexpr) -> gl.tensor:
    """Every `stride`th tensor from `first`, joined on new last axes, in order."""
    if stride == len(tensors):
        return tensors[first]
    else:
        return gl.join(stack(tensors, first, 2 * stride), stack(tensors, first + stride, 2 * stride))


@gluon.constexpr_function
def words_layout(warps: int, each: int = 4) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, each], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def product_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def sums_layout(warps: int) -> gl.DistributedLinearLayout:
    """A product as `[warp, column, output]`, where a thread's two outputs are neighbours in memory."""
    lanes = [[0, 2, 0], [0, 4, 0], [0, 0, 2], [0, 0, 4], [0, 0, 8]]
    by_warp = [[1 << bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout([[0, 0, 1], [0, 1, 0]], lanes, by_warp, [], [warps, 8, 16])


@gluon.jit
def by_column(product: gl.tensor) -> gl.tensor:
    """Renames a product's axes to `sums_layout`: its rows `i` and `i + 8` are outputs `2i` and `2i + 1`."""
    WARPS: gl.constexpr = product.shape[0]
    renamed = gl.reshape(gl.permute(gl.reshape(product, (WARPS, 2, 8, 8)), (0, 3, 2, 1)), (WARPS, 8, 16))
    return gl.convert_layout(renamed, sums_layout(WARPS), assert_trivial=True)


@gluon.jit
def _halves(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], dtype=(dtype.value, dtype.value), is_pure=True, pack=1
    )
    return gl.join(low, high)


@gluon.jit
def multiply(even: gl.tensor, odd: gl.tensor, pieces: gl.tuple, total: gl.tensor) -> gl.tensor:
    """Adds 32 columns' product. `even` and `odd` are the bit patterns `[warp, 8, 16]` of those outputs' weights."""
    both = gl.permute(gl.join(_halves(even, pieces[0].dtype), _halves(odd, pieces[0].dtype)), (0, 4, 1, 2, 3))
    A: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 8)
    weights = gl.convert_layout(gl.reshape(both, (even.shape[0], 16, 32)), A, assert_trivial=True)
    for i in gl.static_range(len(pieces)):
        total = mma_v2(weights, pieces[i], total)
    return total


@gluon.jit
def plane_words(step: gl.tensor, COUNT: gl.constexpr, EACH: gl.constexpr, WARPS: gl.constexpr,
                SIZE: gl.constexpr) -> gl.tuple:  # fmt: skip
    """The first of each warp's `COUNT` tiles in a step, and its words in a plane that has `EACH` for a cell."""
    L: gl.constexpr = words_layout(WARPS, EACH)
    tile = (step * WARPS + axis(WARPS, 0, L)) * COUNT
    return tile, tile * SIZE + axis(8, 1, L) * (4 * EACH) + axis(4 * EACH, 2, L)


@gluon.jit
def of_neighbour(words: gl.tensor, DISTANCE: gl.constexpr) -> gl.tensor:
    """For each cell, the word of the cell whose index differs in that bit."""
    return gl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,r", [words, DISTANCE], gl.int32, True, 1
    )


@gluon.jit
def _apart(plane: gl.tensor) -> gl.tuple:
    """Each of a cell's words, as `[warp, 8, 4]`."""
    WARPS: gl.constexpr = plane.shape[0]
    if plane.shape[2] == 4:
        return (gl.convert_layout(plane, words_layout(WARPS, 1), assert_trivial=True),)
    else:
        halves = gl.split(gl.permute(gl.reshape(plane, (WARPS, 8, 4, 2, plane.shape[2] // 8)), (0, 1, 2, 4, 3)))
        first = _apart(gl.reshape(halves[0], (WARPS, 8, plane.shape[2] // 2)))
        return first + _apart(gl.reshape(halves[1], (WARPS, 8, plane.shape[2] // 2)))


@gluon.jit
def cell_terms(planes: gl.tuple, Table: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """The terms of each thread's cell."""
    cell = ()
    for p in gl.static_range(len(planes)):
        cell += _apart(planes[p])
    return terms_of(cell, (of_neighbour(cell[0], 1), of_neighbour(cell[1], 1)), Table, F)


@gluon.jit
def tile_terms(planes: gl.tuple, Table: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """A tile's words `[warp, 8, 16]`, for each term."""
    WARPS: gl.constexpr = planes[0].shape[0]
    if F.decodes:
        terms, tiles = cell_terms(planes, Table, F), ()
        for t in gl.static_range(len(terms)):
            words = gl.reshape(stack(terms[t], 0, 1), (WARPS, 8, 16))
            tiles += (gl.convert_layout(words, words_layout(WARPS), assert_trivial=True),)
        return tiles
    else:
        return planes


@gluon.jit
def decode(words: gl.tensor, eight: gl.constexpr, BITS: gl.constexpr) -> gl.tuple:
    """Eight columns of each cell as subnormals, for even and odd outputs. Odd 4-bit ones are 16 times too large."""
    if BITS == 4:
        words >>= 8 * eight
        return words & 0x000F000F, words & 0x00F000F0
    else:
        return words & 0x00FF00FF, (words >> 8) & 0x00FF00FF


@gluon.jit
def add_squares(x: gl.tensor, total: gl.tensor) -> gl.tensor:
    """Multiplies an operand B by itself, which adds each column's sum of squares to the diagonal."""
    twice = gl.reshape(gl.permute(gl.join(x, x), (0, 3, 2, 1)), (x.shape[0], 16, 32))
    return mma_v2(gl.convert_layout(twice, gl.DotOperandLayout(0, total.type.layout, 8), assert_trivial=True), x, total)


@gluon.jit
def diagonal(product: gl.tensor) -> gl.tensor:
    """Each column's entry on the diagonal, for all of that column's outputs, in `sums_layout`."""
    S: gl.constexpr = sums_layout(product.shape[0])
    sums = by_column(product)
    own = gl.sum(gl.where(axis(16, 2, S) == 2 * axis(8, 1, S), sums, 0.0), 2)
    return own[:, :, None] + gl.zeros_like(sums)


@gluon.jit
def issue_loads() -> None:
    """Sends the loads above ahead of those below. The compiler would put them off until their first use."""
    gl.inline_asm_elementwise("bar.sync 0; // $0", "=r", [], dtype=gl.int32, is_pure=False, pack=1)
