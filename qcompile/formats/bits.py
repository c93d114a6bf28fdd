"""Small unsigned fields in bytes, lowest bits first: with 4 bits, `[a, b]` is the byte `b << 4 | a`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def pad_to(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """The matrix with zeros below and to the right; the matrix itself if it has that size."""
    extra = (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])
    return F.pad(matrix, extra) if any(extra) else matrix


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 `[..., K]` -> uint8 `[..., K * bits / 8]`."""
    first, *rest = codes.unflatten(-1, (-1, 8 // bits)).unbind(-1)
    packed = first.clone(memory_format=torch.contiguous_format)
    for position, field in enumerate(rest, start=1):
        packed |= field << (position * bits)
    return packed


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-1).flatten(-2)
