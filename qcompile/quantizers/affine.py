"""Affine codes, on a grid for each group that holds zero exactly."""

import torch
from torch import Tensor

from qcompile.formats import inputs
from qcompile.formats.bits import pad_to
from qcompile.formats.format import PER_ROW, Format
from qcompile.formats.packed import Unpacked

# The shares of a group's range that its grid may span, by the bits of a code. Eight bits gain nothing from a search.
SPANS = {4: (1.0, 1.08, 1.04, 0.96, 0.92, 0.88, 0.82), 3: (1.0, 1.06, 0.94, 0.88, 0.82, 0.76, 0.68)}
SPANS[2] = (1.0, 0.9, 0.8, 0.72, 0.64, 0.56, 0.48)


def cached_rows(rows: Tensor) -> int:
    """How many to search at a time: on a CPU, what its cache holds."""
    return max(1, 2**18 // rows.shape[1]) if rows.is_cpu else len(rows)


def grouped(matrix: Tensor, fmt: Format) -> Tensor:
    """float32 `[rows, groups, width]`, with zeros after the last column."""
    width = fmt.K if fmt.group_size == PER_ROW else min(fmt.group_size, fmt.K)
    return pad_to(matrix.float(), len(matrix), fmt.groups * width).unflatten(1, (fmt.groups, width)).contiguous()


def row_peaks(weight: Tensor) -> Tensor:
    return torch.stack(weight.aminmax(dim=1)).abs().amax(0).float()


def row_units(peaks: Tensor) -> Tensor:
    """For the stepped grid. 119 units hold a row's peak, which leaves half a step of 16 before an int8 ends.

    A unit has four significant bits, so that up to 16 of them are exact in bfloat16.
    """
    fraction, exponent = torch.frexp((peaks / 119).clamp(min=inputs.LEAST_PEAK))
    return torch.ldexp((16 * fraction).ceil() / 16, exponent)


def round_bytes(rows: Tensor, fmt: Format, peak: Tensor | None) -> Unpacked:
    assert fmt.input_dtype is not None
    codes, scale = inputs.round_rows(rows, fmt.input_dtype, peak)
    zero_point = rows.new_full((len(rows), 1), 0 if fmt.grid == "e4m3" else 128, dtype=torch.uint8)
    return codes.view(torch.uint8) + zero_point, scale.expand(len(rows), 1), zero_point


def _search(groups: Tensor, middle: Tensor, importance: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The step and zero point with the least weighted error. All is in units of the step that spans each group."""
    top, weighted = 2**bits - 1, groups * importance
    best, step, zero_point = torch.zeros_like(middle), torch.ones_like(middle), torch.zeros_like(middle)
    for span in SPANS[bits]:
        zero = (top / 2 - middle * (1 / span)).round_().clamp_(0, top)
        levels = (groups * (1 / span)).round_().clamp_(-zero, top - zero)
        along = (weighted * levels).sum(-1, keepdim=True)
        fitted = along / levels.square_().mul_(importance).sum(-1, keepdim=True)  # by least squares
        explained = fitted * along
        better = explained > best
        best, step, zero_point = (
            explained.where(better, best),
            fitted.where(better, step),
            zero.where(better, zero_point),
        )
    return step, zero_point


def round_groups(rows: Tensor, fmt: Format, importance: Tensor | None, unit: Tensor | None = None) -> Unpacked:
    top, tiny = 2**fmt.bits - 1, 2.0**-24 if fmt.scale_dtype == torch.float16 else torch.finfo(torch.bfloat16).tiny
    groups = grouped(rows, fmt)
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    # Codes are chosen for the scale as it is stored. The margin, one rounding error of bfloat16, keeps the range whole.
    per_step = (1 + 2**-8) / top
    scale = (high * per_step - low * per_step).clamp(min=tiny)
    if unit is not None:
        scale = (scale / unit[:, None, None]).ceil().clamp(min=1) * unit[:, None, None]
    if unit is None and fmt.bits in SPANS:
        weights = grouped(rows.new_ones(1, fmt.K) if importance is None else importance[None], fmt)
        height = cached_rows(rows)
        runs = zip((groups / scale).split(height), ((high + low) / 2 / scale).split(height), strict=True)
        step, zero_point = map(torch.cat, zip(*(_search(*run, weights, fmt.bits) for run in runs), strict=True))
        scale = (scale * step).clamp(min=tiny).to(fmt.scale_dtype)
    else:
        scale = scale.to(fmt.scale_dtype)
        zero_point = (-low / scale).round().clamp(0, top)
    codes = (groups / scale).round_().add_(zero_point).clamp_(0, top)
    return codes.to(torch.uint8).flatten(1)[:, : fmt.K], scale[..., 0], zero_point[..., 0].to(fmt.zero_dtype)


class Quantizer:
    """Fits a family's grids. An instance rounds a block of columns onto given ones, for error feedback.

    Its tensors are `[passes, columns, rows]`, scales and zero points too.
    """

    run = 1  # columns that must be rounded one after the other
    width = 1  # columns that are rounded together

    fit = staticmethod(round_groups)

    def __init__(self, fmt: Format, scale: Tensor, zero: Tensor, unit: Tensor | None) -> None:
        self.format, self.zero = fmt, zero
        low, high = int(fmt.is_plain_bytes) - zero, 2**fmt.bits - 1 - zero
        if unit is not None:
            high = high.minimum(127 // (scale / unit).nan_to_num(1).round())
        self.low, self.high = low.split(1, 1), high.split(1, 1)

    def begin(self, wanted: Tensor, costs: Tensor) -> None:
        """Sees the block before it is rounded, with what an error costs in each column."""

    def round(self, steps: Tensor, turn: int) -> tuple[Tensor, Tensor]:
        """The levels of `width` columns, which are given in scales, and their codes less the zero points."""
        if self.format.grid == "e4m3":
            top = inputs.TOP[torch.float8_e4m3fn]
            codes = steps.clamp_(-top, top).to(torch.float8_e4m3fn)
            return codes.float(), codes.view(torch.uint8)
        return steps.round_().clamp_(self.low[turn], self.high[turn]), steps
