"""4-bit codes that pick one of 16 values.

A byte of a cell holds the two columns of one register. Word `t` is

    bit  28      24      20      16      12      8       4       0
         b[2t+9] b[2t+8] a[2t+9] a[2t+8] b[2t+1] b[2t]   a[2t+1] a[2t]
"""

import functools

import torch
from torch import Tensor

from qcompile.formats.bits import look_up, pad_to, round_up, unpack_bits
from qcompile.formats.families.affine import Affine
from qcompile.formats.format import PartSpec


def _signed(*magnitudes: float) -> tuple[float, ...]:
    return (*magnitudes, *(-each for each in magnitudes))


TABLES = {
    "nf4": (
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ),
    "fp4": _signed(*(each / 12 for each in (0, 0.0625, 8, 12, 4, 6, 2, 3))),  # bitsandbytes'
    "e2m1": _signed(0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0),  # of MXFP4 and NVFP4
}


@functools.cache
def _fours(grid: str, device: torch.device) -> Tensor:
    """The values of the four codes in any two bytes."""
    every = torch.arange(2**16, device=device).short().view(torch.uint8)
    return torch.tensor(TABLES[grid], dtype=torch.float32, device=device)[unpack_bits(every, 4).long()].view(-1, 4)


class Table(Affine):
    name = "table"
    field_order = (0, 2, 4, 3, 1, 5)

    @property
    def table_spec(self) -> PartSpec:
        return PartSpec((16,), torch.float32, None)

    def table(self) -> Tensor:
        return torch.tensor(TABLES[self.format.grid], dtype=torch.float32, device="cpu")

    def levels(self, codes: Tensor, zero_point: Tensor) -> Tensor:
        return self.stream_levels(self.to_stream(codes), zero_point)

    def stream_levels(self, stream: Tensor, zero_point: Tensor) -> Tensor:
        fours = pad_to(stream, len(stream), round_up(stream.shape[1], 2)).flatten().view(torch.uint16)
        return look_up(_fours(self.format.grid, stream.device), fours.view(len(stream), -1))[:, : self.format.K]
