"""`dequantize(parts, format, dtype)`: the float weight in its format's shape, for ops that have no quantized form."""

import torch
from torch import Tensor

from qcompile.formats.format import Format
from qcompile.kernels import dispatch
from qcompile.ops.library import define


def _run(parts: list[Tensor], format: str, dtype: torch.dtype) -> Tensor:
    return dispatch.dequantize(Format.parse(format), parts, dtype)


def _fake(parts: list[Tensor], format: str, dtype: torch.dtype) -> Tensor:
    return parts[0].new_empty(Format.parse(format).shape, dtype=dtype)


dequantize = define("dequantize(Tensor[] parts, str format, ScalarType dtype) -> Tensor", _run, _fake)
