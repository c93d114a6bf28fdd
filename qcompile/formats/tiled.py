"""The GPU's resident layout: tiles of 512 bytes, which one warp reads with one 16-byte load per thread.

    codes       int32 [ceil(N / 16), ceil(K / tile_columns), 8, 16]
    scale       [ceil(N / 16), groups, 16]
    zero_point  [ceil(N / 16), groups, 16]

A tile holds 16 rows by `256 / bits` columns, as 8 pairs of rows by 4 cells. A cell is four words and holds
`64 / bits` neighbouring columns of its two rows, `a` and `b`. Word `t` of a 4-bit cell is

    bit  28      24      20      16      12      8       4       0
         b[2t+9] a[2t+9] b[2t+1] a[2t+1] b[2t+8] a[2t+8] b[2t]   a[2t]

and word `t` of an 8-bit cell is `b[2t+1] a[2t+1] b[2t] a[2t]`. So one mask leaves two neighbouring columns in the two
halves of a register, and a word is what one thread holds of a tensor-core operand. A thread that takes a whole cell
instead meets consecutive inputs, which it can load as vectors. The layout can be cut at any tile along N or K.

A tile of 2-bit or 3-bit codes is the 4-bit tile's 128 words, narrowed to 64 or 96 by `bits.narrow`.
"""

import torch
from torch import Tensor

from qcompile.formats.bits import ceil_div, narrow, pack_bits, pad_to, round_up, unpack_bits, widen
from qcompile.formats.format import Format, PartSpec

TILE_ROWS = 16


def tile_columns(bits: int) -> int:
    return 256 // max(bits, 4)


def specs(fmt: Format) -> dict[str, PartSpec]:
    strips, tile = ceil_div(fmt.N, TILE_ROWS), (8, 16) if fmt.bits >= 4 else (32 * fmt.bits, 1)
    return {
        "codes": PartSpec((strips, ceil_div(fmt.K, tile_columns(fmt.bits)), *tile), torch.int32),
        "scale": PartSpec((strips, fmt.groups, TILE_ROWS), fmt.scale_dtype),
        "zero_point": PartSpec((strips, fmt.groups, TILE_ROWS), fmt.zero_dtype),
    }


def pack(fmt: Format, codes: Tensor, scale: Tensor, zero_point: Tensor) -> dict[str, Tensor]:
    strips = ceil_div(len(codes), TILE_ROWS)
    codes = pad_to(codes, strips * TILE_ROWS, round_up(fmt.K, tile_columns(fmt.bits)))
    # (strip, pair, row, cell, eight, word, half) -> (strip, pair, cell, word, half, eight, row)
    fields = codes.reshape(strips, 8, 2, -1, 8 // fmt.field_bits, 4, 2).permute(0, 1, 3, 5, 6, 4, 2)
    words = pack_bits(fields.flatten(2), fmt.field_bits).view(torch.int32)

    def by_strip(values: Tensor) -> Tensor:
        return pad_to(values, strips * TILE_ROWS, fmt.groups).reshape(strips, TILE_ROWS, -1).mT

    tiles = words.view(strips, 8, -1, 16).transpose(1, 2)
    tiles = tiles if fmt.bits >= 4 else narrow(tiles.flatten(2)[..., None], fmt.bits)
    return {"codes": tiles, "scale": by_strip(scale), "zero_point": by_strip(zero_point)}


def unpack(fmt: Format, parts: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    strip, within = rows // TILE_ROWS, rows % TILE_ROWS
    tiles, place = parts["codes"], strip
    if fmt.bits < 4:
        needed, place = strip.unique(return_inverse=True)
        tiles = widen(tiles[needed], fmt.bits).view(len(needed), -1, 8, 16)
    fields = unpack_bits(tiles.view(torch.uint8)[place, :, within // 2].flatten(1), fmt.field_bits)
    # (cell, word, half, eight, row), then this row's fields as (cell, eight, word, half)
    fields = fields.unflatten(1, (-1, 4, 2, 8 // fmt.field_bits, 2))
    codes = torch.where((within % 2 == 1).view(-1, 1, 1, 1, 1), fields[..., 1], fields[..., 0]).permute(0, 1, 4, 2, 3)
    return codes.flatten(1)[:, : fmt.K], parts["scale"][strip, :, within], parts["zero_point"][strip, :, within]
