"""The tuned kernels' lookup for `formats/families/table.py`. The table is in registers, as its low and high bytes."""

import struct

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from qcompile.formats.families.table import TABLES


def _code(values: list[int]) -> str:
    """PTX that makes two registers of four codes. `$2` has their low three bits, and `$3` picks by the fourth."""
    code = ""
    for name, shift in (("low", 0), ("high", 8)):
        a, b, c, d = struct.unpack("<4I", bytes(value >> shift & 255 for value in values))
        code += f"prmt.b32 a, {a}, {b}, $2; prmt.b32 b, {c}, {d}, $2; prmt.b32 {name}, a, b, $3;"
    return f"{{ .reg .b32 a, b, low, high; {code} prmt.b32 $0, low, high, 0x5140; prmt.b32 $1, low, high, 0x7362; }}"


def _codes(table: tuple[float, ...]) -> tuple[str, ...]:
    """For the two pieces in bfloat16, and for float16."""
    exact = torch.tensor(table, dtype=torch.float32, device="cpu")
    pieces = exact.bfloat16(), (exact - exact.bfloat16()).bfloat16(), exact.half()
    return tuple(_code(piece.view(torch.int16).tolist()) for piece in pieces)


_CODES = {grid: _codes(table) for grid, table in TABLES.items()}


@gluon.constexpr_function
def _lookup_code(grid: str, half: bool, piece: int) -> str:
    return _CODES[grid][2 if half else piece]


@gluon.jit
def lookup(words: gl.tensor, eight: gl.constexpr, F: gl.constexpr, DTYPE: gl.constexpr,
           PIECE: gl.constexpr) -> gl.tuple:  # fmt: skip
    """Eight columns of each cell as floats, for even and odd outputs. Piece 1 is what bfloat16 rounds off piece 0."""
    index, upper = words & 0x77777777, words >> 1 & 0x44444444 | 0x32103210
    code: gl.constexpr = _lookup_code(F.grid, gl.float16 == DTYPE, PIECE)
    given = index >> 16 * eight, upper >> 16 * eight
    return gl.inline_asm_elementwise(code, "=r,=r,r,r", given, (gl.int32, gl.int32), True, 1)
