"""2-bit and 3-bit codes as the 4-bit words that every kernel decodes. `formats/bits.py` has their planes.

The functions name no layout, so Gluon kernels call them too. `widen_kernel` rewrites whole tiles; bytes bound it.
"""

import triton
import triton.language as tl


@triton.jit
def low_bits(low: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The two low bits of every nibble, from half as many words along the last axis."""
    return tl.reshape(tl.join(low, low >> 2), SHAPE) & 0x33333333


@triton.jit
def high_bit(high: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The third, from a quarter as many."""
    return tl.reshape(tl.join(tl.join(high << 2, high), tl.join(high << 1, high >> 1)), SHAPE) & 0x44444444


@triton.jit
def widen_kernel(Wide: tl.tensor, Codes: tl.tensor, tiles: tl.int32, BITS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    tile = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[:, None]
    Codes += tile * (32 * BITS)
    words = low_bits(tl.load(Codes + tl.arange(0, 64)[None, :], mask=tile < tiles), (BLOCK, 128))
    if BITS == 3:
        words |= high_bit(tl.load(Codes + 64 + tl.arange(0, 32)[None, :], mask=tile < tiles), (BLOCK, 128))
    tl.store(Wide + tile * 128 + tl.arange(0, 128)[None, :], words, mask=tile < tiles)
