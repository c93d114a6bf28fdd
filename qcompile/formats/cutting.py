"""Some rows or columns of a packed weight, or some matrices of a stack, as a weight with exactly their values."""

import math
from dataclasses import replace

import torch

from qcompile.formats.format import GROUP_MULTIPLE, PER_ROW, Format
from qcompile.formats.packed import PackedWeight, Unpacked, resident_layout


def cut_fault(fmt: Format, axis: int, count: int) -> str | None:
    """Why it cannot be cut into `count` pieces along an axis, counted from the last, whose size `count` divides."""
    if fmt.output_rotation or (axis == -1 and (fmt.input_rotation or fmt.permuted)):
        return "it is rotated or reordered along that axis"
    if axis == -1 and fmt.K // count % GROUP_MULTIPLE:
        return f"a piece would have {fmt.K // count} columns, which is no multiple of {GROUP_MULTIPLE}"
    return None


def cut(weight: PackedWeight, axis: int, index: int, count: int, device: torch.device) -> PackedWeight:
    """One of those pieces. Groups that would straddle a cut become smaller ones with the same scale."""
    whole, size = weight.format, weight.format.shape[axis] // count
    fmt = replace(whole, layout=resident_layout(device), **{("matrices", "N", "K")[axis]: size})  # type: ignore[arg-type]
    own, first_row, columns = slice(index * size, (index + 1) * size), index * fmt.core.N, slice(None)
    if axis == -1:
        fmt = replace(fmt, group_size=PER_ROW if whole.group_size == PER_ROW else math.gcd(whole.group_size, size))
        first_row, columns = 0, own
    groups = ((columns.start or 0) + torch.arange(fmt.groups) * fmt.group_width) // whole.group_width

    def affine(rows: slice) -> Unpacked:
        codes, scale, zero_point = weight.affine(slice(first_row + rows.start, first_row + rows.stop))
        return codes[:, columns], scale[:, groups], zero_point[:, groups]

    along = ("column_scale",) if axis == -1 else ("unit", "row_scale")
    return PackedWeight.build(
        fmt,
        device,
        affine,
        **{name: (each[own] if name in along else each).clone() for name, each in weight.extras.items()},
    )
