"""The GPU's resident layout: tiles of at most 512 bytes, which one warp reads with one or two loads per thread.

    codes       int32 [ceil(N / 16), ceil(K / tile_columns), 8, 16]    or [..., 32 * bits, 1] below 4 stored bits
    scale       [ceil(N / 16), groups, 16]
    zero_point  [ceil(N / 16), groups, 16]                             or else the family's `table`

A tile holds 16 rows by 64 columns (32 at 8 bits), as 8 pairs of rows by 4 cells, whose words the family arranges. A
thread that takes a whole cell meets consecutive inputs, which it can load as vectors. Where cells have three words, the
tile's third words come after all the others. The layout can be cut at any tile along N or K.
"""

import torch
from torch import Tensor

from qcompile.formats.bits import ceil_div, pad_to, round_up
from qcompile.formats.families import family_of
from qcompile.formats.format import Format, PartSpec

TILE_ROWS = 16


def tile_columns(bits: int) -> int:
    return 256 // max(bits, 4)


def _planes(fmt: Format) -> list[int]:
    """The words that a cell has in each."""
    return {2: [2], 3: [2, 1]}.get(family_of(fmt).stored_bits, [4])


def specs(fmt: Format) -> dict[str, PartSpec]:
    strips, words, table = ceil_div(fmt.N, TILE_ROWS), sum(_planes(fmt)), family_of(fmt).table_spec
    tile, by_group = (8, 16) if words == 4 else (32 * words, 1), (strips, fmt.groups, TILE_ROWS)
    return {
        "codes": PartSpec((strips, ceil_div(fmt.K, tile_columns(fmt.bits)), *tile), torch.int32),
        "scale": PartSpec(by_group, fmt.scale_dtype),
    } | ({"zero_point": PartSpec(by_group, fmt.zero_dtype)} if table is None else {"table": table})


def pack(fmt: Format, codes: Tensor, scale: Tensor, zero_point: Tensor) -> dict[str, Tensor | None]:
    strips, family = ceil_div(len(codes), TILE_ROWS), family_of(fmt)
    cells = family.to_cells(pad_to(codes, strips * TILE_ROWS, round_up(fmt.K, tile_columns(fmt.bits)), family.padding))
    planes = cells.view(strips, 8, -1, 4, cells.shape[-1]).transpose(1, 2).split(_planes(fmt), -1)
    tiles = torch.cat([plane.flatten(2) for plane in planes], -1)

    def by_strip(values: Tensor) -> Tensor:
        return pad_to(values, strips * TILE_ROWS, fmt.groups).reshape(strips, TILE_ROWS, -1).mT

    tiles = tiles.unflatten(-1, (8, 16) if cells.shape[-1] == 4 else (-1, 1))
    return {"codes": tiles, "scale": by_strip(scale), "zero_point": by_strip(zero_point), "table": family.table()}


def unpack(fmt: Format, parts: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    strip, within = rows // TILE_ROWS, rows % TILE_ROWS
    pairs, place = (rows // 2).unique(return_inverse=True)
    planes = parts["codes"].flatten(2).split([32 * words for words in _planes(fmt)], -1)
    cells = torch.cat([plane.unflatten(-1, (8, 4, -1))[pairs // 8, :, pairs % 8] for plane in planes], -1)
    codes = family_of(fmt).from_cells(cells.flatten(1, 2))[2 * place + rows % 2, : fmt.K]
    scale = parts["scale"][strip, :, within]
    if "zero_point" not in parts:
        return codes, scale, torch.zeros_like(scale, dtype=torch.uint8)
    return codes, scale, parts["zero_point"][strip, :, within]
