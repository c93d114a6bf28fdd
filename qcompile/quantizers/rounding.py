"""Round to nearest, on a grid that spans each group's range and holds zero exactly."""

import torch
from torch import Tensor

from qcompile.formats.bits import pad_to
from qcompile.formats.format import PER_ROW, Format
from qcompile.formats.packed import Affine, PackedWeight


def check_finite(weight: Tensor, name: str) -> None:
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values to quantize")
    if not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values and cannot be quantized")


def _round_rows(rows: Tensor, fmt: Format) -> Affine:
    top = 2**fmt.bits - 1
    width = fmt.K if fmt.group_size == PER_ROW else min(fmt.group_size, fmt.K)
    groups = pad_to(rows.float(), len(rows), fmt.groups * width).unflatten(1, (fmt.groups, width))
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    # Codes are chosen for the scale as it is stored. The margin, one rounding error of bfloat16, keeps the range whole.
    per_step = (1 + 2**-8) / top
    scale = (high * per_step - low * per_step).clamp(min=torch.finfo(torch.bfloat16).tiny).to(fmt.scale_dtype)
    zero_point = (-low / scale).round().clamp(0, top)
    codes = (groups / scale[..., None]).round_().add_(zero_point[..., None]).clamp_(0, top)
    return codes.to(torch.uint8).flatten(1)[:, : fmt.K], scale, zero_point.to(fmt.zero_dtype)


def round_to_nearest(weight: Tensor, fmt: Format) -> PackedWeight:
    """Quantizes a finite `[N, K]` weight on its own device."""
    # Parts made under inference mode could be neither saved for a backward pass nor refilled later.
    with torch.inference_mode(False), torch.no_grad():
        return PackedWeight.build(fmt, weight.device, lambda rows: _round_rows(weight[rows], fmt))
