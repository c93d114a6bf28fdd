"""`epilogue(x @ C.T + bias)` for many rows of `x` and up to four `C`, with 16-bit or 8-bit inputs. Needs sm_80.

A block computes its part of the transpose, so that weights are operand A, which tensor cores take from registers. Each
warp decodes its own strips, and all share the inputs. Both wait in a ring of stages in shared memory. On sm_90 the
inputs arrive by TMA, and the next weights are decoded while `wgmma` multiplies; other cards use `cp.async` and `mma`.

A *band* is one strip for each warp, and a *slice* is 128 bytes of each input row. With a gate, a block's two bands come
from the two weights. Where outputs are too few to fill the card, blocks split K, and `sum_splits_kernel` adds their
sums in a fixed order. `F` is a `Coding`, `T` a `ManyRowsTile`, and `J` a `Job`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from qcompile.kernels import chain, operands
from qcompile.kernels.elementwise import activate
from qcompile.kernels.fragments import issue_loads

# Triton 3.6 has only the long names, and 3.9 only the short ones.
copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
bulk_copy = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared

NEIGHBOURS = gl.constexpr(16)  # blocks of rows that run side by side, and so share weights and inputs through L2


@gluon.jit
def _own(options: gl.tuple, which: gl.tensor, band: gl.constexpr, J: gl.constexpr) -> gl.tensor:
    """Of one option for each weight, the one that a band of this block works on."""
    chosen = options[band % J.sides]
    for i in gl.static_range(1, len(options) // J.sides):
        chosen = gl.where(which == i, options[i], chosen)
    return chosen


@gluon.jit
def _locate(block: gl.tensor, widths: gl.tuple, WIDTH: gl.constexpr) -> gl.tuple:
    """Which output a block writes, that output's width, and the block's first column in it."""
    which, N = 0, widths[0]
    for i in gl.static_range(1, len(widths)):
        count = gl.cdiv(N, WIDTH)
        past = block >= count
        which, N, block = which + past.to(gl.int32), gl.where(past, widths[i], N), gl.where(past, block - count, block)
    return which, N, block * WIDTH


@gluon.jit
def _indices(like: gl.tensor) -> gl.tuple:
    L: gl.constexpr = like.type.layout
    rows = gl.arange(0, like.shape[0], layout=gl.SliceLayout(1, L))
    return rows[:, None], gl.arange(0, like.shape[1], layout=gl.SliceLayout(0, L))[None, :]


@gluon.constexpr_function
def _rows_layout(columns: int, each: int, warps: int) -> gl.BlockedLayout:
    """For a matrix in memory. A thread takes `each` neighbouring columns."""
    lanes = min(columns // each, 32)
    return gl.BlockedLayout([1, each], [32 // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit
def _finish(sums: gl.tuple, corner: gl.tuple, place: gl.tuple, Biases: gl.tuple, Ys: gl.tuple, Residual: gl.tensor,
            J: gl.constexpr, L: gl.constexpr) -> None:  # fmt: skip
    """Writes the outputs of one band, or of a gate's two, through layout `L`."""
    which, M, N = place
    n = corner[1] + _indices(sums[0])[1]
    sides = ()
    for side in gl.static_range(J.sides):
        y = sums[side]
        if Biases is not None:
            y += gl.load(_own(Biases, which, side, J) + n, mask=n < N).to(gl.float32)
        sides += (y,)
    y = activate(sides[0], J.activation)
    if J.sides == 2:
        y *= sides[1]
    y = gl.convert_layout(y.to(Ys[0].dtype.element_ty), L)
    m, n = _indices(y)
    m, n = corner[0] + m, corner[1] + n
    if Residual is not None:
        y += gl.load(Residual + m.to(gl.int64) * N + n, mask=(m < M) & (n < N))
    gl.store(_own(Ys, which, 0, J) + m.to(gl.int64) * N + n, y, mask=(m < M) & (n < N))


@gluon.jit
def _rings(COUNT: gl.constexpr, DTYPE: gl.constexpr, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Apart, since Triton puts a barrier between two writes to one buffer."""
    rings = ()
    for _ in gl.static_range(COUNT):
        rings += (gl.allocate_shared_memory(DTYPE, SHAPE, LAYOUT),)
    return rings


@gluon.jit
def _fetch_weights(bands: gl.tuple, ring: gl.tuple, stage: gl.tensor, k: gl.tensor, end: gl.tensor, F: gl.constexpr,
                   T: gl.constexpr) -> None:  # fmt: skip
    """Starts the copies of one step's codes, scales and zero points, from column `k`."""
    codes, scales, zeros = ring
    for b in gl.static_range(T.bands):
        Codes, Scale, Zero = bands[b]
        tile = _indices(Codes)[1] // 16
        for s in gl.static_range(T.slices):
            start = k + s * F.slice
            slot = codes[b * T.slices + s].index(stage)
            copy(slot, Codes + start // F.tile * 128, start + tile * F.tile < end, ".cg", "evict_first")
        for r in gl.static_range(T.runs):
            start = k + r * (T.slices * F.slice // T.runs)
            entry = start // F.group * 16
            copy(scales[b * T.runs + r].index(stage), Scale + entry, start < end)
            copy(zeros[b * T.runs + r].index(stage), Zero + entry, start < end)


@gluon.jit
def _fetch_inputs(X: gl.tensor, inputs: gl.tuple, arrived: gl.shared_memory_descriptor,
                  rows: gl.tuple, stage: gl.tensor, k: gl.tensor, end: gl.tensor, F: gl.constexpr,
                  T: gl.constexpr) -> None:  # fmt: skip
    """Starts the copy of one step's inputs, and closes the step's group of copies."""
    first, M, K = rows
    if T.hopper:
        hopper.mbarrier.expect(arrived.index(stage), T.slices * T.rows * 128, pred=k < end)
    for s in gl.static_range(T.slices):
        slot, start = inputs[s].index(stage), k + s * F.slice
        if T.hopper:
            bulk_copy(X, [first, start], arrived.index(stage), slot, pred=k < end)
        else:
            m, column = _indices(gl.zeros([T.rows, F.slice], gl.int32, _rows_layout(F.slice, F.slice // 8, T.warps)))
            Rows = X + first.to(gl.int64) * K + gl.minimum(m, M - 1 - first) * K
            copy(slot, Rows + start + column, start + column < K)
    async_copy.commit_group()


@gluon.jit
def _by_word(tables: gl.tuple, stage: gl.tensor, words: gl.tensor, piece: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """The scales or zero points of one slice of one band, for the even and the odd outputs."""
    WITHIN: gl.constexpr = max(T.runs // T.slices, 1)
    FIRST: gl.constexpr = piece * T.runs // T.slices
    even, odd = operands.by_side(tables[FIRST].index(stage).load(operands.outputs_layout(T.warps)))
    for r in gl.static_range(1, WITHIN):
        later = _indices(words)[1] // (words.shape[1] // WITHIN) == r
        sides = operands.by_side(tables[FIRST + r].index(stage).load(operands.outputs_layout(T.warps)))
        even, odd = gl.where(later, sides[0], even), gl.where(later, sides[1], odd)
    return even, odd


@gluon.jit
def _decode(ring: gl.tuple, stage: gl.tensor, piece: gl.constexpr, per_unit: gl.tuple, DTYPE: gl.constexpr,
            F: gl.constexpr, T: gl.constexpr) -> gl.tuple:  # fmt: skip
    words = ring[0][piece].index(stage).load(operands.pairs_layout(T.warps))
    if T.runs == 0:
        return operands.bytes_of(words, DTYPE)
    else:
        scales, zeros = _by_word(ring[1], stage, words, piece, T), _by_word(ring[2], stage, words, piece, T)
        if gl.int8 == DTYPE:
            return operands.widened(words, scales, zeros, per_unit)
        else:
            return operands.floats(words, scales, zeros, F, DTYPE)


@gluon.jit
def _entries(Table: gl.tensor, first: gl.tensor, last: gl.tensor, groups: gl.tensor, T: gl.constexpr) -> gl.tensor:
    EACH: gl.constexpr = 128 // Table.dtype.element_ty.primitive_bitwidth
    n = gl.arange(0, 16 * T.warps, layout=gl.BlockedLayout([EACH], [32], [T.warps], [0]))
    return Table + gl.minimum(first + n // 16, last).to(gl.int64) * (groups * 16) + n % 16


@gluon.jit
def _band(weight: gl.tuple, first: gl.tensor, last: gl.tensor, K: gl.tensor, F: gl.constexpr,
          T: gl.constexpr) -> gl.tuple:  # fmt: skip
    """Pointers to the first slice and group of the strips from `first`. Those past the `last` repeat it."""
    WORDS: gl.constexpr = F.slice // F.tile * 16
    Codes, Scale, Zero = weight
    pair, word = _indices(gl.zeros([8 * T.warps, WORDS], gl.int32, _rows_layout(WORDS, 4, T.warps)))
    strip = gl.minimum(first + pair // 8, last).to(gl.int64)
    Codes += strip * (gl.cdiv(K, F.tile) * 128) + (word // 16 * 128 + pair % 8 * 16 + word % 16)
    groups = gl.cdiv(K, max(F.group, 1))
    return Codes, _entries(Scale, first, last, groups, T), _entries(Zero, first, last, groups, T)


@gluon.constexpr_function
def _product_layout(hopper: bool, warps: int, rows: int, columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3 if hopper else 2, 0], [warps, 1], [16, rows, columns] if hopper else [16, 8])


@gluon.jit(do_not_specialize=["M"])
def many_rows_kernel(
    Codes: gl.tuple, Scales: gl.tuple, Zeros: gl.tuple, Units: gl.tuple, X: gl.tensor, InputUnit: gl.tensor,
    Partials: gl.tensor, Biases: gl.tuple, Ys: gl.tuple, Residual: gl.tensor, widths: gl.tuple, M: gl.int32,
    K: gl.int32, stride: gl.int32, J: gl.constexpr, F: gl.constexpr, T: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = X.dtype if T.hopper else X.dtype.element_ty
    BAND: gl.constexpr = 16 * T.warps
    STEP: gl.constexpr = T.slices * F.slice
    WORDS: gl.constexpr = F.slice // F.tile * 16
    PRODUCT: gl.constexpr = _product_layout(T.hopper, T.warps, T.rows, F.slice // 4)
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    chain.release(CHAINED)
    row_blocks = gl.cdiv(M, T.rows)
    blocks = gl.num_programs(0) // row_blocks
    first_row, within = gl.program_id(0) // (NEIGHBOURS * blocks) * NEIGHBOURS, gl.program_id(0) % (NEIGHBOURS * blocks)
    side_by_side = gl.minimum(row_blocks - first_row, NEIGHBOURS)
    first_row, block = (first_row + within % side_by_side) * T.rows, within // side_by_side
    which, N, first = _locate(block, widths, BAND * T.bands // J.sides)
    begin = gl.program_id(1) * gl.cdiv(K, STEP) // gl.num_programs(1) * STEP
    end = gl.minimum((gl.program_id(1) + 1) * gl.cdiv(K, STEP) // gl.num_programs(1) * STEP, K)

    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(4, max(32 // WORDS, 1), min(WORDS // 4, 8), [1, 0])
    codes = _rings(T.bands * T.slices, gl.int32, [T.stages, BAND // 2, WORDS], SWIZZLED)
    scales = _rings(T.bands * T.runs, Scales[0].dtype.element_ty, [T.stages, BAND], FLAT)
    ring = codes, scales, _rings(T.bands * T.runs, Zeros[0].dtype.element_ty, [T.stages, BAND], FLAT)
    inputs = _rings(T.slices, DTYPE, [T.stages, T.rows, F.slice], gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth))
    arrived = gl.allocate_shared_memory(gl.int64, [T.stages, 1], hopper.mbarrier.MBarrierLayout())
    bands, per_units, totals = (), (), ()
    for b in gl.static_range(T.bands):
        weight = _own(Codes, which, b, J), _own(Scales, which, b, J), _own(Zeros, which, b, J)
        bands += (_band(weight, first // 16 + b // J.sides * T.warps, (N - 1) // 16, K, F, T),)
        totals += (gl.zeros([BAND, T.rows], gl.int32 if gl.int8 == DTYPE else gl.float32, PRODUCT),)
    for stage in gl.static_range(T.stages - 1):
        _fetch_weights(bands, ring, stage, begin + stage * STEP, end, F, T)
    for b in gl.static_range(T.bands):
        unit = gl.full([BAND], 1.0, gl.float32, operands.outputs_layout(T.warps))
        if Units is not None and T.runs > 0:
            n = first + b // J.sides * BAND + gl.arange(0, BAND, layout=unit.type.layout)
            unit = gl.load(_own(Units, which, b, J) + gl.minimum(n, N - 1))
        per_units += (operands.by_side(1 / unit),)
    if T.hopper:
        for stage in gl.static_range(T.stages):
            hopper.mbarrier.init(arrived.index(stage), 1)
        hopper.fence_async_shared()
    chain.wait(CHAINED)

    rows = (first_row, M, stride)
    for stage in gl.static_range(T.stages - 1):
        _fetch_inputs(X, inputs, arrived, rows, stage, begin + stage * STEP, end, F, T)
    gl.assume(begin < end)  # With a way round the loop, the assembler would wait after every wgmma.
    now, free, phase = 0, T.stages - 1, 0
    for k in range(begin, end, STEP):
        async_copy.wait_group(T.stages - 2)
        if T.hopper:
            hopper.mbarrier.wait(arrived.index(now), phase)
        for s in gl.static_range(T.slices):
            x = inputs[s].index(now).permute((1, 0))
            if not T.hopper:
                x = x.load(gl.DotOperandLayout(1, PRODUCT, F.slice // 32))
            updated = ()
            for b in gl.static_range(T.bands):
                registers = _decode(ring, now, b * T.slices + s, per_units[b], DTYPE, F, T)
                weights = operands.operand(registers, DTYPE, PRODUCT)
                if T.hopper:
                    started = hopper.warpgroup_mma(weights, x, totals[b], is_async=True)
                    updated += (hopper.warpgroup_mma_wait(1, deps=[started]),)  # ends the one before it
                else:
                    updated += (mma_v2(weights, x, totals[b]),)
                if s == 0 and b == 0:  # The last step has ended. Triton puts a barrier here, for the other warps.
                    _fetch_weights(bands, ring, free, k + (T.stages - 1) * STEP, end, F, T)
                    _fetch_inputs(X, inputs, arrived, rows, free, k + (T.stages - 1) * STEP, end, F, T)
            totals = updated
        wraps = now == T.stages - 1
        now, free, phase = gl.where(wraps, 0, now + 1), now, phase ^ wraps.to(gl.int32)

    sums = ()
    for b in gl.static_range(T.bands):
        total = hopper.warpgroup_mma_wait(0, deps=[totals[b]]) if T.hopper else totals[b]
        y = gl.reshape(gl.permute(gl.reshape(total, (T.warps, 2, 8, T.rows)), (3, 0, 2, 1)), (T.rows, BAND))
        y = y.to(gl.float32)
        if Units is not None:
            m, n = _indices(y)
            y *= gl.load(_own(Units, which, b, J) + gl.minimum(first + b // J.sides * BAND + n, N - 1))
            y *= gl.load(InputUnit + gl.minimum(first_row + m, M - 1))
        sums += (y,)
    async_copy.wait_group(0)
    if T.hopper:
        for stage in gl.static_range(T.stages):
            hopper.mbarrier.invalidate(arrived.index(stage))
    held = ring[0] + ring[1] + ring[2] + inputs
    for i in gl.static_range(len(held)):
        held[i]._keep_alive()
    if Partials is None:
        for b in gl.static_range(0, T.bands, J.sides):
            corner = first_row, first + b // J.sides * BAND
            _finish(
                sums[b : b + J.sides], corner, (which, M, N), Biases, Ys, Residual, J, _rows_layout(BAND, 8, T.warps)
            )
    else:
        m, n = _indices(sums[0])
        for b in gl.static_range(T.bands):
            Sums = Partials + ((block * T.bands + b) * gl.num_programs(1) + gl.program_id(1)) * M * BAND
            gl.store(Sums + (first_row + m) * BAND + n, sums[b], mask=first_row + m < M)


@gluon.jit(do_not_specialize=["M", "splits"])
def sum_splits_kernel(
    Partials: gl.tensor, Biases: gl.tuple, Ys: gl.tuple, Residual: gl.tensor, widths: gl.tuple, M: gl.int32,
    splits: gl.int32, J: gl.constexpr, BAND: gl.constexpr, EACH: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """A block finishes a few rows of one band. `Partials` is `[band, split, M, outputs of a band]`."""
    L: gl.constexpr = _rows_layout(BAND, 4, 4)
    AT_ONCE: gl.constexpr = 8
    chain.release(CHAINED)
    which, N, first = _locate(gl.program_id(0) // EACH, widths, EACH * BAND)
    first_row = gl.program_id(1) * (512 // BAND)
    nothing = gl.zeros([512 // BAND, BAND], gl.float32, L)
    m, n = _indices(nothing)
    chain.wait(CHAINED)
    sums = ()
    for side in gl.static_range(J.sides):
        Sums, total = Partials + ((gl.program_id(0) * J.sides + side) * splits * M + first_row + m) * BAND + n, nothing
        for split in range(0, splits, AT_ONCE):
            terms = ()
            for i in gl.static_range(AT_ONCE):
                terms += (gl.load(Sums + (split + i) * M * BAND, (first_row + m < M) & (split + i < splits), 0.0),)
            issue_loads()
            for i in gl.static_range(AT_ONCE):
                total += terms[i]
        sums += (total,)
    _finish(sums, (first_row, first + gl.program_id(0) % EACH * BAND), (which, M, N), Biases, Ys, Residual, J, L)
