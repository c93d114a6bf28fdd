"""Round to nearest, on a grid for each group that holds zero exactly."""

import functools

import torch
from torch import Tensor

from qcompile.formats import inputs
from qcompile.formats.bits import pad_to
from qcompile.formats.format import PER_ROW, Format
from qcompile.formats.packed import Affine, PackedWeight, row_runs
from qcompile.formats.transforms import core_of
from qcompile.quantizers.columns import Columns

NO_COLUMNS = Columns()
# The shares of a group's range that its grid may span, by the bits of a code. Eight bits gain nothing from a search.
SPANS = {4: (1.0, 1.08, 1.04, 0.96, 0.92, 0.88, 0.82), 3: (1.0, 1.06, 0.94, 0.88, 0.82, 0.76, 0.68)}
SPANS[2] = (1.0, 0.9, 0.8, 0.72, 0.64, 0.56, 0.48)


def check_finite(weight: Tensor, name: str) -> None:
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values to quantize")
    if not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values and cannot be quantized")


def _peaks(weight: Tensor) -> Tensor:
    return torch.stack(weight.aminmax(dim=1)).abs().amax(0).float()


def _units(peaks: Tensor) -> Tensor:
    """For the stepped grid. 119 units hold a row's peak, which leaves half a step of 16 before an int8 ends.

    A unit has four significant bits, so that up to 16 of them are exact in bfloat16.
    """
    fraction, exponent = torch.frexp((peaks / 119).clamp(min=inputs.LEAST_PEAK))
    return torch.ldexp((16 * fraction).ceil() / 16, exponent)


def _round_bytes(rows: Tensor, fmt: Format, peak: Tensor | None) -> Affine:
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


def _round_groups(rows: Tensor, fmt: Format, unit: Tensor | None, importance: Tensor | None) -> Affine:
    top, tiny = 2**fmt.bits - 1, torch.finfo(torch.bfloat16).tiny
    width = fmt.K if fmt.group_size == PER_ROW else min(fmt.group_size, fmt.K)

    def grouped(matrix: Tensor) -> Tensor:
        return pad_to(matrix.float(), len(matrix), fmt.groups * width).unflatten(1, (fmt.groups, width)).contiguous()

    groups = grouped(rows)
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    # Codes are chosen for the scale as it is stored. The margin, one rounding error of bfloat16, keeps the range whole.
    per_step = (1 + 2**-8) / top
    scale = (high * per_step - low * per_step).clamp(min=tiny)
    if unit is not None:
        scale = (scale / unit[:, None, None]).ceil().clamp(min=1) * unit[:, None, None]
    if unit is None and fmt.bits in SPANS:
        weights = grouped(rows.new_ones(1, fmt.K) if importance is None else importance[None])
        height = max(1, 2**18 // fmt.K) if rows.is_cpu else len(rows)  # what a processor's cache holds
        runs = zip((groups / scale).split(height), ((high + low) / 2 / scale).split(height), strict=True)
        step, zero_point = map(torch.cat, zip(*(_search(*run, weights, fmt.bits) for run in runs), strict=True))
        scale = (scale * step).clamp(min=tiny).to(fmt.scale_dtype)
    else:
        scale = scale.to(fmt.scale_dtype)
        zero_point = (-low / scale).round().clamp(0, top)
    codes = (groups / scale).round_().add_(zero_point).clamp_(0, top)
    return codes.to(torch.uint8).flatten(1)[:, : fmt.K], scale[..., 0], zero_point[..., 0].to(fmt.zero_dtype)


def round_to_nearest(weight: Tensor, fmt: Format, columns: Columns = NO_COLUMNS) -> PackedWeight:
    """Quantizes a finite `[N, K]` weight on its own device."""

    def core(rows: slice) -> Tensor:
        return core_of(weight[rows], columns.scale, fmt.mixed)

    def peaks() -> Tensor:
        return torch.cat([_peaks(core(rows)) for rows in row_runs(fmt)])

    # Parts made under inference mode could be neither saved for a backward pass nor refilled later.
    with torch.inference_mode(False), torch.no_grad():
        extra = {} if columns.scale is None else {"column_scale": columns.scale.to(fmt.scale_dtype, copy=True)}
        build = functools.partial(PackedWeight.build, fmt, weight.device)
        if fmt.is_plain_bytes:
            peak = peaks().amax() if fmt.grid == "global" else None
            return build(lambda rows: _round_bytes(core(rows), fmt, peak), **extra)
        if fmt.grid == "stepped":
            unit = _units(peaks())
            return build(lambda rows: _round_groups(core(rows), fmt, unit[rows], None), unit=unit, **extra)
        return build(lambda rows: _round_groups(core(rows), fmt, None, columns.importance), **extra)
