"""The decode function of `formats/families/sparse.py`: each kept code goes to its column, and 0 to the others.

One multiplication counts the kept columns before each of eight, and the counts then pick bytes.
"""

import triton
import triton.language as tl

from qcompile.kernels.bit_ops import count_flags, pick_bytes

EIGHTS = tl.constexpr(-0x77777778)  # in every nibble


@triton.jit
def _picked(slots: tl.tensor, choices: tl.tensor, F: tl.constexpr) -> tl.tuple:
    low, high = slots & 0x0F0F0F0F, slots >> 4 & 0x0F0F0F0F
    return pick_bytes(low, high, choices, F), pick_bytes(low, high, choices >> 16, F)


@triton.jit
def _row(slots: tl.tensor, other: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """A row's 16 codes as bytes, in the order of the scan."""
    first, second = (mask & 0x03030303) * 9 & 0x11111111, (mask >> 2 & 0x03030303) * 9 & 0x11111111
    places, dropped = second * 0x11111110 + count_flags(first, F) * 0x11111111, second * -8 + EIGHTS
    near, far = _picked(slots, places | dropped, F), _picked(other, ~places | dropped, F)
    early = _picked(slots, first * 0x11111108 + EIGHTS, F)
    return early[0], early[1], near[0] + far[0], near[1] + far[1]


@triton.jit
def decode(cell: tl.tuple, other: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """The second term is 1 where a column is kept."""
    a, b = _row(cell[0], other[0], cell[2], F), _row(cell[1], other[1], cell[2] >> 4, F)
    codes, kept = (), ()
    for t in tl.static_range(4):
        low, high = a[t & 2] + 16 * b[t & 2], a[t | 1] + 16 * b[t | 1]
        codes += (pick_bytes(low, high, 0x7531 if t % 2 else 0x6420, F),)
        kept += (cell[2] >> t & 0x11111111,)
    return codes, kept
