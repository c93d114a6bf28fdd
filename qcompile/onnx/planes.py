"""A core as ONNX Runtime's 4-bit product reads it: *planes* of nibbles side by side, each of which meets the input.

    core = sum over planes of (nibble - zero_point) * scale   +   offset, for each group

That operator is fast and exact only at 4 bits with integer zero points, so every coding is written this way. Where
planes would take more room than the codes, the file holds the codes and a table, and the runtime looks them up at load.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.formats.bits import pack_bits, pad_to, round_up, unpack_bits
from qcompile.formats.families import family_of
from qcompile.formats.families.lattice import Lattice, points
from qcompile.formats.families.sparse import DROPPED
from qcompile.formats.format import PER_ROW, Format

CPU = torch.device("cpu")


class Planes(NamedTuple):
    """The codes of some planes, and their scales and zero points by group, which broadcast to `[N, groups]`."""

    codes: Tensor  # the planes' bytes `[N, planes, width / 2]`, or else indices `[N, units]` into the table
    table: Tensor | None  # `[entries, planes, bytes]`
    scales: list[Tensor]
    zeros: list[Tensor]


def block_of(fmt: Format) -> int:
    return math.gcd(fmt.group_width, 128, round_up(fmt.K, 32))


def width_of(fmt: Format) -> int:
    return round_up(fmt.K, block_of(fmt))


def _constant(value: int) -> Tensor:
    return torch.full((1, 1), value, dtype=torch.uint8, device=CPU)


def _direct(fmt: Format, nibbles: list[Tensor], scales: list[Tensor], zeros: list[Tensor], bits: int = 4) -> Planes:
    codes = [pack_bits(pad_to(each, len(each), width_of(fmt)), bits) for each in nibbles]
    return Planes(torch.stack(codes, 1), None, scales, zeros)


def _indices(fmt: Format, codes: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    return pack_bits(pad_to(codes, len(codes), width_of(fmt)), bits).view(dtype)


def _every(dtype: torch.dtype, bits: int) -> Tensor:
    """The codes that each index stands for. An int16 below 0 counts from the table's end."""
    return unpack_bits(torch.arange(256**dtype.itemsize, device=CPU).to(dtype)[:, None].view(torch.uint8), bits)


def _digits(fmt: Format, codes: Tensor, scale: Tensor) -> Planes:
    """Levels from a table, in base 16. Four digits hold any to 2**-15 of the largest, and two hold E2M1's exactly."""
    dtype, count = torch.int16 if fmt.bits == 8 else torch.uint8, 2 if fmt.grid == "e2m1" else 4
    every, zero = _every(dtype, fmt.bits), torch.zeros((), device=CPU)
    levels = (
        family_of(Format(fmt.bits, 1, 2, PER_ROW, scale_dtype=torch.float32, grid=fmt.grid))
        .levels(every, zero)
        .nan_to_num(0)
    )
    unit = 2.0 ** math.floor(math.log2(levels.abs().max()) + 1) / (8 * 16 ** (count - 1))
    whole = (levels / unit).round().int() + 8 * 16 ** (count - 1)
    table = torch.stack([pack_bits((whole >> 4 * i & 15).byte(), 4) for i in range(count)], 1)
    zeros = [_constant(8 * (i == count - 1)) for i in range(count)]
    return Planes(_indices(fmt, codes, fmt.bits, dtype), table, [scale * (unit * 16**i) for i in range(count)], zeros)


def _lattice(fmt: Format, codes: Tensor, scale: Tensor) -> tuple[list[Planes], Tensor]:
    """A coordinate is `(nibble - 8) / 2`, and a quarter more where it is an E8P point's."""
    found, offset = [], 0.0
    for bits, index, factor in Lattice(fmt).terms(_indices(fmt, codes, fmt.bits, torch.uint8)):
        quarter = 0.25 * (bits == 16)
        table = pack_bits((8 + 2 * (points(bits, CPU) - quarter)).byte(), 4)[:, None]
        found.append(Planes(index.short() if quarter else index, table, [scale * (factor / 2)], [_constant(8)]))
        offset += factor * quarter
    return found, scale * offset


def planes_of(
    fmt: Format, codes: Tensor, scale: Tensor, zero: Tensor, whole_bytes: bool
) -> tuple[list[Planes], Tensor | None]:
    """And the offsets, if any. With `whole_bytes`, 8-bit affine codes stay as they are."""
    family, scale = family_of(fmt).name, scale.float()
    if family == "lattice":
        return _lattice(fmt, codes, scale)
    if family == "table" or fmt.is_e4m3:
        return [_digits(fmt, codes, scale)], -zero * scale if zero.is_floating_point() else None
    if family == "sparse":
        kept = codes != DROPPED
        if zero.is_floating_point():
            return [_direct(fmt, [codes * kept, kept.byte()], [scale, -zero * scale], [_constant(0)] * 2)], None
        codes = codes.where(kept, zero.repeat_interleave(min(fmt.group_width, fmt.K), 1)[:, : fmt.K])
    offset = None
    if zero.is_floating_point():
        offset, zero = (2 ** (fmt.bits - 1) - zero.float()) * scale, _constant(2 ** (fmt.bits - 1))
    if fmt.bits == 2:
        table = pack_bits(_every(torch.uint8, 2), 4)[:, None]
        return [Planes(_indices(fmt, codes, 2, torch.uint8), table, [scale], [zero])], offset
    if fmt.bits < 8 or whole_bytes:
        return [_direct(fmt, [codes], [scale], [zero], fmt.field_bits)], offset
    return [_direct(fmt, [codes & 15, codes >> 4], [scale, 16 * scale], [zero & 15, zero >> 4])], offset
