"""`epilogue(norm(x) * columns @ C.T + bias)` for 1 to 16 rows and up to four `C`. Bound by their bytes; needs sm_80.

A block owns a few strips of 16 outputs, and its warps share out K. Weights are operand A of the tensor-core multiply,
straight from global memory. Four things keep the arithmetic well under the time that the bytes take:

- A code is never converted. Alone in the low byte of a 16-bit float it *is* a subnormal number, `code * unit`, which
  tensor cores multiply exactly. So one AND decodes two weights, and the unit is undone at the end. bfloat16's unit is
  2**-133, so those inputs are first lifted by `LIFT`; a magnitude of 2**48 or more then gives a non-finite result.
- Zero points are taken out per group, not per weight: `sum((code - zero) * x) = sum(code * x) - zero * sum(x)`.
- Operand B has 8 columns however few the rows. The spare ones hold further spans of the same input, so that one set of
  loads serves up to 8 spans, and each thread scales only the sums of its own columns.
- An RMS norm's factor is the same along a row, so it is applied late, to the outputs. That needs bfloat16's range. Any
  other norm reads its one row twice.

With a stack, a block has one row and reads that row's matrix.

Column `c` of B is span `c // rows` of row `c % rows`. `F` is a `Shape`, `T` a `FewRowsTile`, and `J` a `Job`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from qcompile.kernels import chain, stacks, tables
from qcompile.kernels.elementwise import activate, amplify, statistics
from qcompile.kernels.fragments import (
    add_squares,
    axis,
    by_column,
    decode,
    diagonal,
    in_each_warp,
    issue_loads,
    multiply,
    plane_words,
    product_layout,
    stack,
    sums_layout,
    tile_terms,
    words_layout,
)

LIFT = gl.constexpr(2.0**80)


@gluon.jit
def _fetch(strips: gl.tuple, step: gl.tensor, RAGGED: gl.constexpr, F: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """One step of each strip: its tiles of codes, and the scale and zero point (or the table) of each column's span."""
    S: gl.constexpr = sums_layout(T.warps)
    COUNT: gl.constexpr = T.spans * T.span // F.tile
    SIZE: gl.constexpr = 32 * min(F.stored, 4)
    places = (plane_words(step, COUNT, 4 if F.stored >= 4 else 2, T.warps, SIZE),)
    if F.stored == 3:
        places += (plane_words(step, COUNT, 1, T.warps, SIZE),)
    group = ((step * T.warps + axis(T.warps, 0, S)) * T.spans + axis(8, 1, S) // T.rows) * T.span // F.group
    if RAGGED:
        group = gl.minimum(group, F.groups - 1)
    entry = group * 16 + axis(16, 2, S)
    fetched = ()
    for s in gl.static_range(len(strips)):
        Codes, Scale, Zero = strips[s]
        tiles = ()
        for i in gl.static_range(COUNT):
            planes = ()
            for p in gl.static_range(len(places)):
                tile, word = places[p]
                inside = tile + i < F.tiles if RAGGED else None
                planes += (gl.load(Codes + word + (i * SIZE + p * 64), mask=inside, eviction_policy="evict_first"),)
            tiles += (planes,)
        scale = gl.load(Scale + entry, eviction_policy="evict_first")
        fetched += ((tiles, scale, Zero if F.has_table else gl.load(Zero + entry, eviction_policy="evict_first")),)
    return fetched


@gluon.jit
def _pieces(x: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """16-bit operands that add up to `x`, times `LIFT` where they meet bfloat16's subnormals."""
    if x.dtype != gl.float16 and F.family != "table":
        x *= gl.full(x.shape, LIFT, x.dtype, x.type.layout)
    if x.dtype == gl.float32:
        high = x.to(gl.bfloat16)
        return high, (x - high.to(gl.float32)).to(gl.bfloat16)
    else:
        return (x,)


@gluon.jit
def _inputs(
    source: gl.tuple, squares: gl.tensor, step: gl.tensor, RAGGED: gl.constexpr, F: gl.constexpr, T: gl.constexpr,
    J: gl.constexpr, Gain: gl.tensor, Shift: gl.tensor, Columns: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """One step's operands B, one for each 32 columns of a span, and the running sums of squares."""
    X, first_row, M, mean, factor = source
    B: gl.constexpr = gl.DotOperandLayout(1, product_layout(T.warps), 8)
    WIDE: gl.constexpr = max(T.span, F.tile)
    column, k = axis(8, 2, B), axis(32, 1, B)
    span = column // T.rows
    k = k // 8 * (F.tile // 4) + k % 8  # each thread's eight columns lie in its own cell
    start = (step * T.warps + axis(T.warps, 0, B)) * (T.spans * T.span) + span * T.span // WIDE * WIDE
    X += gl.minimum(first_row + column % T.rows, M - 1) * F.K
    operands = ()
    for i in gl.static_range(WIDE // 32):
        at = start + k + (i * 32 // F.tile * F.tile + i * 32 % F.tile // 4)
        inside = at < F.K if RAGGED else gl.full(at.shape, True, gl.int1, B)
        if T.span < F.tile:  # Spans share a tile, and each column sees only its own.
            inside &= k // T.span == span % (F.tile // T.span)
        x = gl.load(X + at, mask=inside, other=0.0)
        if J.late_norm:
            squares = add_squares(x, squares)
            if Gain is not None:
                gain = gl.load(Gain + at, mask=inside, other=0.0)
                x = x * gain + x if J.plus_one else x * gain
        elif J.norm is not None:
            normed = amplify((x.to(gl.float32) - mean) * factor, Gain, Shift, Columns, at, inside, J.plus_one)
            x = gl.where(inside, normed, 0.0).to(x.dtype)
        if Columns is not None and (J.late_norm or J.norm is None):
            columns = gl.load(Columns + at, mask=inside, other=0.0)
            x = x * columns if columns.dtype == x.dtype else (x.to(gl.float32) * columns.to(gl.float32)).to(x.dtype)
        operands += (_pieces(x, F),)
    return operands, squares


@gluon.jit
def _span_sums(tiles: gl.tuple, Table: gl.tensor, operands: gl.tuple, nothing: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """Some tiles' product with the operands, for each term."""
    EIGHTS: gl.constexpr = F.tile // 32
    decoded, sums = (), ()
    for i in gl.static_range(len(tiles)):
        decoded += (tile_terms(tiles[i], Table, F),)
    for t in gl.static_range(len(decoded[0])):
        product = nothing
        for i in gl.static_range(len(operands)):
            if F.family == "table":
                for piece in gl.static_range(len(operands[i])):
                    even, odd = tables.lookup(decoded[i // EIGHTS][t], i % EIGHTS, F, operands[i][0].dtype, piece)
                    product = multiply(even, odd, operands[i], product)
            else:
                even, odd = decode(decoded[i // EIGHTS][t], i % EIGHTS, F.bits)
                product = multiply(even, odd, operands[i], product)
        sums += (by_column(product),)
    return sums


@gluon.jit
def _accumulate(totals: gl.tuple, fetched: gl.tuple, operands: gl.tuple, F: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    S: gl.constexpr = sums_layout(T.warps)
    WIDE: gl.constexpr = max(T.span, F.tile)
    EACH: gl.constexpr = WIDE // F.tile
    nothing = gl.zeros([T.warps, 16, 8], gl.float32, product_layout(T.warps))
    code_128 = gl.full([T.warps, 8, 16], 0x00800080, gl.int32, words_layout(T.warps))
    input_sums = nothing
    for i in gl.static_range(len(operands)):
        input_sums = multiply(code_128, code_128, operands[i], input_sums)
    per_zero = by_column(input_sums) * gl.where((axis(16, 2, S) % 2 == 1) & (F.bits == 4), -16 / 128, -1 / 128)
    owner = axis(8, 1, S) // T.rows * T.span // WIDE
    updated = ()
    for s in gl.static_range(len(fetched)):
        tiles, scale, zero = fetched[s]
        first, second = by_column(nothing), by_column(nothing)
        for j in gl.static_range(T.spans * T.span // WIDE):
            sums = _span_sums(tiles[j * EACH : (j + 1) * EACH], zero, operands, nothing, F)
            first = gl.where((owner == j) | (j == 0), sums[0], first)
            if len(sums) == 2:
                second = gl.where((owner == j) | (j == 0), sums[1], second)
        if F.family == "affine":
            first += zero.to(gl.float32) * per_zero
        elif F.family == "sparse":
            first -= zero.to(gl.float32) * second
        elif F.family == "lattice":
            first = (first + F.residual * second + F.centre * per_zero) * 0.5
        updated += (totals[s] + first * scale.to(gl.float32),)
    return updated


@gluon.jit
def _step(
    totals: gl.tuple, squares: gl.tensor, fetched: gl.tuple, source: gl.tuple, step: gl.tensor, RAGGED: gl.constexpr,
    F: gl.constexpr, T: gl.constexpr, J: gl.constexpr, Gain: gl.tensor, Shift: gl.tensor, Columns: gl.tensor,
) -> gl.tuple:  # fmt: skip
    """Adds one step to the totals of each set of rows."""
    X, M, mean, factor = source
    updated = ()
    for i in gl.static_range(T.sets):
        rows = (X, (gl.program_id(1) * T.sets + i) * T.rows, M, mean, factor)
        operands, squares = _inputs(rows, squares, step, RAGGED, F, T, J, Gain, Shift, Columns)
        updated += (_accumulate(totals[i], fetched, operands, F, T),)
    return updated, squares


@gluon.constexpr_function
def _results_layout(results: int, warps: int) -> gl.BlockedLayout:
    """For `[terms, results]`. Each result's terms lie within one warp."""
    lanes = min(results // warps, 32)
    return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [1, warps], [1, 0])


@gluon.jit
def _share(strips: gl.tuple, T: gl.constexpr) -> gl.shared_memory_descriptor:
    """Puts some strips' totals in shared memory, as `[terms, rows * outputs]`."""
    total = gl.permute(gl.reshape(stack(strips, 0, 1), (T.warps, 8, 16, len(strips))), (0, 1, 3, 2))
    terms = gl.reshape(total, (T.warps * T.spans, T.rows * len(strips) * 16))
    return gl.allocate_shared_memory(gl.float32, terms.shape, gl.SwizzledSharedLayout(1, 1, 1, [1, 0]), terms)


@gluon.jit
def _own(options: gl.tuple, side: gl.constexpr, J: gl.constexpr) -> gl.tensor:
    """Of one option for each weight, the one that this block works on."""
    chosen = options[side]
    for i in gl.static_range(1, len(J.starts)):
        chosen = gl.where(gl.program_id(0) >= J.starts[i], options[i], chosen)
    return chosen


@gluon.jit(do_not_specialize=["M"])
def few_rows_kernel(
    X: gl.tensor, Codes: gl.tuple, Scales: gl.tuple, Zeros: gl.tuple, Biases: gl.tuple, Ys: gl.tuple, Gain: gl.tensor,
    Shift: gl.tensor, Columns: gl.tensor, Residual: gl.tensor, Choice: gl.tensor, eps: gl.float32, M: gl.int32,
    F: gl.constexpr, T: gl.constexpr, J: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    STEP: gl.constexpr = T.warps * T.spans * T.span
    STEPS: gl.constexpr = (F.K + STEP - 1) // STEP
    ROW: gl.constexpr = gl.BlockedLayout([8], [32], [T.warps], [0])
    EACH: gl.constexpr = T.strips // J.sides
    RESULTS: gl.constexpr = _results_layout(T.rows * T.sets * EACH * 16, T.warps)
    chain.release(CHAINED)
    N = _own(J.widths, 0, J)
    first = (gl.program_id(0) - _own(J.starts, 0, J)) * EACH
    strips, totals, fetched, above = (), (), (), 0
    if Choice is not None:
        chain.wait(CHAINED)
        matrix = stacks.matrix_of_row(Choice, gl.program_id(1), in_each_warp(J.slots), J)
        above = stacks.first_output(matrix, N) // 16
    for side in gl.static_range(J.sides):
        for s in gl.static_range(EACH):
            strip = (above + gl.minimum(first + s, (N - 1) // 16)).to(gl.int64)
            codes, entry = _own(Codes, side, J) + strip * (F.tiles * 32 * min(F.stored, 4)), strip * (F.groups * 16)
            zeros = Zeros[0] if F.has_table else _own(Zeros, side, J) + entry
            strips += ((codes, _own(Scales, side, J) + entry, zeros),)
            totals += (gl.zeros([T.warps, 8, 16], gl.float32, sums_layout(T.warps)),)
    for step in gl.static_range(max(T.depth, 1)):
        fetched += (_fetch(strips, step, (step + 1) * STEP > F.K, F, T),)
    result = gl.arange(0, T.rows * T.sets * EACH * 16, layout=gl.SliceLayout(0, RESULTS))
    m = (gl.program_id(1) * T.sets + result // (EACH * 16) % T.sets) * T.rows + result // (T.sets * EACH * 16)
    n = first * 16 + result % (EACH * 16)
    if CHAINED and Gain is not None:
        chain.prefetch(Gain, gl.where(gl.program_id(0) == 0, F.K, 0))
    if CHAINED and Columns is not None:
        chain.prefetch(Columns, gl.where(gl.program_id(0) == 0, F.K, 0))
    if CHAINED and F.family == "lattice":
        chain.prefetch(Zeros[0], gl.where(gl.program_id(0) == 0, 256, 0))
    chain.wait(CHAINED)

    biases = ()
    if Biases is not None:
        for side in gl.static_range(J.sides):
            biases += (gl.load(_own(Biases, side, J) + n, mask=n < N),)
    if Residual is not None:
        residual = gl.load(Residual + m * N + n, mask=(m < M) & (n < N))
    if Biases is not None or Residual is not None:
        issue_loads()
    mean, factor = 0.0, 1.0
    if J.norm is not None and not J.late_norm:
        k = gl.arange(0, J.padded, layout=ROW)
        mean, factor = statistics(gl.load(X + k, mask=k < F.K, other=0.0).to(gl.float32), k < F.K, eps, F.K, J.norm)
    source, squares = (X, M, mean, factor), gl.zeros([T.warps, 16, 8], gl.float32, product_layout(T.warps))
    totals = (totals,) * T.sets
    if T.depth == 0:
        current = fetched[0]
        for turn in range(STEPS):
            totals, squares = _step(
                totals, squares, current, source, turn, F.K % STEP != 0, F, T, J, Gain, Shift, Columns
            )
            if turn + 1 < STEPS:
                current = _fetch(strips, turn + 1, F.K % STEP != 0, F, T)
    else:
        for step in gl.static_range(STEPS):
            totals, squares = _step(
                totals, squares, fetched[step], source, step, (step + 1) * STEP > F.K, F, T, J, Gain, Shift, Columns
            )
            if step + T.depth < STEPS:
                fetched += (_fetch(strips, step + T.depth, (step + T.depth + 1) * STEP > F.K, F, T),)

    UNDO: gl.constexpr = 2.0**24 if X.dtype.element_ty == gl.float16 else 2.0**133 / LIFT
    shared, sides = (), ()
    for side in gl.static_range(J.sides):
        own = ()
        for i in gl.static_range(T.sets):
            own += totals[i][side * EACH : (side + 1) * EACH]
        shared += (_share(own, T),)
    if J.late_norm:
        late = gl.rsqrt(gl.sum(_share((diagonal(squares),) * EACH, T).load(RESULTS), 0) / F.K + eps)
    for side in gl.static_range(J.sides):
        y = gl.sum(shared[side].load(RESULTS), 0)
        if F.family != "table":
            y *= gl.where((n % 2 == 1) & (F.bits == 4), UNDO / 16, UNDO)
        if J.late_norm:
            y *= late
        if Biases is not None:
            y += biases[side].to(gl.float32)
        sides += (y,)
    y = activate(sides[0], J.activation)
    if J.sides == 2:
        y *= sides[1]
    if Residual is not None:
        y += residual.to(gl.float32)
    gl.store(_own(Ys, 0, J) + m * N + n, y, mask=(m < M) & (n < N))
