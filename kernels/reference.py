"""The kernels' three jobs in plain PyTorch, for any layout on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.formats import inputs
from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight, affine_values


def core(fmt: Format, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    return PackedWeight.of(fmt, parts).core(dtype)


def gather(index: Tensor, fmt: Format, parts: list[Tensor], dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    low, high = index.aminmax()
    if low < 0 or high >= fmt.N:
        raise IndexError("index out of range in self")  # torch's own words
    rows = affine_values(fmt, *PackedWeight.of(fmt, parts).affine(index)).to(dtype)
    return rows.mul_(scale).contiguous()


def linear(x: Tensor, fmt: Format, parts: list[Tensor], bias: Tensor | None) -> Tensor:
    return F.linear(inputs.rounded(x, fmt.input_dtype), core(fmt, parts, x.dtype), bias)
