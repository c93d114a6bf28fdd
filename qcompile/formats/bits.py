"""Small unsigned fields in bytes, lowest bits first: with 4 bits, `[a, b]` is the byte `b << 4 | a`."""

import functools
import operator

import torch
import torch.nn.functional as F
from torch import Tensor


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def pad_to(matrix: Tensor, rows: int, columns: int, value: float = 0) -> Tensor:
    """The matrix with zeros or a `value` below and to the right; the matrix itself if it has that size."""
    extra = (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])
    return F.pad(matrix, extra, value=value) if any(extra) else matrix


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[..., K]` -> uint8 `[..., K * bits / 8]`."""
    if bits == 3:
        shifts = torch.arange(0, 24, 3, dtype=torch.int32, device=codes.device)
        words = (codes.unflatten(-1, (-1, 8)) << shifts).sum(-1, dtype=torch.int32)
        return torch.stack([words >> shift & 255 for shift in (0, 8, 16)], -1).flatten(-2).to(torch.uint8)
    first, *rest = codes.unflatten(-1, (-1, 8 // bits)).unbind(-1)
    packed = first.clone(memory_format=torch.contiguous_format)
    for position, field in enumerate(rest, start=1):
        packed |= field << (position * bits)
    return packed


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    if bits == 3:
        first, second, third = F.pad(packed, (0, -packed.shape[-1] % 3)).int().unflatten(-1, (-1, 3)).unbind(-1)
        words = first | second << 8 | third << 16
        return torch.stack([(words >> shift & 7).to(torch.uint8) for shift in range(0, 24, 3)], -1).flatten(-2)
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-1).flatten(-2)


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """The table's rows for each row of indices, side by side. A CPU moves a short row fastest as one number."""
    if not table.is_cpu:
        return F.embedding(index.int(), table).flatten(1)
    numbers = table.view({4: torch.int32, 16: torch.complex128}[table[0].nbytes])
    return numbers.T.expand(len(index), -1).gather(1, index.long()).view(table.dtype)


def narrow(words: Tensor, bits: int) -> Tensor:
    """int32 `[..., 4 q, m]`, whose nibbles hold 2 or 3 bits each, as planes `[..., bits * q, m]`.

    In the first `2 q`, a nibble has the two low bits of two words' nibbles. In the last `q`, the third bits of four.
    """
    pairs, fours = words.unflatten(-2, (-1, 2)).unbind(-2), words.unflatten(-2, (-1, 4)).unbind(-2)
    low = pairs[0] & 0x33333333 | (pairs[1] & 0x33333333) << 2
    high = functools.reduce(operator.or_, ((word >> 2 & 0x11111111) << i for i, word in enumerate(fours)))
    return low if bits == 2 else torch.cat([low, high], -2)


def widen(planes: Tensor, bits: int) -> Tensor:
    """Undoes `narrow`."""
    low, high = planes.tensor_split([planes.shape[-2] // bits * 2], -2)
    words = torch.stack([low, low >> 2], -2).flatten(-3, -2).bitwise_and_(0x33333333)
    if bits == 3:
        words |= torch.stack([high << 2, high << 1, high, high >> 1], -2).flatten(-3, -2).bitwise_and_(0x44444444)
    return words
