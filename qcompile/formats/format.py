"""The description of a packed weight. It fixes the shape and dtype of every part, and holds no data.

A weight `W` has `N` outputs and `K` inputs. Its core is a matrix of affine codes,

    C[n, k] = (code[n, k] - zero_point[n, k // group_size]) * scale[n, k // group_size]

and `transforms.py` says how the optional transforms on either side make `W` of `C`.
"""

import functools
import json
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

import torch

from qcompile.formats.bits import ceil_div, round_up

LayoutName = Literal["canonical", "tiled", "cpu"]

PER_ROW = -1
GROUP_MULTIPLE = 32
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class PartSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    row_axis: int = 0  # the axis along which the parts of two runs of rows are joined


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_group_size(group_size: object) -> None:
    if type(group_size) is not int or (group_size != PER_ROW and (group_size <= 0 or group_size % GROUP_MULTIPLE)):
        raise ValueError(
            f"group_size must be a positive multiple of {GROUP_MULTIPLE} (such as 32, 64 or 128), "
            f"or -1 for one group per row; got {group_size!r}"
        )


@dataclass(frozen=True)
class Format:
    bits: int
    N: int
    K: int
    group_size: int
    layout: LayoutName = "canonical"
    scale_dtype: torch.dtype = torch.bfloat16
    zero_dtype: torch.dtype = torch.uint8
    permuted: bool = False
    column_scaled: bool = False
    row_scaled: bool = False
    input_rotation: int = 0  # the order of the rotation's stored factor, or 0 for no rotation
    output_rotation: int = 0

    def __post_init__(self) -> None:
        check_group_size(self.group_size)
        if self.bits not in (4, 8):
            raise ValueError(f"codes have 4 or 8 bits; got {self.bits}")
        if self.N < 1 or self.K < 1:
            raise ValueError(f"a weight needs at least one row and one column; got {self.N} x {self.K}")
        if self.scale_dtype not in FLOAT_DTYPES:
            raise ValueError(f"scale: expected bfloat16, float16 or float32, found {dtype_name(self.scale_dtype)}")
        if self.zero_dtype not in (torch.uint8, *FLOAT_DTYPES):
            raise ValueError(f"zero_point: expected uint8 or a float dtype, found {dtype_name(self.zero_dtype)}")
        for side, width, order in (("input", self.K, self.input_rotation), ("output", self.N, self.output_rotation)):
            if order and (width % order or (width // order).bit_count() != 1):
                raise ValueError(f"{side}_rotation: {width} is not a power of two times the factor's order, {order}")

    @property
    def group_width(self) -> int:
        """Columns to a group. A per-row group is wider than the row, so that it covers any layout's padding."""
        return round_up(self.K, 256) if self.group_size == PER_ROW else self.group_size

    @property
    def groups(self) -> int:
        return ceil_div(self.K, self.group_width)

    @property
    def label(self) -> str:
        """The short name in reports and diffs, the same on every device."""
        grouping = "row" if self.group_size == PER_ROW else f"g{self.group_size}"
        return f"int{self.bits}/{grouping}"

    @functools.cached_property
    def text(self) -> str:
        """The whole record as the string that ops carry; `parse` reads it back."""
        return json.dumps(asdict(self), default=dtype_name, separators=(",", ":"))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Format":
        fields = json.loads(text)
        return Format(**fields | {key: getattr(torch, fields[key]) for key in ("scale_dtype", "zero_dtype")})
