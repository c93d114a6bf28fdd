"""`y = x @ C.T + bias` for 1 to 8 rows of `x`, from the tiled layout. Bound by the bytes of `C`; needs sm_80.

A block owns a few strips of 16 outputs, and its warps share out K. Weights are operand A of the tensor-core multiply,
straight from global memory. Three things keep the arithmetic well under the time that the bytes take:

- A code is never converted. Alone in the low byte of a 16-bit float it *is* a subnormal number, `code * unit`, which
  tensor cores multiply exactly. So one AND decodes two weights, and the unit is undone at the end. bfloat16's unit is
  2**-133, so those inputs are first lifted by `LIFT`; a magnitude of 2**48 or more then gives a non-finite result.
- Zero points are taken out per group, not per weight: `sum((code - zero) * x) = sum(code * x) - zero * sum(x)`.
- Operand B has 8 columns however few the rows. The spare ones hold further spans of the same input, so that one set of
  loads serves up to 8 spans, and each thread scales only the sums of its own columns.

Tensors have a leading axis of warps. Column `c` of B is span `c // rows` of row `c % rows`. `F` is a `Shape`, and `T`
a `FewRowsTile`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

LIFT = gl.constexpr(2.0**80)


@gluon.jit
def ptx(text: gl.constexpr) -> None:
    gl.inline_asm_elementwise(text + "; // $0", "=r", [], dtype=gl.int32, is_pure=False, pack=1)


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
def _words_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 4], [1, 8, 4], [warps, 1, 1], [2, 1, 0])


@gluon.constexpr_function
def _product_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _sums_layout(warps: int) -> gl.DistributedLinearLayout:
    """A product as `[warp, column, output]`, where a thread's two outputs are neighbours in memory."""
    lanes = [[0, 2, 0], [0, 4, 0], [0, 0, 2], [0, 0, 4], [0, 0, 8]]
    by_warp = [[1 << bit, 0, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout([[0, 0, 1], [0, 1, 0]], lanes, by_warp, [], [warps, 8, 16])


@gluon.jit
def _by_column(product: gl.tensor) -> gl.tensor:
    """Renames a product's axes to `_sums_layout`: its rows `i` and `i + 8` are outputs `2i` and `2i + 1`."""
    WARPS: gl.constexpr = product.shape[0]
    renamed = gl.reshape(gl.permute(gl.reshape(product, (WARPS, 2, 8, 8)), (0, 3, 2, 1)), (WARPS, 8, 16))
    return gl.convert_layout(renamed, _sums_layout(WARPS), assert_trivial=True)


@gluon.jit
def _halves(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], dtype=(dtype.value, dtype.value), is_pure=True, pack=1
    )
    return gl.join(low, high)


@gluon.jit
def _multiply(even: gl.tensor, odd: gl.tensor, pieces: gl.tuple, total: gl.tensor) -> gl.tensor:
    """Adds 32 columns' product. `even` and `odd` are the bit patterns `[warp, 8, 16]` of those outputs' weights."""
    both = gl.permute(gl.join(_halves(even, pieces[0].dtype), _halves(odd, pieces[0].dtype)), (0, 4, 1, 2, 3))
    A: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 8)
    weights = gl.convert_layout(gl.reshape(both, (even.shape[0], 16, 32)), A, assert_trivial=True)
    for i in gl.static_range(len(pieces)):
        total = mma_v2(weights, pieces[i], total)
    return total


@gluon.jit
def _decode(words: gl.tensor, eight: gl.constexpr, BITS: gl.constexpr) -> gl.tuple:
    """Eight columns of each cell as subnormals, for even and odd outputs. Odd 4-bit ones are 16 times too large."""
    if BITS == 4:
        words >>= 8 * eight
        return words & 0x000F000F, words & 0x00F000F0
    else:
        return words & 0x00FF00FF, (words >> 8) & 0x00FF00FF


@gluon.jit
def _fetch(strips: gl.tuple, step: gl.tensor, RAGGED: gl.constexpr, F: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """One step of each strip: its tiles of codes, and the scale and zero point of each column's span."""
    L: gl.constexpr = _words_layout(T.warps)
    S: gl.constexpr = _sums_layout(T.warps)
    COUNT: gl.constexpr = T.spans * T.span // F.tile
    tile = (step * T.warps + axis(T.warps, 0, L)) * COUNT
    word = tile * 128 + axis(8, 1, L) * 16 + axis(16, 2, L)
    group = ((step * T.warps + axis(T.warps, 0, S)) * T.spans + axis(8, 1, S) // T.rows) * T.span // F.group
    if RAGGED:
        group = gl.minimum(group, F.groups - 1)
    entry = group * 16 + axis(16, 2, S)
    fetched = ()
    for s in gl.static_range(len(strips)):
        Codes, Scale, Zero = strips[s]
        tiles = ()
        for i in gl.static_range(COUNT):
            inside = tile + i < F.tiles if RAGGED else None
            tiles += (gl.load(Codes + word + i * 128, mask=inside, eviction_policy="evict_first"),)
        scale = gl.load(Scale + entry, eviction_policy="evict_first")
        fetched += ((tiles, scale, gl.load(Zero + entry, eviction_policy="evict_first")),)
    return fetched


@gluon.jit
def _pieces(x: gl.tensor) -> gl.tuple:
    """16-bit operands that add up to `x`, times `LIFT` unless it is float16."""
    if x.dtype == gl.float16:
        return (x,)
    elif x.dtype == gl.bfloat16:
        return (x * gl.full(x.shape, LIFT, gl.bfloat16, x.type.layout),)
    else:
        high = (x * LIFT).to(gl.bfloat16)
        return high, (x * LIFT - high.to(gl.float32)).to(gl.bfloat16)


@gluon.jit
def _inputs(
    X: gl.tensor, M: gl.tensor, step: gl.tensor, RAGGED: gl.constexpr, F: gl.constexpr, T: gl.constexpr
) -> gl.tuple:
    """One step's operands B, one for each 32 columns of a span."""
    B: gl.constexpr = gl.DotOperandLayout(1, _product_layout(T.warps), 8)
    WIDE: gl.constexpr = max(T.span, F.tile)
    column, k = axis(8, 2, B), axis(32, 1, B)
    span = column // T.rows
    k = k // 8 * (F.tile // 4) + k % 8  # each thread's eight columns lie in its own cell
    start = (step * T.warps + axis(T.warps, 0, B)) * (T.spans * T.span) + span * T.span // WIDE * WIDE
    X += gl.minimum(gl.program_id(1) * T.rows + column % T.rows, M - 1) * F.K
    operands = ()
    for i in gl.static_range(WIDE // 32):
        at = start + k + (i * 32 // F.tile * F.tile + i * 32 % F.tile // 4)
        if T.span < F.tile:  # Two spans share a tile, and each column sees only its own.
            x = gl.load(X + at, mask=(at < F.K) & (k // T.span == span % 2), other=0.0)
        elif RAGGED:
            x = gl.load(X + at, mask=at < F.K, other=0.0)
        else:
            x = gl.load(X + at)
        operands += (_pieces(x),)
    return operands


@gluon.jit
def _accumulate(totals: gl.tuple, fetched: gl.tuple, operands: gl.tuple, F: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    S: gl.constexpr = _sums_layout(T.warps)
    WIDE: gl.constexpr = max(T.span, F.tile)
    EIGHTS: gl.constexpr = F.tile // 32
    nothing = gl.zeros([T.warps, 16, 8], gl.float32, _product_layout(T.warps))
    code_128 = gl.full([T.warps, 8, 16], 0x00800080, gl.int32, _words_layout(T.warps))
    input_sums = nothing
    for i in gl.static_range(len(operands)):
        input_sums = _multiply(code_128, code_128, operands[i], input_sums)
    per_zero = _by_column(input_sums) * gl.where((axis(16, 2, S) % 2 == 1) & (F.bits == 4), -16 / 128, -1 / 128)
    owner = axis(8, 1, S) // T.rows * T.span // WIDE
    updated = ()
    for s in gl.static_range(len(fetched)):
        tiles, scale, zero = fetched[s]
        sums = _by_column(nothing)
        for j in gl.static_range(T.spans * T.span // WIDE):
            product = nothing
            for i in gl.static_range(len(operands)):
                even, odd = _decode(tiles[j * (WIDE // F.tile) + i // EIGHTS], i % EIGHTS, F.bits)
                product = _multiply(even, odd, operands[i], product)
            sums = gl.where((owner == j) | (j == 0), _by_column(product), sums)
        updated += (totals[s] + (sums + zero.to(gl.float32) * per_zero) * scale.to(gl.float32),)
    return updated


@gluon.jit
def _stack(tensors: gl.tuple, first: gl.constexpr, stride: gl.constexpr) -> gl.tensor:
    """Every `stride`th tensor from `first`, joined on new last axes, in order."""
    if stride == len(tensors):
        return tensors[first]
    else:
        return gl.join(_stack(tensors, first, 2 * stride), _stack(tensors, first + stride, 2 * stride))


@gluon.jit(do_not_specialize=["M"])
def few_rows_kernel(
    X: gl.tensor, Codes: gl.tensor, Scale: gl.tensor, Zero: gl.tensor, Bias: gl.tensor, Y: gl.tensor, M: gl.int32,
    N: gl.constexpr, F: gl.constexpr, T: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    STEP: gl.constexpr = T.warps * T.spans * T.span
    STEPS: gl.constexpr = (F.K + STEP - 1) // STEP
    if CHAINED:
        ptx("griddepcontrol.launch_dependents")
    first = gl.program_id(0) * T.strips
    strips, totals, fetched = (), (), ()
    for s in gl.static_range(T.strips):
        strip = gl.minimum(first + s, (N - 1) // 16).to(gl.int64)
        strips += ((Codes + strip * (F.tiles * 128), Scale + strip * (F.groups * 16), Zero + strip * (F.groups * 16)),)
        totals += (gl.zeros([T.warps, 8, 16], gl.float32, _sums_layout(T.warps)),)
    for step in gl.static_range(max(T.depth, 1)):
        fetched += (_fetch(strips, step, (step + 1) * STEP > F.K, F, T),)
    if CHAINED:
        ptx("griddepcontrol.wait")  # Everything above ran under the kernel before this one.

    if T.depth == 0:
        current = fetched[0]
        for turn in range(STEPS):
            totals = _accumulate(totals, current, _inputs(X, M, turn, F.K % STEP != 0, F, T), F, T)
            if turn + 1 < STEPS:
                current = _fetch(strips, turn + 1, F.K % STEP != 0, F, T)
    else:
        for step in gl.static_range(STEPS):
            totals = _accumulate(totals, fetched[step], _inputs(X, M, step, (step + 1) * STEP > F.K, F, T), F, T)
            if step + T.depth < STEPS:
                fetched += (_fetch(strips, step + T.depth, (step + T.depth + 1) * STEP > F.K, F, T),)

    total = gl.permute(gl.reshape(_stack(totals, 0, 1), (T.warps, 8, 16, T.strips)), (0, 1, 3, 2))
    y = gl.sum(gl.reshape(total, (T.warps * T.spans, T.rows, T.strips * 16)), 0)
    m = gl.program_id(1) * T.rows + gl.arange(0, T.rows, layout=gl.SliceLayout(1, y.type.layout))[:, None]
    n = first * 16 + gl.arange(0, T.strips * 16, layout=gl.SliceLayout(0, y.type.layout))[None, :]
    UNDO: gl.constexpr = 2.0**24 if X.dtype.element_ty == gl.float16 else 2.0**133 / LIFT
    y *= gl.where((n % 2 == 1) & (F.bits == 4), UNDO / 16, UNDO)
    if Bias is not None:
        y += gl.load(Bias + n, mask=n < N).to(gl.float32)
    gl.store(Y + m * N + n, y, mask=(m < M) & (n < N))
