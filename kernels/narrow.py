"""The decode function of 2-bit and 3-bit affine codes. `formats/bits.py` narrows them."""

import triton
import triton.language as tl


@triton.jit
def decode(cell: tl.tuple) -> tl.tuple:
    words = ()
    for t in tl.static_range(4):
        word = cell[t // 2] >> t % 2 * 2 & 0x33333333
        if len(cell) == 3:
            word |= (cell[2] << 2 - t if t < 3 else cell[2] >> 1) & 0x44444444
        words += (word,)
    return (words,)
