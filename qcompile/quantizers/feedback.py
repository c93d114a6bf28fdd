"""Error feedback: columns are rounded one at a time, and each makes up for the errors of those before it.

This is GPTQ, with the most active columns first and each group's grid fixed beforehand. The weight is first moved to
undo what it can of the error that earlier layers have put into its input.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from qcompile.formats.format import Format
from qcompile.formats.inputs import TOP
from qcompile.formats.packed import PackedWeight
from qcompile.formats.transforms import core_of, scale_columns
from qcompile.quantizers.columns import Columns
from qcompile.quantizers.rounding import round_to_nearest

BLOCK = 128  # columns whose errors reach the later ones in one product
DAMPING = 0.01
CORRECTION = 0.35  # the share of the input's error that is undone; all of it would fit the samples' noise too


class Moments:
    """Sums over the rows `x` that a linear reads in the quantized model, and `exact` in the float one."""

    def __init__(self, K: int, device: torch.device) -> None:
        self.square = torch.zeros(K, K, device=device, dtype=torch.float32)  # x.T @ x
        self.drift = torch.zeros_like(self.square)  # x.T @ (exact - x)
        self.count = 0

    def add(self, x: Tensor | None, exact: Tensor | None) -> None:
        """Where the two models took different ways, as experts can, a sample has only one, or rows that do not pair."""
        x = exact if x is None else x
        if x is None:
            return
        x = x.float()
        self.square.addmm_(x.T, x)
        self.count += len(x)
        if exact is not None and exact.shape == x.shape:
            gap = exact - x
            self.drift.addmm_(x.T, gap.where(gap.norm(dim=1, keepdim=True) < x.norm(dim=1, keepdim=True), 0))

    def sizes(self) -> Tensor:
        """Of each input, drawn towards the middle one's where samples are few."""
        squares = self.square.diagonal()
        return (squares + squares.median() * 16 / max(self.count, 1)).sqrt()


def _factor(square: Tensor, count: int) -> Tensor:
    """The upper triangular `R` with `R @ R.T` the damped moments. Fewer samples get more damping."""
    scarcity = len(square) / max(count, 1)
    extra = (DAMPING + 0.01 * scarcity) * square.diagonal().mean() + 0.1 * scarcity * square.diagonal()
    for _ in range(8):
        damped = square.flip(0, 1)
        damped.diagonal().add_(extra.flip(0).clamp(min=1e-30))
        lower, failed = torch.linalg.cholesky_ex(damped)
        if not failed:
            return lower.flip(0, 1)
        extra = extra * 10 + 1e-30
    raise ValueError("the calibration samples give a linear inputs whose squares overflow float32")


def _grid(packed: PackedWeight) -> tuple[Tensor, Tensor, Callable[[Tensor, int], Tensor]]:
    """Scales and zero points `[groups, N]`, and the rounding of a group's column, in steps from its zero point."""
    fmt = packed.format
    scale, zero = (table.float().T.contiguous() for table in packed.affine(slice(None))[1:])
    if fmt.grid == "e4m3":
        top = TOP[torch.float8_e4m3fn]
        return scale, zero, lambda steps, _: steps.clamp_(-top, top).to(torch.float8_e4m3fn).float()
    low, high = int(fmt.is_plain_bytes) - zero, 2**fmt.bits - 1 - zero
    if fmt.grid == "stepped":
        high = high.minimum(127 // (scale / packed.parts["unit"]).round())
    return scale, zero, lambda steps, group: steps.round_().clamp_(low[group], high[group])


def _with_feedback(core: Tensor, nearest: PackedWeight, order: Tensor, carried: Tensor) -> PackedWeight:
    """`core` is `[K, N]`, in `order`. `carried[j, i]` is the share of column `j`'s error that goes to column `i`."""
    fmt, (scale, zero, rounded) = nearest.format, _grid(nearest)
    groups, inverse = order // fmt.group_width, (1 / scale).nan_to_num(0, 0, 0)
    levels = torch.empty_like(core)
    for start, block in zip(range(0, fmt.K, BLOCK), groups.split(BLOCK), strict=True):
        # Rows of `core` before the one in hand have become errors.
        wanted = core[start : start + BLOCK].addmm(carried[:start, start : start + BLOCK].T, core[:start])
        for i, group in enumerate(block.tolist(), start):
            column = wanted[i - start].addmv_(core[start:i].T, carried[start:i, i])
            levels[i] = level = rounded(column.mul_(inverse[group]), group)
            core[i].addcmul_(level, scale[group], value=-1)
    levels = levels.to(torch.float8_e4m3fn).view(torch.uint8) if fmt.grid == "e4m3" else levels.add_(zero[groups])
    codes = levels.to(torch.uint8)[order.argsort()].T
    extra = {name: part for name, part in nearest.parts.items() if name == "unit"}
    return PackedWeight.build(fmt, core.device, lambda rows: (codes[rows], *nearest.affine(rows)[1:]), **extra)


def round_with_feedback(
    weights: Sequence[tuple[Tensor, Format]], columns: Columns, moments: Moments
) -> Iterator[PackedWeight]:
    """For `[N, K]` weights that read one input, whose moments are finite, through the same transforms."""
    mixed = weights[0][1].mixed
    square, drift = (
        scale_columns(scale_columns(each, columns.scale, mixed).T, columns.scale, mixed).T
        for each in (moments.square, moments.drift)
    )
    order = square.diagonal().argsort(descending=True, stable=True)
    square, drift = square[order[:, None], order], drift[order[:, None], order]
    factor = _factor(square, moments.count)
    carried = torch.div(factor, factor.diagonal(), out=square)
    for weight, fmt in weights:
        core = core_of(weight.float(), columns.scale, mixed).T[order].contiguous()
        move = torch.linalg.solve_triangular(factor, drift @ core, upper=True)
        core.add_(torch.linalg.solve_triangular(factor.T, move, upper=False), alpha=CORRECTION)
        nearest = round_to_nearest(core[order.argsort()].T, fmt.unscaled, columns._replace(scale=None))
        scales = {} if columns.scale is None else {"column_scale": columns.scale.to(fmt.scale_dtype, copy=True)}
        yield PackedWeight(fmt, _with_feedback(core, nearest, order, carried).parts | scales)
