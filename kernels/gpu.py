"""Launchers for the tiled layout: pick the kernel for the row count and the card, allocate, and launch."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.formats.bits import ceil_div
from qcompile.formats.format import Format
from qcompile.formats.tiled import TILE_ROWS
from qcompile.kernels.few_rows import few_rows_kernel
from qcompile.kernels.launch import Card, Launch, card_of, constants
from qcompile.kernels.portable import gather_kernel, matmul_kernel
from qcompile.kernels.tiles import FEW_ROWS, Shape, few_rows_tile, matmul_tile

# From here on, one pass that decodes the weight to scratch costs less than decoding it for each block of rows.
MANY_ROWS = 256


@functools.lru_cache(maxsize=4096)
def _linear_plan(card: Card, fmt: Format, M: int, input_bytes: int) -> Launch:
    """A launch that lacks only its leading tensors."""
    shape = Shape.of(fmt)
    if card.capability >= 80 and M <= 2 * FEW_ROWS:
        few = few_rows_tile(M, fmt.N, shape, input_bytes)
        chained = card.capability >= 90
        return Launch(
            few_rows_kernel,
            (ceil_div(fmt.N, TILE_ROWS * few.strips), ceil_div(M, few.rows)),
            (M, fmt.N, constants(shape), constants(few), chained),
            {"num_warps": few.warps, "maxnreg": few.registers, "launch_pdl": chained},
        )
    tile = matmul_tile(M, input_bytes)
    return Launch(
        matmul_kernel,
        (ceil_div(M, tile.M) * ceil_div(fmt.N, tile.N),),
        (M, fmt.N, fmt.K, fmt.bits, shape.group, tile.M, tile.N, tile.K),
        {"num_warps": tile.warps, "num_stages": tile.stages},
    )


def linear_launch(card: Card, x: Tensor, fmt: Format, parts: list[Tensor], bias: Tensor | None, y: Tensor) -> Launch:
    plan = _linear_plan(card, fmt, len(x), x.itemsize)
    return plan._replace(arguments=(x, *parts[:3], bias, y, *plan.arguments))


def gather_launch(y: Tensor, index: Tensor | None, fmt: Format, parts: list[Tensor], scale: Tensor | float) -> Launch:
    rows, columns = 16, 256
    factor = (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
    return Launch(
        gather_kernel,
        (ceil_div(len(y), rows) * ceil_div(fmt.K, columns),),
        (y, index, *parts[:3], len(y), *factor, fmt.N, fmt.K, fmt.bits, fmt.group_width, rows, columns),
        {"debug": index is not None, "sanitize_overflow": False},  # `debug` keeps the check of the index
    )


def core(fmt: Format, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    y = parts[0].new_empty((fmt.N, fmt.K), dtype=dtype)
    gather_launch(y, None, fmt, parts, 1.0).run()
    return y


def gather(index: Tensor, fmt: Format, parts: list[Tensor], dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    y = index.new_empty((len(index), fmt.K), dtype=dtype)
    gather_launch(y, index, fmt, parts, scale).run()
    return y


def linear(x: Tensor, fmt: Format, parts: list[Tensor], bias: Tensor | None) -> Tensor:
    if len(x) >= MANY_ROWS:
        return F.linear(x, core(fmt, parts, x.dtype), bias)
    y = x.new_empty((len(x), fmt.N))
    linear_launch(card_of(x.device), x, fmt, parts, bias, y).run()
    return y
