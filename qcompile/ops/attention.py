"""`attention(query, key, value, keys, values, position, mask, scale, ...)`: one decode step over a static KV cache.

The arguments are the fields of `Attention`. The result has the query's shape.
"""

from typing import Any

import torch
from torch import Tensor

from qcompile.formats.format import FLOAT_DTYPES
from qcompile.kernels import dispatch
from qcompile.kernels.fusion import Attention
from qcompile.ops.library import define, define_composite, is_plain_inference

SIGNATURE = (
    "(Tensor query, Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, Tensor position, Tensor mask,"
    " float scale, *, Tensor? cos=None, Tensor? sin=None, float? eps=None, Tensor? query_gain=None,"
    " Tensor? key_gain=None, bool plus_one=False) -> Tensor"
)
WIDEST_HEAD = 256


def _has_dense_caches(step: Attention) -> bool:
    return step.keys.is_contiguous() and step.values.is_contiguous()


def _fits_kernel(step: Attention) -> bool:
    B, heads, L, D = step.keys.shape
    floats = (step.query, step.key, step.value, step.keys, step.values)
    tables = [table for table in (step.cos, step.sin) if table is not None]
    R = tables[0].shape[-1] if tables else 0
    return bool(
        all(tensor.device == step.query.device for tensor in step if isinstance(tensor, Tensor))
        and all(tensor.dtype == step.query.dtype in FLOAT_DTYPES for tensor in floats)
        and step.key.shape == step.value.shape == (B, heads, 1, D)
        and step.query.shape == (B, step.query.shape[1] // heads * heads, 1, D)
        and step.keys.shape == step.values.shape
        and _has_dense_caches(step)
        and (step.position.dtype, step.position.numel(), step.mask.dtype) == (torch.int64, 1, torch.bool)
        and step.mask.shape in ((B, 1, 1, L), (1, 1, 1, L))
        and [table.shape for table in tables] in ([], [(B, 1, 1, R)] * 2, [(1, 1, 1, R)] * 2)
        and all(gain is None or gain.shape == (D,) for gain in (step.query_gain, step.key_gain))
        and R % 2 == 0
        and R <= D <= WIDEST_HEAD
        and L * D < 2**30
    )


def _run(*arguments: Any, **settings: Any) -> Tensor:
    step = Attention(*arguments, **settings)
    return dispatch.attention(step) if _has_dense_caches(step) else step.apply()


# Held to the traced strides, Inductor would compute the mask and the rotary tables again for every layer.
_kernel = define(
    f"_attention{SIGNATURE}",
    _run,
    lambda query, *arguments, **settings: query.new_empty(query.shape),
    torch.Tag.flexible_layout,
)


def _choose(*arguments: Any, **settings: Any) -> Tensor:
    step = Attention(*arguments, **settings)
    if step.query.is_cuda and is_plain_inference(step.query.device, *step) and _fits_kernel(step):
        return _kernel(*arguments, **settings)
    return step.apply()


attention = define_composite(f"attention{SIGNATURE}", _choose)
