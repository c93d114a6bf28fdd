"""`epilogue(x @ C.T + bias)` for many rows of `x` and up to four `C`, with 16-bit or 8-bit inputs. Needs sm_80.

A block computes its part of the transpose, so that weights are operand A, which tensor cores take from registers. Each
of eight warps decodes its own strip, and all share the inputs. With a gate, four take each weight.

On sm_90, four more warps keep the ring of stages full, and the eight decode a slice while `wgmma` multiplies the one
before it. On other cards the eight do their own copies, and use `mma`.

Where outputs are too few to fill the card, blocks split K, and `sum_splits_kernel` adds their sums in a fixed order.
With a stack, the rows are grouped by matrix, and `Ends` says where each one's end.
`F` is a `Coding`, `T` a `ManyRowsTile`, and `J` a `Job`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from qcompile.kernels import chain, operands, stacks, staging
from qcompile.kernels.elementwise import activate
from qcompile.kernels.fragments import in_each_warp, issue_loads
from qcompile.kernels.staging import OUTPUTS, indices, rows_layout

NEIGHBOURS = gl.constexpr(8)  # blocks of rows that run side by side, and so share weights and inputs through L2


@gluon.jit
def _locate(block: gl.tensor, widths: gl.tuple, J: gl.constexpr) -> gl.tuple:
    """Which output a block writes; its first column there, and that output's width."""
    which, N = 0, widths[0]
    for i in gl.static_range(1, len(widths)):
        count = gl.cdiv(N, OUTPUTS)
        past = block >= count
        which, N, block = which + past.to(gl.int32), gl.where(past, widths[i], N), gl.where(past, block - count, block)
    return which, (block * (OUTPUTS // J.sides), N)


@gluon.jit
def _own(options: gl.tuple, which: gl.tensor, J: gl.constexpr) -> gl.tuple:
    """Of one pointer for each weight, those that this block works on: one for each side."""
    if J.sides == 2:
        return options
    else:
        chosen = options[0]
        for i in gl.static_range(1, len(options)):
            chosen = gl.where(which == i, options[i], chosen)
        return (chosen,)


@gluon.jit
def _of_outputs(sides: gl.tuple, n: gl.tensor, place: gl.tuple) -> gl.tensor:
    Start, row = staging.by_output(sides, n, place[0])
    return gl.load(Start + gl.minimum(row, place[1] - 1)).to(gl.float32)


@gluon.constexpr_function
def _sides_layout(L: gl.BlockedLayout) -> gl.BlockedLayout:
    return gl.BlockedLayout([*L.size_per_thread, 2], [*L.threads_per_warp, 1], [*L.warps_per_cta, 1], [2, 1, 0])


@gluon.jit
def _finish(y: gl.tensor, first_row: gl.tensor, M: gl.tensor, which: gl.tensor, place: gl.tuple, Biases: gl.tuple,
            Ys: gl.tuple, Residual: gl.tensor, J: gl.constexpr, EACH: gl.constexpr) -> None:  # fmt: skip
    """Writes the outputs of some rows' sums `[rows, OUTPUTS]`. A thread stores `EACH` at a time."""
    L: gl.constexpr = rows_layout(OUTPUTS // J.sides, EACH, gl.num_warps())
    if Biases is not None:
        y += _of_outputs(_own(Biases, which, J), indices(y)[1], place)
    y = y.to(Ys[0].dtype.element_ty)
    if J.sides == 2:
        both = gl.permute(gl.reshape(y, (y.shape[0], 2, OUTPUTS // 2)), (0, 2, 1))
        y, other = gl.split(gl.convert_layout(both, _sides_layout(L)))
        y = activate(y.to(gl.float32), J.activation) * other.to(gl.float32)
    else:
        y = activate(gl.convert_layout(y, L).to(gl.float32), J.activation)
    m, n = indices(y)
    m, n, N = first_row + m, place[0] + n, place[1]
    if Residual is not None:
        y += gl.load(Residual + m.to(gl.int64) * N + n, mask=(m < M) & (n < N)).to(gl.float32)
    gl.store(_own(Ys, which, J)[0] + m.to(gl.int64) * N + n, y, mask=(m < M) & (n < N))


@gluon.constexpr_function
def _product_layout(hopper: bool, rows: int, columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3 if hopper else 2, 0], [8, 1], [16, rows, columns] if hopper else [16, 8])


@gluon.jit
def _nothing(DTYPE: gl.constexpr, F: gl.constexpr, T: gl.constexpr) -> gl.tuple:
    """The sums of each part of the rows."""
    SUMS: gl.constexpr = gl.int32 if gl.int8 == DTYPE else gl.float32
    AT_ONCE: gl.constexpr = min(T.rows, 128) if gl.int8 == DTYPE else T.rows  # Triton has no int8 wgmma of 256
    totals = (gl.zeros([OUTPUTS, T.rows], SUMS, _product_layout(T.hopper, AT_ONCE, F.slice // 4)),)
    if T.tail:
        totals += (gl.zeros([OUTPUTS, T.tail], SUMS, _product_layout(T.hopper, T.tail, F.slice // 4)),)
    return totals


@gluon.jit
def _multiply(totals: gl.tuple, ring: gl.tuple, stage: gl.tensor, s: gl.constexpr, per_unit: gl.tuple, F: gl.constexpr,
              T: gl.constexpr) -> gl.tuple:  # fmt: skip
    """Adds slice `s`. On sm_90 that is still under way on return, and the slice before it has ended."""
    DTYPE: gl.constexpr = ring[3][0].dtype
    registers, updated = operands.decode(ring, stage, s, per_unit, DTYPE, F, T), ()
    for part in gl.static_range(len(totals)):
        weights = operands.operand(registers, DTYPE, totals[part])
        x = ring[3][part * T.slices + s].index(stage).permute((1, 0))
        if T.hopper:
            updated += (hopper.warpgroup_mma(weights, x, totals[part], is_async=True),)
        else:
            x = x.load(gl.DotOperandLayout(1, totals[part].type.layout, F.slice // 32))
            updated += (mma_v2(weights, x, totals[part]),)
    return _wait(updated, len(totals)) if T.hopper else updated


@gluon.jit
def _wait(totals: gl.tuple, PENDING: gl.constexpr) -> gl.tuple:
    ready = hopper.warpgroup_mma_wait(PENDING, deps=totals)
    return (ready,) if len(totals) == 1 else ready


@gluon.jit
def _hand_over(stage: gl.tensor, go: gl.tensor, WAITS: gl.constexpr) -> None:
    """The loaders wait for a stage that the eight let go of. Gluon's `arrive` would cost them a barrier."""
    code: gl.constexpr = (
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p bar.sync $1, 384; } // $0"
        if WAITS
        else "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p bar.arrive $1, 384; } // $0"
    )
    gl.inline_asm_elementwise(code, "=r,r,r", [stage + 8, go.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def _load(ring: gl.tuple, arrived: gl.tuple, weights: gl.tuple, place: gl.tuple, parts: gl.tuple, first_row: gl.tensor,
          span: gl.tuple, F: gl.constexpr, T: gl.constexpr) -> None:  # fmt: skip
    STEP: gl.constexpr = T.slices * F.slice
    begin, end, K = span
    source, early = staging.sources(weights, place, K, F), gl.minimum((end - begin) // STEP, T.stages)
    for turn in range(0, early, T.unrolled):
        for i in gl.static_range(T.unrolled):
            staging.fetch_weights(ring, turn + i, source, begin + (turn + i) * STEP, K, F, T)
            async_copy.mbarrier_arrive(arrived[i].index(turn + i), increment_count=False)
    chain.wait(True)
    for turn in range(0, (end - begin) // STEP, T.unrolled):
        for i in gl.static_range(T.unrolled):
            stage, k = (turn + i) % T.stages, begin + (turn + i) * STEP
            _hand_over(stage, turn >= early, True)
            staging.fetch_inputs_in_bulk(ring, stage, parts, first_row, k, arrived[i].index(stage), F, T)
            if turn >= early:
                staging.fetch_weights(ring, stage, source, k, K, F, T)
                async_copy.mbarrier_arrive(arrived[i].index(stage), increment_count=False)


@gluon.jit
def _sum_loaded(ring: gl.tuple, arrived: gl.tuple, per_unit: gl.tuple, span: gl.tuple,
                F: gl.constexpr, T: gl.constexpr) -> gl.tuple:  # fmt: skip
    STEP: gl.constexpr = T.slices * F.slice
    begin, end, _ = span
    totals, now, last, phase = _nothing(ring[3][0].dtype, F, T), 0, -1, 0
    gl.assume(begin < end)  # With a way round the loop, the assembler would wait after every wgmma.
    for k in range(begin, end, T.unrolled * STEP):
        for step in gl.static_range(T.unrolled):
            hopper.mbarrier.wait(arrived[step].index(now), phase)
            for s in gl.static_range(T.slices):
                totals = _multiply(totals, ring, now, s, per_unit, F, T)
                if s == 0:
                    _hand_over(last, (last >= 0) & (k + (step - 1 + T.stages) * STEP < end), False)
            wraps = now == T.stages - 1
            now, last, phase = gl.where(wraps, 0, now + 1), now, phase ^ wraps.to(gl.int32)
    return _wait(totals, 0)


@gluon.jit
def _load_and_sum(ring: gl.tuple, source: gl.tuple, X: gl.tensor, rows: gl.tensor, stride: gl.tensor,
                  per_unit: gl.tuple, span: gl.tuple, F: gl.constexpr, T: gl.constexpr) -> gl.tuple:  # fmt: skip
    STEP: gl.constexpr = T.slices * F.slice
    begin, end, K = span
    totals, K, stride = _nothing(ring[3][0].dtype, F, T), gl.minimum(end, K), stride // 8 * 8
    for step in range(1 - T.stages, (end - begin) // STEP):
        ahead = step + T.stages - 1
        async_copy.wait_group(T.stages - 2)  # Triton adds a barrier, after which the last step's stage is free
        if step >= 0:
            for s in gl.static_range(T.slices):
                totals = _multiply(totals, ring, step % T.stages, s, per_unit, F, T)
        staging.fetch_weights(ring, ahead % T.stages, source, begin + ahead * STEP, K, F, T)
        staging.fetch_inputs(
            ring, ahead % T.stages, X, rows, stride, begin + ahead * STEP, gl.minimum(end, stride), F, T
        )
        async_copy.commit_group()
    async_copy.wait_group(0)
    held = ring[0] + ring[1] + ring[2] + ring[3]
    for i in gl.static_range(len(held)):
        held[i]._keep_alive()
    return totals


@gluon.jit(do_not_specialize=["M"])
def many_rows_kernel(
    Codes: gl.tuple, Scales: gl.tuple, Zeros: gl.tuple, Units: gl.tuple, X: gl.tensor, Tail: gl.tensor,
    InputUnit: gl.tensor, Ends: gl.tensor, Partials: gl.tensor, Biases: gl.tuple, Ys: gl.tuple, Residual: gl.tensor,
    widths: gl.tuple, M: gl.int32, K: gl.int32, stride: gl.int32, J: gl.constexpr, F: gl.constexpr, T: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    HEIGHT: gl.constexpr = T.rows + T.tail
    TURN: gl.constexpr = T.unrolled * T.slices * F.slice
    chain.release(CHAINED)
    row_blocks = gl.cdiv(M, HEIGHT) if Ends is None else M // HEIGHT + J.matrices
    together = NEIGHBOURS * (gl.num_programs(0) // row_blocks)
    first_row, within = gl.program_id(0) // together * NEIGHBOURS, gl.program_id(0) % together
    side_by_side = gl.minimum(row_blocks - first_row, NEIGHBOURS)
    first_row, block = (first_row + within % side_by_side) * HEIGHT, within // side_by_side
    which, place = _locate(block, widths, J)
    in_core = place
    if Ends is not None:
        chain.wait(CHAINED)
        matrix, first_row, M = stacks.rows_of_block(Ends, first_row // HEIGHT, M, in_each_warp(J.slots), HEIGHT, J)
        if first_row >= M:
            return
        above = stacks.first_output(matrix, place[1])
        in_core = above + place[0], above + place[1]
    split, splits, turns = gl.program_id(1), gl.num_programs(1), gl.cdiv(K, TURN)
    span = split * turns // splits * TURN, (split + 1) * turns // splits * TURN, K

    weights = _own(Codes, which, J), _own(Scales, which, J), _own(Zeros, which, J)
    ring = staging.allocate(Scales[0], Zeros[0], X.dtype if T.hopper else X.dtype.element_ty, F, T)
    per_unit = ()
    if Units is not None and T.runs > 0:
        n = gl.arange(0, OUTPUTS, layout=operands.OUTPUTS_LAYOUT)
        per_unit = operands.by_side(1 / _of_outputs(_own(Units, which, J), n, place))
    if T.hopper:
        arrived = staging.buffers(T.unrolled, gl.int64, [T.stages, 1], hopper.mbarrier.MBarrierLayout())
        for stage in gl.static_range(T.stages):
            hopper.mbarrier.init(arrived[stage % T.unrolled].index(stage), 4 * 32 + 1)
        hopper.fence_async_shared()
        parts = (X, Tail) if T.tail else (X,)
        # TMA is slow to fill in rows past the end, so the last block of rows moves up, and repeats some.
        top = gl.minimum(first_row, gl.maximum(M - HEIGHT, 0)) if Ends is None else first_row
        totals = gl.warp_specialize(
            [
                (_sum_loaded, (ring, arrived, per_unit, span, F, T)),
                (_load, (ring, arrived, weights, in_core, parts, top, span, F, T)),
            ],
            [4],
            [T.loader_registers],
        )
        for stage in gl.static_range(T.stages):
            hopper.mbarrier.invalidate(arrived[stage % T.unrolled].index(stage))
        chain.wait(CHAINED)
    else:
        source, top = staging.sources(weights, in_core, K, F), first_row
        chain.wait(CHAINED)
        X += top.to(gl.int64) * (stride // 8 * 8)  # so that the compiler knows each row's alignment
        totals = _load_and_sum(ring, source, X, M - top, stride, per_unit, span, F, T)

    for part in gl.static_range(len(totals)):
        y = gl.permute(gl.reshape(totals[part], (8, 2, 8, totals[part].shape[1])), (3, 0, 2, 1))
        y = gl.reshape(y, (y.shape[0], OUTPUTS)).to(gl.float32)
        m, n = indices(y)
        m += top + part * T.rows
        if Units is not None:
            line = gl.arange(0, y.shape[0], layout=gl.BlockedLayout([1], [32], [8], [0]))
            unit = gl.load(InputUnit + gl.minimum(top + part * T.rows + line, M - 1))  # once, then shared
            y *= _of_outputs(_own(Units, which, J), n, place)
            y *= gl.convert_layout(unit, gl.SliceLayout(1, y.type.layout))[:, None]
        if Partials is None:
            _finish(y, top + part * T.rows, M, which, place, Biases, Ys, Residual, J, 8)
        else:
            gl.store(Partials + ((block * splits + split) * M + m) * OUTPUTS + n, y, mask=(m >= first_row) & (m < M))


@gluon.jit(do_not_specialize=["M", "splits"])
def sum_splits_kernel(
    Partials: gl.tensor, Biases: gl.tuple, Ys: gl.tuple, Residual: gl.tensor, widths: gl.tuple, M: gl.int32,
    splits: gl.int32, J: gl.constexpr, ROWS: gl.constexpr, CHAINED: gl.constexpr,
) -> None:  # fmt: skip
    """A block finishes a few rows of one block's outputs. `Partials` is `[block, split, M, OUTPUTS]`."""
    AT_ONCE: gl.constexpr = 32 // ROWS
    chain.release(CHAINED)
    which, place = _locate(gl.program_id(0), widths, J)
    first_row, total = gl.program_id(1) * ROWS, gl.zeros([ROWS, OUTPUTS], gl.float32, rows_layout(OUTPUTS, 4, 4))
    m, n = indices(total)
    Partials += (gl.program_id(0) * splits * M + first_row + m) * OUTPUTS + n
    chain.wait(CHAINED)
    for split in range(0, splits, AT_ONCE):
        terms = ()
        for i in gl.static_range(AT_ONCE):
            terms += (gl.load(Partials + (split + i) * M * OUTPUTS, (first_row + m < M) & (split + i < splits), 0.0),)
        issue_loads()
        for i in gl.static_range(AT_ONCE):
            total += terms[i]
    _finish(total, first_row, M, which, place, Biases, Ys, Residual, J, 4)
