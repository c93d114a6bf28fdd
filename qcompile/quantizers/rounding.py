"""Round to nearest, on a grid that spans each group's range and holds zero exactly."""

import functools

import torch
from torch import Tensor

from qcompile.formats import inputs
from qcompile.formats.bits import pad_to
from qcompile.formats.format import PER_ROW, Format
from qcompile.formats.packed import Affine, PackedWeight


def check_finite(weight: Tensor, name: str) -> None:
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values to quantize")
    if not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values and cannot be quantized")


def _peaks(weight: Tensor) -> Tensor:
    return torch.stack(weight.aminmax(dim=1)).abs().amax(0).float()


def _units(weight: Tensor) -> Tensor:
    """For the stepped grid. 119 units hold a row's peak, which leaves half a step of 16 before an int8 ends.

    A unit has four significant bits, so that up to 16 of them are exact in bfloat16.
    """
    fraction, exponent = torch.frexp((_peaks(weight) / 119).clamp(min=inputs.LEAST_PEAK))
    return torch.ldexp((16 * fraction).ceil() / 16, exponent)


def _round_bytes(rows: Tensor, fmt: Format, peak: Tensor | None) -> Affine:
    assert fmt.input_dtype is not None
    codes, scale = inputs.round_rows(rows, fmt.input_dtype, peak)
    zero_point = rows.new_full((len(rows), 1), 0 if fmt.grid == "e4m3" else 128, dtype=torch.uint8)
    return codes.view(torch.uint8) + zero_point, scale.expand(len(rows), 1), zero_point


def _round_groups(rows: Tensor, fmt: Format, unit: Tensor | None) -> Affine:
    top = 2**fmt.bits - 1
    width = fmt.K if fmt.group_size == PER_ROW else min(fmt.group_size, fmt.K)
    groups = pad_to(rows.float(), len(rows), fmt.groups * width).unflatten(1, (fmt.groups, width))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    # Codes are chosen for the scale as it is stored. The margin, one rounding error of bfloat16, keeps the range whole.
    per_step = (1 + 2**-8) / top
    scale = (high * per_step - low * per_step).clamp(min=torch.finfo(torch.bfloat16).tiny)
    if unit is not None:
        scale = (scale / unit[:, None]).ceil().clamp(min=1) * unit[:, None]
    scale = scale.to(fmt.scale_dtype)
    zero_point = (-low / scale).round().clamp(0, top)
    codes = (groups / scale[..., None]).round_().add_(zero_point[..., None]).clamp_(0, top)
    return codes.to(torch.uint8).flatten(1)[:, : fmt.K], scale, zero_point.to(fmt.zero_dtype)


def round_to_nearest(weight: Tensor, fmt: Format) -> PackedWeight:
    """Quantizes a finite `[N, K]` weight on its own device."""
    # Parts made under inference mode could be neither saved for a backward pass nor refilled later.
    with torch.inference_mode(False), torch.no_grad():
        build = functools.partial(PackedWeight.build, fmt, weight.device)
        if fmt.is_plain_bytes:
            peak = _peaks(weight).amax() if fmt.grid == "global" else None
            return build(lambda rows: _round_bytes(weight[rows], fmt, peak))
        if fmt.grid == "stepped":
            unit = _units(weight)
            return build(lambda rows: _round_groups(weight[rows], fmt, unit[rows]), unit=unit)
        return build(lambda rows: _round_groups(weight[rows], fmt, None))
