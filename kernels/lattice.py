"""The decode function of `formats/families/lattice.py`. A coordinate `x` becomes the nibble `7.5 + 2 x`.

The table holds `8 + 2 x` before the signs and the quarter. Those nibbles are odd, so an XOR with 14 negates one, and an
XOR with 1 lowers it by a half. A short point's nibble stays `8 + 2 x`.
"""

import triton
import triton.language as tl

from qcompile.kernels.bit_ops import blend, pick_bytes


@triton.jit
def _looked_up(Table: tl.tensor, indices: tl.tensor, c: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    return tl.load(Table + pick_bytes(indices, 0, 0x4440 + c, F).to(tl.uint32), eviction_policy="evict_last")


@triton.jit
def _words(points: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """A cell's words from its four points: in each half, a transpose of 4 x 4 nibbles."""
    first = blend(points[0], points[1] * 16), blend(points[0] >> 4, points[1])
    last = blend(points[2], points[3] * 16), blend(points[2] >> 4, points[3])
    words = ()
    for t in tl.static_range(4):
        words += (pick_bytes(first[t % 2], last[t % 2], 0x7351 if t >= 2 else 0x6240, F),)
    return words


@triton.jit
def _signed(Table: tl.tensor, signs: tl.tensor, indices: tl.tensor, F: tl.constexpr) -> tl.tuple:
    points = ()
    for c in tl.static_range(4):
        flags = signs >> c & 0x11111111
        odd = flags * -0x77777778 >> 31  # The product's top bit is the flags' sum's lowest.
        points += (_looked_up(Table, indices, c, F) ^ flags * 14 ^ odd & 0x1111111F,)
    return _words(points, F)


@triton.jit
def decode(cell: tl.tuple, Table: tl.tensor, F: tl.constexpr) -> tl.tuple:
    terms = (_signed(Table, cell[0], cell[1], F),)
    if len(cell) == 4:
        terms += (_signed(Table, cell[2], cell[3], F),)
    elif len(cell) == 3:
        points = ()
        for c in tl.static_range(4):
            points += (_looked_up(Table + 256, cell[2], c, F),)
        terms += (_words(points, F),)
    return terms
