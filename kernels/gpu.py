"""Launchers for the tiled layout: pick the kernel for the row count and the card, allocate, and launch."""

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.formats.bits import ceil_div
from qcompile.formats.format import Format
from qcompile.formats.tiled import TILE_ROWS
from qcompile.kernels.elementwise import epilogue_kernel, norm_kernel
from qcompile.kernels.few_rows import few_rows_kernel
from qcompile.kernels.fusion import Epilogue, Layer, Norm
from qcompile.kernels.launch import Card, Launch, card_of, constants
from qcompile.kernels.portable import gather_kernel, matmul_kernel
from qcompile.kernels.tiles import FEW_ROWS, Shape, few_rows_tile, matmul_tile, power_of_two

# From here on, one pass that decodes the weight to scratch costs less than decoding it for each block of rows.
MANY_ROWS = 256
NO_EPILOGUE = Epilogue()


class Job(NamedTuple):
    """What the few-rows kernel computes."""

    widths: tuple[int, ...]  # of each output
    sides: int  # weights to an output: 2 with a gate
    activation: str | None
    norm: str | None
    late_norm: bool
    plus_one: bool
    padded: int = 0  # K as a power of two
    starts: tuple[int, ...] = ()  # each output's first block


def has_few_rows(card: Card, x: Tensor) -> bool:
    return card.capability >= 80 and len(x) <= 2 * FEW_ROWS


def _is_late(x: Tensor, norm: Norm) -> bool:
    in_bfloat16 = all(tensor is None or tensor.dtype == torch.bfloat16 for tensor in (x, norm.gain))
    return norm.kind == "rms" and norm.shift is None and in_bfloat16


def takes_norm(x: Tensor, norm: Norm) -> bool:
    """Whether the few-rows kernel applies this norm. Every block repeats that work, which pays only for few inputs."""
    return len(x) <= 4 if _is_late(x, norm) else len(x) == 1 and x.shape[1] <= 8192


@functools.lru_cache(maxsize=4096)
def _few_rows_plan(card: Card, fmt: Format, M: int, input_bytes: int, job: Job) -> Launch:
    """A launch that lacks only its leading arguments."""
    shape = Shape.of(fmt)
    tile = few_rows_tile(M, sum(job.widths) * job.sides, shape, input_bytes, job.sides)
    blocks = (ceil_div(N, TILE_ROWS * tile.strips // job.sides) for N in job.widths)
    *starts, count = itertools.accumulate(blocks, initial=0)
    job = job._replace(padded=max(power_of_two(fmt.K), 16), starts=tuple(starts))
    return Launch(
        few_rows_kernel,
        (count, ceil_div(M, tile.rows)),
        (M, constants(shape), constants(tile), constants(job), card.chains),
        {"num_warps": tile.warps, "maxnreg": tile.registers, "launch_pdl": card.chains},
    )


def few_rows_launch(
    card: Card, x: Tensor, layers: list[Layer], ys: list[Tensor], norm: Norm | None, epilogue: Epilogue
) -> Launch:
    """With a gate, `layers` is the activated one and then the other."""
    kind, eps, gain, shift, plus_one = norm or (None, 0.0, None, None, False)
    late = norm is not None and _is_late(x, norm)
    job = Job(tuple(y.shape[1] for y in ys), len(layers) // len(ys), epilogue.activation, kind, late, plus_one)
    plan = _few_rows_plan(card, layers[0].format, len(x), x.itemsize, job)
    parts = zip(*(layer.parts[:3] for layer in layers), strict=True)
    biases = None if layers[0].bias is None else tuple(layer.bias for layer in layers)
    return plan._replace(arguments=(x, *parts, biases, tuple(ys), gain, shift, epilogue.residual, eps, *plan.arguments))


def linear_launch(card: Card, x: Tensor, fmt: Format, parts: list[Tensor], bias: Tensor | None, y: Tensor) -> Launch:
    if has_few_rows(card, x):
        return few_rows_launch(card, x, [Layer(fmt, parts, bias)], [y], None, NO_EPILOGUE)
    tile = matmul_tile(len(x), x.itemsize)
    return Launch(
        matmul_kernel,
        (ceil_div(len(x), tile.M) * ceil_div(fmt.N, tile.N),),
        (x, *parts[:3], bias, y, len(x), fmt.N, fmt.K, fmt.bits, fmt.group_width, tile.M, tile.N, tile.K),
        {"num_warps": tile.warps, "num_stages": tile.stages},
    )


def gather_launch(y: Tensor, index: Tensor | None, fmt: Format, parts: list[Tensor], scale: Tensor | float) -> Launch:
    rows, columns = 16, 256
    factor = (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
    return Launch(
        gather_kernel,
        (ceil_div(len(y), rows) * ceil_div(fmt.K, columns),),
        (y, index, *parts[:3], len(y), *factor, fmt.N, fmt.K, fmt.bits, fmt.group_width, rows, columns),
        {"debug": index is not None, "sanitize_overflow": False},  # `debug` keeps the check of the index
    )


def norm_launch(card: Card, y: Tensor, x: Tensor, norm: Norm, residual: Tensor | None) -> Launch:
    block = power_of_two(x.shape[1])
    return Launch(
        norm_kernel,
        (len(x),),
        (y, x, norm.gain, norm.shift, residual, norm.eps, x.shape[1], norm.kind, norm.plus_one, block, card.chains),
        {"num_warps": min(max(block // 512, 1), 16), "launch_pdl": card.chains},
    )


def epilogue_launch(ys: list[Tensor], epilogue: Epilogue) -> Launch:
    block, count, other = 2048, ys[0].numel(), None if epilogue.gate is None else ys[1]
    arguments = (ys[0], other, epilogue.residual, count, epilogue.activation, block)
    return Launch(epilogue_kernel, (ceil_div(count, block),), arguments, {})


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


def normed(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    y = x.new_empty(x.shape)
    norm_launch(card_of(x.device), y, x, norm, residual).run()
    return y


def _halves(layer: Layer) -> list[Layer]:
    half = replace(layer.format, N=layer.format.N // 2)
    biases = (None, None) if layer.bias is None else layer.bias.chunk(2)
    return [Layer(half, [part.chunk(2)[i] for part in layer.parts], biases[i]) for i in range(2)]


def fused_linear(x: Tensor, layers: list[Layer], norm: Norm | None, epilogue: Epilogue) -> list[Tensor]:
    card, widths = card_of(x.device), epilogue.widths(layers)
    if epilogue.gate is not None:
        halves = layers if len(layers) == 2 else _halves(layers[0])
        layers = halves[::-1] if epilogue.gate else halves
    if norm and not (has_few_rows(card, x) and takes_norm(x, norm)):
        x, norm = normed(x, norm), None
    if has_few_rows(card, x):
        ys = [x.new_empty((len(x), N)) for N in widths]
        few_rows_launch(card, x, layers, ys, norm, epilogue).run()
        return ys
    ys = [linear(x, *layer) for layer in layers]
    if not epilogue.is_empty:
        epilogue_launch(ys, epilogue).run()
    return ys[: len(widths)]
