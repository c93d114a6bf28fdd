"""Round to nearest, by the quantizer of the format's family."""

import functools

import torch
from torch import Tensor

from qcompile.formats import stacks
from qcompile.formats.families import family_of
from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight, row_runs
from qcompile.formats.transforms import core_of
from qcompile.quantizers import affine, lattice, sparse, table
from qcompile.quantizers.columns import Columns
from qcompile.quantizers.rotations import transform_parts

NO_COLUMNS = Columns()


def quantizer_of(fmt: Format) -> type[affine.Quantizer]:
    return {"affine": affine, "table": table, "sparse": sparse, "lattice": lattice}[family_of(fmt).name].Quantizer


def check_finite(weight: Tensor, name: str) -> None:
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values to quantize")
    if not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values and cannot be quantized")


# Parts made under inference mode could be neither saved for a backward pass nor refilled later.
@torch.inference_mode(False)
@torch.no_grad()
def round_to_nearest(weight: Tensor, fmt: Format, columns: Columns = NO_COLUMNS) -> PackedWeight:
    """Quantizes a finite weight of the format's shape, on its own device."""
    extra = transform_parts(weight, fmt, columns.scale)
    whole = core_of(weight, fmt, extra) if fmt.output_rotation else None

    def core(rows: slice) -> Tensor:
        if fmt.matrices:
            return stacks.core_rows(weight, fmt, rows)
        return core_of(weight[rows], fmt, extra) if whole is None else whole[rows]

    def peaks() -> Tensor:
        return torch.cat([affine.row_peaks(core(rows)) for rows in row_runs(fmt)])

    build, fit = functools.partial(PackedWeight.build, fmt, weight.device), quantizer_of(fmt).fit
    if fmt.is_plain_bytes:
        peak = peaks().amax() if fmt.grid == "global" else None
        return build(lambda rows: affine.round_bytes(core(rows), fmt, peak), **extra)
    if fmt.grid == "stepped":
        unit = affine.row_units(peaks())
        return build(lambda rows: fit(core(rows), fmt, None, unit[rows]), unit=unit, **extra)
    return build(lambda rows: fit(core(rows), fmt.core, None if fmt.input_rotation else columns.importance), **extra)
