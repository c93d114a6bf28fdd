"""Integer codes with a zero point for each group. The other families change what they must of this one.

Unpacked codes are uint8 `[rows, K]`. A *stream* is each row's codes as bytes, lowest bits first. A *cell* is the part
of a tile that one thread reads: `64 / bits` neighbouring columns of two rows, `a` and `b`, in four words. Word `t` of
a 4-bit cell is

    bit  28      24      20      16      12      8       4       0
         b[2t+9] a[2t+9] b[2t+1] a[2t+1] b[2t+8] a[2t+8] b[2t]   a[2t]

and word `t` of an 8-bit cell is `b[2t+1] a[2t+1] b[2t] a[2t]`. So one mask leaves two neighbouring columns in the two
halves of a register, and a word is what one thread holds of a tensor-core operand. A cell of 2-bit or 3-bit codes is
the 4-bit one, narrowed to as many words by `bits.narrow`.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from qcompile.formats.bits import ceil_div, narrow, pack_bits, pad_to, round_up, unpack_bits, widen
from qcompile.formats.format import Format, PartSpec


@dataclass(frozen=True)
class Affine:
    format: Format
    name: ClassVar[str] = "affine"
    padding: ClassVar[int] = 0  # the code past a weight's edges
    # A cell's fields as (pair, cell, word, half, eight, row), from its codes as (pair, row, cell, eight, word, half).
    field_order: ClassVar[tuple[int, ...]] = (0, 2, 4, 5, 3, 1)

    @property
    def stored_bits(self) -> int:
        return self.format.bits

    @property
    def stream_bytes(self) -> int:
        return ceil_div(self.format.K * self.format.bits, 8)

    @property
    def table_spec(self) -> PartSpec | None:
        """Of the constants that kernels look codes up in. A family has either those or zero points."""
        return None

    def table(self) -> Tensor | None:
        return None

    def levels(self, codes: Tensor, zero_point: Tensor) -> Tensor:
        """The float32 values before their scales. `zero_point` broadcasts to the codes."""
        return (codes.view(torch.float8_e4m3fn) if self.format.is_e4m3 else codes).float() - zero_point

    def stream_levels(self, stream: Tensor, zero_point: Tensor) -> Tensor:
        return self.levels(self.from_stream(stream), zero_point)

    def to_stream(self, codes: Tensor) -> Tensor:
        stream = pack_bits(pad_to(codes, len(codes), round_up(self.format.K, 8)), self.format.bits)
        return stream[:, : self.stream_bytes]

    def from_stream(self, stream: Tensor) -> Tensor:
        return unpack_bits(stream, self.format.bits)[:, : self.format.K]

    def to_cells(self, codes: Tensor) -> Tensor:
        """int32 `[pairs, cells, words]`, from whole tiles of codes."""
        bits = self.format.field_bits
        fields = codes.reshape(len(codes) // 2, 2, -1, 8 // bits, 4, 2).permute(self.field_order)
        words = pack_bits(fields.flatten(2), bits).view(torch.int32)
        return words if self.format.bits >= 4 else narrow(words[..., None], self.format.bits)[..., 0]

    def from_cells(self, cells: Tensor) -> Tensor:
        words = cells if self.format.bits >= 4 else widen(cells[..., None], self.format.bits)[..., 0]
        sizes = (len(cells), 2, -1, 8 // self.format.field_bits, 4, 2)
        fields = unpack_bits(words.contiguous().view(torch.uint8), self.format.field_bits)
        fields = fields.view([sizes[axis] for axis in self.field_order])
        return fields.permute([self.field_order.index(axis) for axis in range(6)]).reshape(2 * len(cells), -1)
