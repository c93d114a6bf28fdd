"""Instructions on int32 words that Triton lacks. Without `F.ptx` they are spelled out in plain arithmetic."""

import triton
import triton.language as tl


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Each of the four low nibbles picks one of the eight bytes. From 8 up it gives 0, if that byte is below 128."""
    if F.ptx:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1
        )
    else:
        picked = 0
        for i in tl.static_range(4):
            choice = choices >> 4 * i & 15
            picked |= tl.where(choice < 8, tl.where(choice < 4, low, high) >> choice % 4 * 8 & 255, 0) << 8 * i
        return picked


@triton.jit
def count_flags(flags: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The sum of eight nibbles that are each 0 or 1."""
    if F.ptx:
        return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [flags], tl.int32, True, 1)
    else:
        return flags * 0x11111111 >> 28 & 15


@triton.jit
def blend(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Each byte's low nibble from one word, and its high nibble from the other."""
    return (low ^ high) & 0x0F0F0F0F ^ high
