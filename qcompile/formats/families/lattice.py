"""QuIP#'s E8P codebook: 16 bits stand for 8 columns, as a point of the E8 lattice moved by a quarter.

A code's high byte picks one of 256 vectors of magnitudes, and its low byte holds the signs and the quarter's. With 3
or 4 bits a weight, a second code adds `residual` times a short lattice point (8 bits) or another E8P point (16 bits).

In a stream, each 8 columns are a little-endian code and then the second one. A cell holds four codes `c`, of row `a`
and `b` for its first eight columns and then for its last: one word with sign bit `i` at bit `4 i + c`, and one with
the high bytes. The second codes follow in the same way, or as one word of bytes.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qcompile.formats.bits import look_up, pack_bits, unpack_bits
from qcompile.formats.families.affine import Affine
from qcompile.formats.format import PartSpec

SIGN_BITS = (0, 4, 1, 5, 2, 6, 3, 7)  # of each coordinate
# The 29 vectors of squared norm 12. From the top bit, a coordinate is 3/2 where its bit is set, and else 1/2.
LONGEST = bytes.fromhex("8F4F2F1FECEAE6E9E5E3DCDAD6D9D5D3BCBAB6B9B5737C7A76797537CE")


def _floats(rows: Sequence[Sequence[float]], device: torch.device) -> Tensor:
    return torch.tensor(rows, dtype=torch.float32, device=device)


@functools.cache
def magnitudes(device: torch.device) -> Tensor:
    """`[256, 8]`."""
    short = [row for row in itertools.product((0.5, 1.5, 2.5), repeat=8) if sum(each**2 for each in row) <= 10]
    return _floats([*short, *([0.5 + (byte >> 7 - i & 1) for i in range(8)] for byte in LONGEST)], device)


@functools.cache
def short_points(device: torch.device) -> Tensor:
    """`[256, 8]`: the lattice's points of squared norm 0 and 2, and 15 of squared norm 4."""
    whole = [row for row in itertools.product((-1, 0, 1), repeat=8) if row.count(0) in (6, 8)]
    halves = [row for row in itertools.product((-0.5, 0.5), repeat=8) if sum(row) % 2 == 0]
    axes = [[size * (i == j) for j in range(8)] for size in (2, -2) for i in range(8)]
    return _floats([*whole, *halves, *axes[:15]], device)


def _even_points(device: torch.device) -> Tensor:
    """The magnitudes, with the last coordinate negated where their sum is odd."""
    points = magnitudes(device).clone()
    points[:, 7] *= 1 - 2 * (points.sum(1) % 2)
    return points


def e8p_codebook(sign_bits: Sequence[int] = SIGN_BITS, device: torch.device | str = "cpu") -> Tensor:
    """The float32 points `[65536, 8]`, by code. `sign_bits` says which bit of a code negates each coordinate."""
    if sorted(sign_bits) != list(range(8)):
        raise ValueError(f"sign_bits is an order of 0 to 7; got {sign_bits!r}")
    bits = unpack_bits(torch.arange(256, device=device).byte()[:, None], 1).float()
    odd = bits.sum(1, keepdim=True) % 2
    bits[:, :1] = (bits[:, :1] + odd) % 2
    return (_even_points(bits.device)[:, None] * (1 - 2 * bits[:, list(sign_bits)]) + 0.25 - odd / 2).flatten(0, 1)


@functools.cache
def points(bits: int, device: torch.device) -> Tensor:
    """Those that a code of 8 or 16 bits picks from."""
    return short_points(device) if bits == 8 else e8p_codebook(device=device)


@functools.cache
def _halves(bits: int, device: torch.device) -> Tensor:
    """The points in float16, which holds them exactly."""
    return points(bits, device).half()


def _sign_words(codes: Tensor) -> Tensor:
    """Bytes `[..., 4, 2]` as two words."""
    return torch.cat([pack_bits(unpack_bits(codes[..., :1], 1).mT.flatten(-2), 1), codes[..., 1]], -1)


def _sign_bytes(words: Tensor) -> Tensor:
    low = pack_bits(unpack_bits(words[..., :4], 1).unflatten(-1, (8, 4)).mT, 1)
    return torch.cat([low, words[..., 4:, None]], -1)


class Lattice(Affine):
    """An unpacked code is just a column's share of the stream's bits."""

    name = "lattice"

    @property
    def table_spec(self) -> PartSpec:
        return PartSpec((512 if self.format.bits == 3 else 256,), torch.int32, None)

    def table(self) -> Tensor:
        """The even points, then the short ones. A coordinate is the nibble `8 + 2 x`, at its sign bit's place."""
        cpu = torch.device("cpu")
        rows = torch.cat([_even_points(cpu), *[short_points(cpu)] * (self.format.bits == 3)])
        return pack_bits((8 + 2 * rows[:, list(map(SIGN_BITS.index, range(8)))]).byte(), 4).view(torch.int32)[:, 0]

    def levels(self, codes: Tensor, zero_point: Tensor) -> Tensor:
        return self.stream_levels(self.to_stream(codes), zero_point)

    def terms(self, stream: Tensor) -> Iterator[tuple[int, Tensor, float]]:
        """For the first codes and any second ones: their bits, their values `[rows, K / 8]`, and their factor."""
        codes = stream.unflatten(1, (-1, self.format.bits)).split(2, -1)
        for code, factor in zip(codes, (1.0, self.format.residual), strict=False):
            is_short = code.shape[-1] == 1
            yield 8 * code.shape[-1], code[..., 0] if is_short else code[..., 0] | code[..., 1].int() << 8, factor

    def stream_levels(self, stream: Tensor, zero_point: Tensor) -> Tensor:
        first, *second = (look_up(_halves(bits, stream.device), index).float() for bits, index, _ in self.terms(stream))
        return first.add_(second[0], alpha=self.format.residual) if second else first

    def to_cells(self, codes: Tensor) -> Tensor:
        # (pair, row, cell, eight, byte) -> (pair, cell, eight and row, byte)
        stream = pack_bits(codes, self.format.bits).view(len(codes) // 2, 2, -1, 2, self.format.bits)
        each = stream.permute(0, 2, 3, 1, 4).flatten(2, 3).split(2, -1)
        words = [_sign_words(code) if code.shape[-1] == 2 else code[..., 0] for code in each]
        return torch.cat(words, -1).view(torch.int32)

    def from_cells(self, cells: Tensor) -> Tensor:
        each = cells.contiguous().view(torch.uint8).split(8, -1)
        stream = torch.cat([_sign_bytes(words) if words.shape[-1] == 8 else words[..., None] for words in each], -1)
        stream = stream.unflatten(2, (2, 2)).permute(0, 3, 1, 2, 4).reshape(2 * len(cells), -1)
        return unpack_bits(stream, self.format.bits)
