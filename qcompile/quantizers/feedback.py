"""Error feedback: columns are rounded in turn, and each makes up for the errors of those before it.

This is GPTQ, with the most active columns first and each group's grid fixed beforehand. The weight is first moved to
undo what it can of the error that earlier layers have put into its input. Where the moments of its output's gradient
are known, rows make up for one another too, as in YAQA.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.formats.bits import pad_to, round_up
from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight
from qcompile.formats.transforms import core_of, transform_input
from qcompile.quantizers.affine import Quantizer
from qcompile.quantizers.columns import Columns
from qcompile.quantizers.moments import PASSES, Moments, OutputMoments
from qcompile.quantizers.rotations import transform_parts
from qcompile.quantizers.rounding import quantizer_of, round_to_nearest

BLOCK = 64  # columns whose errors reach the later ones in one product
DAMPING = 0.01
OUTPUT_DAMPING = 0.3  # of each output's own moment
CORRECTION = 0.35  # the share of the input's error that is undone; all of it would fit the samples' noise too


class Turns(NamedTuple):
    """The order in which columns are rounded."""

    order: Tensor
    carried: Tensor  # `[j, i]` is the share of the `j`th one's error that goes to the `i`th
    costs: Tensor  # of an error in each, once the later ones have made up for it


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


def _order(activity: Tensor, run: int) -> Tensor:
    """Whole runs of columns, the most active first. A short one stays last."""
    columns, whole = torch.arange(len(activity), device=activity.device), len(activity) // run * run
    ranks = activity[:whole].view(-1, run).sum(1).argsort(descending=True, stable=True)
    return torch.cat([columns[:whole].view(-1, run)[ranks].flatten(), columns[whole:]])


def _carried(factor: Tensor, width: int) -> Tensor:
    """Where `width` are rounded together."""
    if width == 1:
        return factor / factor.diagonal()
    blocks = factor.reshape(len(factor), -1, width).transpose(0, 1)
    own = blocks.unflatten(1, (-1, width)).diagonal().permute(2, 0, 1)
    return torch.linalg.solve_triangular(own, blocks, upper=True, left=False).transpose(0, 1).flatten(1)


def _row_turns(moments: OutputMoments | None, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The rows as `[passes, bands, height]`, padded, with the costliest first. And each band's carried shares."""
    if moments is None:
        return torch.arange(len(scale), device=scale.device).view(1, 1, -1), scale.new_empty(1, 0, 0)
    squares = moments.square.to(scale.device)
    squares = (squares / squares.amax()).nan_to_num(0, 0, 0)
    bands, width, _ = squares.shape
    steps = F.pad(scale.float().abs().mean(1), (0, bands * width - len(scale))).view(bands, width)
    orders = (squares.diagonal(0, 1, 2).sqrt() * steps).argsort(descending=True, stable=True)
    squares.diagonal(0, 1, 2).mul_(1 + OUTPUT_DAMPING)
    factors = (
        _factor(square[order[:, None], order], moments.count) for square, order in zip(squares, orders, strict=True)
    )
    carried = torch.stack([_carried(factor, width // PASSES) for factor in factors])
    orders += torch.arange(bands, device=scale.device)[:, None] * width
    return orders.view(bands, PASSES, -1).transpose(0, 1), carried


def _round_blocks(wanted: Tensor, quantizer: Quantizer, scale: Tensor, carried: Tensor, errors: Tensor) -> Tensor:
    """The codes of a block of each pass, `[passes, columns, rows]`. Takes their values off `errors`."""
    codes, inverse = torch.empty_like(wanted), (1 / scale).nan_to_num(0, 0, 0)
    pieces = (each.split(quantizer.width, 1) for each in (wanted, carried, inverse, scale, errors, codes))
    for i, (columns, shares, per_step, step, error, code) in enumerate(zip(*pieces, strict=True)):
        done = i * quantizer.width
        levels, found = quantizer.round(columns.baddbmm_(shares[..., :done], errors[:, :done]).mul_(per_step), i)
        code.copy_(found)
        error.addcmul_(levels, step, value=-1)
    return codes


def _with_feedback(core: Tensor, nearest: PackedWeight, columns: Turns, outputs: OutputMoments | None) -> PackedWeight:
    """`core` is `[K, N]`, in the columns' order. Each pass is a block behind the last, so that all run at once."""
    fmt, kind, (_, scale, zero) = nearest.format, quantizer_of(nearest.format), nearest.affine(slice(None))
    (rows, across), size = _row_turns(outputs, scale), kind.run if kind.run > kind.width else BLOCK
    passes, bands, height = rows.shape
    carried, costs, groups = columns.carried, columns.costs, columns.order // fmt.group_width
    groups = F.pad(groups, (0, len(carried) - fmt.K)).split(size)

    def by_pass(matrix: Tensor, length: int) -> Tensor:
        return pad_to(matrix.float(), length, rows.numel())[:, rows.flatten(1)].transpose(0, 1).contiguous()

    def by_column(table: Tensor, wave: list[tuple[int, int]]) -> Tensor:
        return torch.stack([table[p, groups[start // size]] for p, start in wave])

    exact, scales, zeros = by_pass(core, len(carried)), by_pass(scale.T, fmt.groups), by_pass(zero.T, fmt.groups)
    units = by_pass(nearest.parts["unit"][None], 1) if "unit" in nearest.parts else None
    errors, codes = (
        exact.clone(),
        torch.empty_like(exact, dtype=torch.uint8),
    )  # Unrounded, an error is its whole target.
    for front in range(0, len(carried) + (passes - 1) * size, size):
        wave = [(p, front - p * size) for p in range(passes) if 0 <= front - p * size < len(carried)]
        blocks = [(p, slice(start, start + size)) for p, start in wave]
        left = torch.stack([errors[block] for block in blocks])
        wanted = torch.stack(
            [errors[p, at].addmm(carried[: at.start, at].T, errors[p, : at.start]) for p, at in blocks]
        )
        steps, unit = by_column(scales, wave), None if units is None else units[wave[0][0] : wave[-1][0] + 1]
        quantizer = kind(fmt, steps, by_column(zeros, wave), unit)
        quantizer.begin(wanted, torch.stack([costs[at, None] for _, at in blocks]))
        found = _round_blocks(wanted, quantizer, steps, torch.stack([carried[at, at].T for _, at in blocks]), left)
        for (p, at), code, error in zip(blocks, found.add_(quantizer.zero), left, strict=True):
            if p + 1 < passes:
                lost = (exact[p, at] - errors[p, at] + error).view(size, bands, height).transpose(0, 1)
                moves = lost @ across[:, p * height : (p + 1) * height, (p + 1) * height :]
                errors[p + 1 :, at] += moves.unflatten(2, (-1, height)).permute(2, 1, 0, 3).flatten(2)
            errors[p, at], codes[p, at] = error, code
    codes = codes.transpose(0, 1).flatten(1)[columns.order.argsort()].T[rows.flatten().argsort()]
    extra = {name: part for name, part in nearest.parts.items() if name == "unit"}
    return PackedWeight.build(fmt, core.device, lambda some: (codes[some], scale[some], zero[some]), **extra)


def round_with_feedback(
    weights: Sequence[tuple[Tensor, Format, OutputMoments | None]], columns: Columns, moments: Moments
) -> Iterator[PackedWeight]:
    """For `[N, K]` weights of one coding that read one input, whose moments are finite."""
    extras = [transform_parts(weight, fmt, columns.scale) for weight, fmt, _ in weights]
    first, kind = weights[0][1], quantizer_of(weights[0][1])
    square, drift = (
        transform_input(transform_input(each, first, extras[0]).T, first, extras[0]).T
        for each in (moments.square, moments.drift)
    )
    order, length = _order(square.diagonal(), kind.run), round_up(len(square), BLOCK)
    square, drift = square[order[:, None], order], drift[order[:, None], order]
    factor = _factor(square, moments.count)
    del square
    costs = F.pad(factor.diagonal() ** 2, (0, length - len(order)))
    turns = Turns(order, pad_to(_carried(factor, kind.width), length, length), costs)
    importance = Columns(None, None if first.input_rotation else columns.importance)
    for (weight, fmt, outputs), extra in zip(weights, extras, strict=True):
        core = core_of(weight.float(), fmt, extra).T[order].contiguous()
        move = torch.linalg.solve_triangular(factor, drift @ core, upper=True)
        core.add_(torch.linalg.solve_triangular(factor.T, move, upper=False), alpha=CORRECTION)
        nearest = round_to_nearest(core[order.argsort()].T, fmt.core, importance)
        yield PackedWeight(fmt, _with_feedback(core, nearest, turns, outputs).parts | extra)
