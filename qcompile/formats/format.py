"""The description of a packed weight. It fixes the shape and dtype of every part, and holds no data.

A weight `W` has `N` outputs and `K` inputs. Its core is a matrix of codes. On the *grid* "affine",

    C[n, k] = (code[n, k] - zero_point[n, k // group_size]) * scale[n, k // group_size]

and `transforms.py` says how the optional transforms on either side make `W` of `C`. The grids "sparse", "e8p", "nf4",
"fp4" and "e2m1" read their codes as `families/` says, and scale them in the same way. So does "float8", whose codes
are e4m3 numbers.

The other grids restrict the affine one so that tensor cores can multiply it in 8 bits. Such a weight rounds its inputs
too, as `inputs.py` says.

    symmetric   one float32 scale to a row, and the zero point 128
    global      the same, with one scale for all rows
    e4m3        one float32 scale to a row, and the zero point 0; a code stands for the e4m3 number with its bits
    stepped     4 bits. A scale is a whole number of its row's `unit`; `C / unit` fits an int8, for code 0 too
"""

import functools
import json
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

import torch

from qcompile.formats.bits import ceil_div, round_up

LayoutName = Literal["canonical", "tiled", "cpu"]
Grid = Literal["affine", "symmetric", "global", "e4m3", "stepped", "float8", "sparse", "e8p", "nf4", "fp4", "e2m1"]

SCHEMES: dict[str, tuple[int, Grid]] = {
    "int4": (4, "affine"),
    "int8": (8, "affine"),
    "int3": (3, "affine"),
    "int2": (2, "affine"),
    "w8a8": (8, "symmetric"),
    "w8a8-global": (8, "global"),
    "fp8": (8, "e4m3"),
    "w4a8": (4, "stepped"),
    "nf4": (4, "nf4"),
    "fp4": (4, "fp4"),
    "e2m1": (4, "e2m1"),
    "sparse4": (4, "sparse"),
    "e8p": (2, "e8p"),
    "e8p3": (3, "e8p"),
    "e8p4": (4, "e8p"),
}
CODINGS: dict[str, tuple[int, Grid]] = SCHEMES | {"fp8-weights": (8, "float8")}  # the last comes only from checkpoints
PLAIN_BYTES = ("w8a8", "w8a8-global", "fp8")
RESIDUALS = {"e8p": 0.0, "e8p3": 1 / 2.04, "e8p4": 1 / 3.45}  # QuIP#'s
PER_ROW_SCHEMES = (*PLAIN_BYTES, *RESIDUALS)
PER_ROW = -1
GROUP_MULTIPLE = 32
MIXED_COLUMNS = 16
STACK_ROWS = 64  # every layout can be cut at its multiples
TRANSFORMS = ("permuted", "column_scaled", "row_scaled", "input_rotation", "output_rotation")
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class PartSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    row_axis: int | None = 0  # along which the parts of two runs of rows are joined; None if all rows share it


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_group_size(group_size: object) -> None:
    if type(group_size) is not int or (group_size != PER_ROW and (group_size <= 0 or group_size % GROUP_MULTIPLE)):
        raise ValueError(
            f"group_size must be a positive multiple of {GROUP_MULTIPLE} (such as 32, 64 or 128), "
            f"or -1 for one group per row; got {group_size!r}"
        )


def rotated_width(width: int, order: int) -> int:
    """The least power of two times `order` that holds `width`. Order 0 is no rotation."""
    return order << (ceil_div(width, order) - 1).bit_length() if order else width


def _rotation_order(width: int) -> int:
    """The one that costs a square 2-bit weight the fewest bytes, in padding and in the factor."""
    orders = (order for order in range(1, 65) if rotated_width(width, order) % 8 == 0)
    return min(orders, key=lambda order: rotated_width(width, order) * width / 4 + 4 * order**2)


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
    grid: Grid = "affine"
    mixed: bool = False  # after the column scales, each run of `MIXED_COLUMNS` is rotated
    residual: float = 0.0  # the factor on a lattice's second point
    rotated_rows: int = 0  # where the weight is only some rows of a rotated matrix, that matrix's
    first_row: int = 0
    matrices: int = 0  # in a stack of them, each `N` by `K`

    def __post_init__(self) -> None:
        if (self.grid, self.group_size) != ("e2m1", 16):  # NVFP4
            check_group_size(self.group_size)
        if self.bits not in (2, 3, 4, 8):
            raise ValueError(f"codes have 2, 3, 4 or 8 bits; got {self.bits}")
        if (self.bits, self.grid) not in CODINGS.values():
            raise ValueError(f"no scheme has {self.bits}-bit codes on the grid {self.grid!r}")
        if self.scheme in PER_ROW_SCHEMES and self.group_size != PER_ROW:
            raise ValueError(f"{self.scheme} has one scale to a row, so its group_size is -1; got {self.group_size}")
        scales = torch.float32 if self.is_plain_bytes else torch.bfloat16
        if self.input_dtype and (self.scale_dtype, self.zero_dtype) != (scales, torch.uint8):
            raise ValueError(f"{self.scheme} has {dtype_name(scales)} scales and uint8 zero points")
        if self.grid == "float8" and self.scale_dtype != torch.float32:
            raise ValueError(f"{self.scheme} has float32 scales")
        if (self.rotated_rows or self.first_row) and not (
            self.output_rotation and self.first_row + self.N <= self.rotated_rows
        ):
            raise ValueError(
                f"{self.N} rows from {self.first_row} are not rows of a rotated matrix of {self.rotated_rows}"
            )
        if self.N < 1 or self.K < 1:
            raise ValueError(f"a weight needs at least one row and one column; got {self.N} x {self.K}")
        if self.scale_dtype not in FLOAT_DTYPES:
            raise ValueError(f"scale: expected bfloat16, float16 or float32, found {dtype_name(self.scale_dtype)}")
        if self.zero_dtype not in (torch.uint8, *FLOAT_DTYPES):
            raise ValueError(f"zero_point: expected uint8 or a float dtype, found {dtype_name(self.zero_dtype)}")
        if self.mixed and not (self.input_dtype and self.column_scaled and self.K % MIXED_COLUMNS == 0):
            raise ValueError(
                f"mixed columns need rounded inputs, column scales and a multiple of {MIXED_COLUMNS} of them"
            )
        if self.matrices and (self.input_dtype or any(getattr(self, name) for name in TRANSFORMS)):
            raise ValueError(f"a stack of matrices can have neither transforms nor rounded inputs; got {self.scheme}")
        if self.grid == "e8p" and (width := rotated_width(self.K, self.input_rotation)) % 8:
            raise ValueError(f"{self.scheme} codes eight columns at a time, and cannot have {width}")

    @staticmethod
    def of(scheme: str, N: int, K: int, group_size: int, layout: LayoutName = "canonical") -> "Format":
        bits, grid = SCHEMES[scheme]
        if grid == "e8p":
            sides = {"input_rotation": _rotation_order(K), "output_rotation": _rotation_order(N)}
            sides |= {"column_scaled": True, "row_scaled": True}
            return Format(bits, N, K, group_size, layout, grid=grid, residual=RESIDUALS[scheme], **sides)  # type: ignore[arg-type]
        scales = torch.float32 if scheme in PLAIN_BYTES else torch.bfloat16
        return Format(bits, N, K, group_size, layout, scales, grid=grid)

    @functools.cached_property
    def scheme(self) -> str:
        return next(name for name, coding in CODINGS.items() if coding == (self.bits, self.grid))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.matrices, self.N, self.K) if self.matrices else (self.N, self.K)

    @property
    def field_bits(self) -> int:
        """Of a code as kernels decode it. Narrower ones are widened as they are read."""
        return max(self.bits, 4)

    @property
    def is_e4m3(self) -> bool:
        return self.grid in ("e4m3", "float8")

    @property
    def is_plain_bytes(self) -> bool:
        """Whether the codes are multiplied as they are, and scaled afterwards."""
        return self.scheme in PLAIN_BYTES

    @property
    def input_dtype(self) -> torch.dtype | None:
        """What each row of the input is rounded to."""
        if self.grid == "e4m3":
            return torch.float8_e4m3fn
        return torch.int8 if self.grid in ("symmetric", "global", "stepped") else None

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
        return self.scheme if self.scheme in PER_ROW_SCHEMES else f"{self.scheme}/{grouping}"

    @functools.cached_property
    def core(self) -> "Format":
        """One matrix without transforms, at the size that rotations or stacking pad it to."""
        N = self.matrices * round_up(self.N, STACK_ROWS) or self.rotated_rows or self.N
        N, K = rotated_width(N, self.output_rotation), rotated_width(self.K, self.input_rotation)
        coding = self.group_size, self.layout, self.scale_dtype, self.zero_dtype
        return Format(self.bits, N, K, *coding, grid=self.grid, residual=self.residual)

    @functools.cached_property
    def text(self) -> str:
        """The whole record as the string that ops carry; `parse` reads it back."""
        return json.dumps(asdict(self), default=dtype_name, separators=(",", ":"))

    @staticmethod
    @functools.cache
    def parse(text: str) -> "Format":
        fields = json.loads(text)
        return Format(**fields | {key: getattr(torch, fields[key]) for key in ("scale_dtype", "zero_dtype")})
