"""The layout that no kernel dictates, for files and for devices without kernels of their own.

codes       uint8 [N, ceil(K * bits / 8)]   each row a bit stream, lowest bits first
scale       [N, groups]
zero_point  [N, groups]
"""

import torch
from torch import Tensor

from qcompile.formats.bits import ceil_div, pack_bits, pad_to, round_up, unpack_bits
from qcompile.formats.format import Format, PartSpec


def specs(fmt: Format) -> dict[str, PartSpec]:
    return {
        "codes": PartSpec((fmt.N, ceil_div(fmt.K * fmt.bits, 8)), torch.uint8),
        "scale": PartSpec((fmt.N, fmt.groups), fmt.scale_dtype),
        "zero_point": PartSpec((fmt.N, fmt.groups), fmt.zero_dtype),
    }


def pack(fmt: Format, codes: Tensor, scale: Tensor, zero_point: Tensor) -> dict[str, Tensor]:
    stream = pack_bits(pad_to(codes, len(codes), round_up(fmt.K, 8)), fmt.bits)
    return {"codes": stream[:, : ceil_div(fmt.K * fmt.bits, 8)], "scale": scale, "zero_point": zero_point}


def unpack(fmt: Format, parts: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return unpack_bits(parts["codes"][rows], fmt.bits)[:, : fmt.K], parts["scale"][rows], parts["zero_point"][rows]
