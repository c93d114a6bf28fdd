"""What the ops call: any rank, stride and transform is reduced here to the matrices that a layout's kernels take."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qcompile.formats import inputs, stacks, transforms
from qcompile.formats.format import Format, LayoutName
from qcompile.formats.packed import PackedWeight, unstacked
from qcompile.formats.stacks import Choice
from qcompile.kernels.fusion import Attention, Epilogue, Layer, Norm


@functools.cache
def _kernels(layout: LayoutName) -> ModuleType:
    """A module with `core`, `gather` and `linear`. Imported late, since only the tiled layout needs Triton."""
    name = {"tiled": "gpu", "cpu": "cpu", "canonical": "reference"}[layout]
    return importlib.import_module(f"qcompile.kernels.{name}")


def _dense(record: Any) -> Any:
    return record._make(field.contiguous() if isinstance(field, Tensor) else field for field in record)


def linear(x: Tensor, fmt: Format, parts: list[Tensor], bias: Tensor | None) -> Tensor:
    shape = (*x.shape[:-1], fmt.N)
    if x.numel() == 0:
        return x.new_empty(shape)
    rows, layer = x.reshape(-1, fmt.K), Layer(fmt, parts, bias)
    if fmt.layout == "tiled" and transforms.specs(fmt) and transforms.fit_fused_kernels(fmt):
        return fused_linear(x, [layer], None, Epilogue())[0]
    if transforms.only_scale_columns(fmt):
        rows = transforms.scale_columns(rows, layer.columns, fmt.mixed)
    else:
        rows = transforms.transform_input(rows, fmt, PackedWeight.of(fmt, parts).parts).to(x.dtype)
    multiply = functools.partial(_kernels(fmt.layout).linear, rows.contiguous(), fmt.core, layer.core.parts)
    if transforms.has_output_transform(fmt):
        y = transforms.transform_output(multiply(None), fmt, PackedWeight.of(fmt, parts).parts)
        return (y if bias is None else y + bias).to(x.dtype).contiguous().view(shape)
    return multiply(None if bias is None else bias.contiguous()).view(shape)


def fused_linear(x: Tensor, layers: list[Layer], norm: Norm | None, epilogue: Epilogue) -> list[Tensor]:
    """For the tiled layout alone."""
    shapes = [(*x.shape[:-1], N) for N in epilogue.widths(layers)]
    if x.numel() == 0:
        return [x.new_empty(shape) for shape in shapes]
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    layers, norm, epilogue = list(map(_dense, layers)), norm and _dense(norm), _dense(epilogue)
    ys = _kernels("tiled").fused_linear(rows, layers, norm, epilogue)
    return [y.view(shape) for y, shape in zip(ys, shapes, strict=True)]


def _by_matrix(x: Tensor, fmt: Format, parts: list[Tensor], choice: Choice, width: int, product: Callable) -> Tensor:
    """Calls `product` once for each matrix that has rows."""
    y, indices = x.new_empty((len(x), width)), choice.indices(len(x), fmt.matrices)
    for index, rows in enumerate(indices.argsort().split(indices.bincount().tolist())):
        if len(rows):
            y[rows] = product(x[rows], *stacks.matrix_of(fmt, parts, index))[:, :width]
    return y


def stacked_linear(x: Tensor, fmt: Format, parts: list[Tensor], choice: Choice) -> Tensor:
    if fmt.layout == "tiled" and len(x):
        return _kernels("tiled").stacked_linear(x.contiguous(), Layer(fmt, parts), _dense(choice))
    return _by_matrix(x, fmt, parts, choice, fmt.N, functools.partial(linear, bias=None))


def stacked_gradient(grad: Tensor, fmt: Format, parts: list[Tensor], choice: Choice) -> Tensor:
    def product(rows: Tensor, *matrix: Any) -> Tensor:
        return rows @ dequantize(matrix[0], matrix[1], grad.dtype)[: fmt.N]

    return _by_matrix(grad, fmt, parts, choice, fmt.K, product)


def add_norm(x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    if x.numel() == 0:
        return x.new_empty(x.shape)
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return _kernels("tiled").normed(rows, _dense(norm), residual.contiguous()).view(x.shape)


def round_matrix(y: Tensor, x: Tensor, peak: Tensor) -> None:
    if x.is_cuda:
        _kernels("tiled").round_matrix(y, x, peak)
    else:
        y.copy_(inputs.round_rows(x, torch.int8, peak)[0])


def rotate(x: Tensor, factor: Tensor | None, scale: float, transposed: bool) -> Tensor:
    if x.is_cuda and x.numel():
        rows, factor = x.reshape(-1, x.shape[-1]).contiguous(), None if factor is None else factor.contiguous()
        return _kernels("tiled").rotate(rows, factor, scale, transposed).view(x.shape)
    factor = x.new_ones((1, 1), dtype=torch.float32) if factor is None else factor
    return transforms.rotate(x.float(), (factor.T if transposed else factor) * scale).to(x.dtype).contiguous()


def attention(step: Attention) -> Tensor:
    return importlib.import_module("qcompile.kernels.gpu_attention").attention(step)


def argmax(x: Tensor) -> Tensor:
    return importlib.import_module("qcompile.kernels.argmax").argmax(x) if x.is_cuda else x.argmax(-1, keepdim=True)


def embedding(index: Tensor, fmt: Format, parts: list[Tensor], dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    shape = (*index.shape, fmt.K)
    if index.numel() == 0:
        return index.new_empty(shape, dtype=dtype)
    index = index.contiguous().view(-1)
    if not transforms.specs(fmt):
        return _kernels(fmt.layout).gather(index, fmt, parts, dtype, scale).view(shape)
    named = PackedWeight.of(fmt, parts).parts
    rows = _kernels(fmt.layout).gather(index, *Layer(fmt, parts).core[:2], torch.float32, 1.0)
    rows = transforms.restore_columns(rows, fmt, named)
    if fmt.row_scaled:
        rows = rows * named["row_scale"][index, None]
    return rows.to(dtype).mul_(scale).contiguous().view(shape)


def dequantize(fmt: Format, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    if not transforms.specs(fmt):
        return unstacked(_kernels(fmt.layout).core(fmt.core, parts, dtype), fmt)
    core = _kernels(fmt.layout).core(*Layer(fmt, parts).core[:2], torch.float32)
    return transforms.restore(core, fmt, PackedWeight.of(fmt, parts).parts).to(dtype).contiguous()
