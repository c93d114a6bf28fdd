"""The values of a weight's transforms. Random rotations spread its outliers, and leave entries that look Gaussian.

They are seeded by the width alone, so linears that read one input get the same ones, on any device.
"""

import torch
from torch import Tensor

from qcompile.formats.format import Format
from qcompile.formats.transforms import Parts
from qcompile.quantizers.affine import row_peaks


def _drawn(width: int, order: int, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Signs, and an orthogonal factor."""
    seeded = torch.Generator().manual_seed(2 * width + side)
    signs = torch.randint(2, (width,), generator=seeded, device="cpu") * 2 - 1
    factor = torch.linalg.qr(torch.randn(order, order, generator=seeded, dtype=torch.float64, device="cpu")).Q
    return signs.to(device), factor.float().contiguous().to(device)


def transform_parts(weight: Tensor, fmt: Format, columns: Tensor | None) -> Parts:
    """For a format that fused kernels take. `columns` are the sizes of its column scales."""
    if not fmt.input_rotation:
        return {} if columns is None else {"column_scale": columns.to(fmt.scale_dtype, copy=True)}
    column_signs, input_rotation = _drawn(fmt.K, fmt.input_rotation, 0, weight.device)
    row_signs, output_rotation = _drawn(fmt.N, fmt.output_rotation, 1, weight.device)
    column_scale = (column_signs if columns is None else column_signs * columns.abs()).to(fmt.scale_dtype)
    # The rotation gives every row of the core one error. With these scales, the sum of their squares is least.
    rows = weight.float().div(column_scale)
    sizes = rows.div_(row_peaks(rows).amax()).norm(dim=1)
    row_scale = row_signs * (sizes / sizes.amax()).nan_to_num(0).sqrt()
    rotations = {"input_rotation": input_rotation, "output_rotation": output_rotation}
    return {"column_scale": column_scale, **rotations, "row_scale": row_scale}
