"""The CPU path, on torch's packed int4 kernel. That is fast only in bfloat16, which is therefore the compute dtype."""

import torch
from torch import Tensor

from qcompile.formats.bits import pad_to
from qcompile.formats.cpu import block_width, padded_width
from qcompile.formats.format import Format
from qcompile.kernels.reference import core, gather

__all__ = ["core", "gather", "linear"]


def linear(x: Tensor, fmt: Format, parts: list[Tensor], bias: Tensor | None) -> Tensor:
    inputs = pad_to(x.bfloat16(), x.shape[0], padded_width(fmt))
    if fmt.bits == 8:
        inputs = torch.cat([inputs, inputs], dim=1)
    y = torch._weight_int4pack_mm_for_cpu(inputs, parts[0], block_width(fmt), parts[1])
    if y.shape[1] != fmt.N:
        y = y[:, : fmt.N].contiguous()
    y = y.to(x.dtype)
    return y if bias is None else y.add_(bias)
