"""Rounding to 8 bits against a peak: what some formats do to each row of their input, and to their own weights.

`code = round(top * x / peak)` in float32, half to even, where `peak` is the largest magnitude. `x` is `code * unit`.
"""

import torch
from torch import Tensor

TOP = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
LEAST_PEAK = 2.0**-100  # below it, all codes are 0


def round_rows(x: Tensor, dtype: torch.dtype, peak: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The codes, and each row's unit as a float32 column. A row that is not finite gets a unit that is not."""
    peak = (x.abs().amax(-1, keepdim=True) if peak is None else peak).float()
    scaled = (x.float() * TOP[dtype]).div_(torch.where(peak < LEAST_PEAK, 1, peak))
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype), peak * TOP[dtype] / TOP[dtype] ** 2


def rounded(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The values that a weight with this `input_dtype` multiplies."""
    if dtype is None:
        return x
    codes, unit = round_rows(x, dtype)
    return (codes.float() * unit).to(x.dtype)
