"""The layout that no kernel dictates, for files and for devices without kernels of their own.

codes       uint8 [N, bytes]   each row's stream, as its family says
scale       [N, groups]
zero_point  [N, groups]        if the family has them
"""

import torch
from torch import Tensor

from qcompile.formats.families import family_of
from qcompile.formats.format import Format, PartSpec


def specs(fmt: Format) -> dict[str, PartSpec]:
    family = family_of(fmt)
    return {
        "codes": PartSpec((fmt.N, family.stream_bytes), torch.uint8),
        "scale": PartSpec((fmt.N, fmt.groups), fmt.scale_dtype),
    } | ({} if family.table_spec else {"zero_point": PartSpec((fmt.N, fmt.groups), fmt.zero_dtype)})


def pack(fmt: Format, codes: Tensor, scale: Tensor, zero_point: Tensor) -> dict[str, Tensor]:
    return {"codes": family_of(fmt).to_stream(codes), "scale": scale, "zero_point": zero_point}


def unpack(fmt: Format, parts: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scale = parts["scale"][rows]
    zero_point = parts["zero_point"][rows] if "zero_point" in parts else torch.zeros_like(scale, dtype=torch.uint8)
    return family_of(fmt).from_stream(parts["codes"][rows]), scale, zero_point
