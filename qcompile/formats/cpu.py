"""The CPU's resident layout: what torch's packed int4 kernel reads.

That kernel computes `(nibble - 8) * scale + offset` in blocks of 32 to 256 columns. torch's int8 kernel knows neither
groups nor zero points, so an 8-bit weight is stored as two planes of nibbles side by side, high then low, and meets
its input twice: `(code - zero) * s = (high - zero // 16) * 16 s + (low - zero % 16) * s`.

    codes   uint8 [N padded to 64, planes * K padded to a block / 2]   in an order that depends on the processor
    table   bfloat16 [blocks, N padded to 64, 2]                       scale and offset

The table loses nothing of bfloat16 scales and integer zero points. Other kinds are also kept as they came.

2-bit and 3-bit codes are those nibbles, narrowed band by band, and are widened for each call. That adds 8 to each,
which keeps the offset small, and so its rounding error too.

Codes that are multiplied as they are need none of this. They are int8 `[N, K padded]`, less their zero point.
torch has no kernel for the other families or for float8, which keep the canonical layout.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from qcompile.formats import canonical
from qcompile.formats.bits import narrow, pad_to, round_up, widen
from qcompile.formats.families import family_of
from qcompile.formats.format import GROUP_MULTIPLE, Format, PartSpec

BAND_ROWS = 64  # torch interleaves rows in bands of 64 (AVX-512) or 32


def padded_width(fmt: Format) -> int:
    return round_up(fmt.K, GROUP_MULTIPLE)


def block_width(fmt: Format) -> int:
    return math.gcd(fmt.group_width, padded_width(fmt), 256)


def is_canonical(fmt: Format) -> bool:
    return family_of(fmt).name != "affine" or fmt.grid == "float8"


def _table_is_exact(fmt: Format) -> bool:
    return fmt.scale_dtype == torch.bfloat16 and fmt.zero_dtype == torch.uint8


def specs(fmt: Format) -> dict[str, PartSpec]:
    if is_canonical(fmt):
        return canonical.specs(fmt)
    if fmt.is_plain_bytes:
        return canonical.specs(fmt) | {"codes": PartSpec((fmt.N, padded_width(fmt)), torch.int8)}
    rows, columns = round_up(fmt.N, BAND_ROWS), fmt.field_bits // 4 * padded_width(fmt)
    packed = {
        "codes": PartSpec((rows, columns * min(fmt.bits, 4) // 8), torch.uint8),
        "table": PartSpec((columns // block_width(fmt), rows, 2), torch.bfloat16, row_axis=1),
    }
    if _table_is_exact(fmt):
        return packed
    return packed | {name: canonical.specs(fmt)[name] for name in ("scale", "zero_point")}


def _by_band(codes: Tensor, planes: int, change: Callable[[Tensor, int], Tensor], bits: int) -> Tensor:
    words = codes.view(len(codes) // BAND_ROWS, planes, -1).view(torch.int32)
    return change(words, bits).view(torch.uint8).view(len(codes), -1)


def nibbles_of(fmt: Format, codes: Tensor) -> Tensor:
    """Whole bands of codes, as torch's kernel reads them."""
    return codes if fmt.bits >= 4 else _by_band(codes, fmt.bits, widen, fmt.bits).bitwise_or_(0x88)


def pack(fmt: Format, codes: Tensor, scale: Tensor, zero_point: Tensor) -> dict[str, Tensor]:
    if is_canonical(fmt):
        return canonical.pack(fmt, codes, scale, zero_point)
    if fmt.is_plain_bytes:
        signed = pad_to(codes - zero_point, len(codes), padded_width(fmt)).view(torch.int8)
        return {"codes": signed, "scale": scale, "zero_point": zero_point}
    rows, width = round_up(len(codes), BAND_ROWS), padded_width(fmt)
    group = torch.arange(0, width, block_width(fmt), device=codes.device) // fmt.group_width
    nibbles = pad_to(codes, rows, width)
    step, zero = (pad_to(values.float(), rows, fmt.groups)[:, group] for values in (scale, zero_point))
    if fmt.bits == 8:
        nibbles = torch.cat([nibbles >> 4, nibbles & 15], dim=1)
        step, zero = torch.cat([16 * step, step], dim=1), torch.cat([zero // 16, zero % 16], dim=1)
    zero = zero + 8 if fmt.bits < 4 else zero
    pairs = torch._convert_weight_to_int4pack_for_cpu(nibbles.int().contiguous(), 1)
    packed = {
        "codes": pairs if fmt.bits >= 4 else _by_band(pairs, 4, narrow, fmt.bits),
        "table": torch.stack([step.T, ((8 - zero) * step).T], dim=-1).bfloat16(),
    }
    return packed if _table_is_exact(fmt) else {"scale": scale, "zero_point": zero_point} | packed


@functools.cache
def _interleaving() -> tuple[int, list[int]]:
    """This processor's band height, and each row's place among the nibbles of a band's column. Asks torch's packer."""
    probes = torch.eye(BAND_ROWS, dtype=torch.int32, device="cpu")[:, :, None].repeat(1, 1, 2)
    packed = torch.stack([torch._convert_weight_to_int4pack_for_cpu(probe, 1).flatten() for probe in probes])
    places = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).nonzero()[:, 1].view(BAND_ROWS, 2)
    band = int(places[0, 1] - places[0, 0])
    return band, places[:band, 0].tolist()


def _zero_points(step: Tensor, offset: Tensor) -> Tensor:
    return 8 - (offset / step).nan_to_num(0.0)


def decode_transposed(fmt: Format, codes: Tensor, table: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
    """Whole bands of the core, as `[K padded, rows]`, which is how their nibbles lie."""
    band, places = _interleaving()
    planes, width = fmt.field_bits // 4, padded_width(fmt)
    pairs = nibbles_of(fmt, codes[rows]).view(-1, planes, width, band // 2).permute(1, 2, 0, 3).contiguous()
    low, high = pairs & 15, pairs >> 4
    if planes == 2:
        low, high = low[0] << 4 | low[1], high[0] << 4 | high[1]
    nibbles = torch.stack([low, high], -1) if places[1] == 1 else torch.cat([low, high], -1)
    step, offset = table[:, rows].float().unflatten(0, (planes, -1))[:, :, None].unbind(-1)
    zero = _zero_points(step, offset)
    zero = zero.round_() if fmt.zero_dtype == torch.uint8 else zero
    zero = zero[0] if planes == 1 else 16 * zero[0] + zero[1]
    exact = dtype if fmt.zero_dtype == torch.uint8 else torch.float32
    values = nibbles.view(len(zero), block_width(fmt), -1).to(exact)
    return values.sub_(zero.to(exact)).mul_(step[-1].to(exact)).flatten(0, 1).to(dtype)


def unpack(fmt: Format, parts: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if is_canonical(fmt):
        return canonical.unpack(fmt, parts, rows)
    if fmt.is_plain_bytes:
        zero_point = parts["zero_point"][rows]
        return parts["codes"][rows, : fmt.K].view(torch.uint8) + zero_point, parts["scale"][rows], zero_point
    band, places = _interleaving()
    place = rows.new_tensor(places)[rows % band]
    width, pairs, at = padded_width(fmt), parts["codes"], rows
    if fmt.bits < 4:
        needed, at = (rows // BAND_ROWS).unique(return_inverse=True)
        pairs = nibbles_of(fmt, pairs.unflatten(0, (-1, BAND_ROWS))[needed].flatten(0, 1))
        at = at * BAND_ROWS + rows % BAND_ROWS
    pairs = pairs.view(-1, fmt.field_bits // 4 * width, band // 2)[at // band, :, place // 2]
    codes = (pairs >> (place % 2 * 4).to(torch.uint8)[:, None]) & (15 if fmt.bits >= 4 else 7)
    if fmt.bits == 8:
        codes = codes[:, :width] << 4 | codes[:, width:]
    if not _table_is_exact(fmt):
        return codes[:, : fmt.K], parts["scale"][rows], parts["zero_point"][rows]
    table = parts["table"][:, rows].unflatten(0, (fmt.field_bits // 4, -1))[:, :: fmt.group_width // block_width(fmt)]
    step, offset = table.float().transpose(1, 2).unbind(-1)  # [plane, row, group]
    zero = _zero_points(step, offset).round().to(torch.uint8) - 8 * (fmt.bits < 4)
    return codes[:, : fmt.K], step[-1].bfloat16(), zero[0] << 4 | zero[1] if fmt.bits == 8 else zero[0]
