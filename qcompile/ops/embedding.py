"""`embedding(index, parts, format, dtype, scale, scale_tensor)`: `W[index] * scale`, by the tensor if there is one."""

import torch
from torch import Tensor

from qcompile.formats.format import Format, dtype_name
from qcompile.kernels import dispatch
from qcompile.kernels.routines import by_routine
from qcompile.ops.library import define


def _checked(index: Tensor, parts: list[Tensor], format: str) -> Format:
    fmt = Format.parse(format)
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"embedding: expected int32 or int64 indices, found {dtype_name(index.dtype)}")
    if index.device != parts[0].device:
        raise RuntimeError(f"embedding: the indices are on {index.device} but the table is on {parts[0].device}")
    if fmt.output_rotation:
        raise RuntimeError("embedding: a weight with an output rotation mixes its rows and cannot be a table")
    return fmt


@by_routine
def _run(
    index: Tensor,
    parts: list[Tensor],
    format: str,
    dtype: torch.dtype,
    scale: float = 1.0,
    scale_tensor: Tensor | None = None,
) -> Tensor:
    fmt = _checked(index, parts, format)
    return dispatch.embedding(index, fmt, parts, dtype, scale if scale_tensor is None else scale_tensor)


def _fake(index: Tensor, parts: list[Tensor], format: str, dtype: torch.dtype, *_: object) -> Tensor:
    return index.new_empty((*index.shape, _checked(index, parts, format).K), dtype=dtype)


embedding = define(
    "embedding(Tensor index, Tensor[] parts, str format, ScalarType dtype, float scale=1., Tensor? scale_tensor=None)"
    " -> Tensor",
    _run,
    _fake,
)
