"""The launches of each product kernel. With a gate, `layers` is the activated one and then the other."""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from qcompile.formats.bits import ceil_div
from qcompile.formats.format import Format
from qcompile.formats.stacks import Choice
from qcompile.formats.tiled import TILE_ROWS
from qcompile.kernels.few_rows import few_rows_kernel
from qcompile.kernels.fusion import NO_NORM, Epilogue, Layer, Norm, biases_of
from qcompile.kernels.launch import Card, Launch, checks, constants
from qcompile.kernels.many_rows import many_rows_kernel, sum_splits_kernel
from qcompile.kernels.portable import matmul_kernel
from qcompile.kernels.tiles import (
    BLOCK_OUTPUTS,
    Coding,
    Shape,
    few_rows_tile,
    many_rows_tile,
    matmul_tile,
    power_of_two,
)


class Job(NamedTuple):
    """What a tuned kernel computes. The many-rows kernel reads the first four fields."""

    sides: int  # weights to an output: 2 with a gate
    activation: str | None
    matrices: int = 0  # of a stack
    slots: int = 0  # that as a power of two
    grouped: bool = False
    widths: tuple[int, ...] = ()  # of each output
    norm: str | None = None
    late_norm: bool = False
    plus_one: bool = False
    padded: int = 0  # K as a power of two
    starts: tuple[int, ...] = ()  # each output's first block


def _job(layers: list[Layer], ys: list[Tensor], epilogue: Epilogue) -> Job:
    matrices = layers[0].format.matrices
    return Job(len(layers) // len(ys), epilogue.activation, matrices, power_of_two(matrices))


def _rows_to_a_matrix(M: int, fmt: Format) -> int:
    """For a stack, the mean and two standard deviations of an even spread."""
    return min(math.ceil(M / fmt.matrices + 2 * (M / fmt.matrices) ** 0.5), M) if fmt.matrices else M


def _row_blocks(M: int, height: int, fmt: Format) -> int:
    return M // height + fmt.matrices if fmt.matrices else ceil_div(M, height)


def _is_late(x: Tensor, norm: Norm) -> bool:
    in_bfloat16 = all(tensor is None or tensor.dtype == torch.bfloat16 for tensor in (x, norm.gain))
    return norm.kind == "rms" and norm.shift is None and in_bfloat16


def takes_prologue(x: Tensor, norm: Norm | None) -> bool:
    """Whether the few-rows kernel applies a norm and column scales. Every block repeats that, so inputs must be few."""
    return len(x) <= 4 if norm is None or _is_late(x, norm) else len(x) == 1 and x.shape[1] <= 8192


def _parts(layers: list[Layer], index: int) -> tuple[Tensor, ...]:
    return tuple(layer.parts[index] for layer in layers)


@functools.lru_cache(maxsize=4096)
def _few_rows_plan(card: Card, fmt: Format, M: int, input_bytes: int, job: Job, factors: int) -> Launch:
    """A launch that lacks only its leading arguments."""
    shape = Shape.of(fmt)
    rows, outputs = (1, M * fmt.N) if fmt.matrices else (M, sum(job.widths) * job.sides)
    tile = few_rows_tile(rows, outputs, shape, input_bytes, job.sides, factors)
    blocks = (ceil_div(N, TILE_ROWS * tile.strips // job.sides) for N in job.widths)
    *starts, count = itertools.accumulate(blocks, initial=0)
    job = job._replace(padded=max(power_of_two(fmt.K), 16), starts=tuple(starts))
    return Launch(
        few_rows_kernel,
        (count, ceil_div(M, tile.rows * tile.sets)),
        (M, constants(shape), constants(tile), constants(job), card.chains),
        {"num_warps": tile.warps, "maxnreg": tile.registers, "launch_pdl": card.chains} | checks(job.matrices > 0),
    )


def few_rows_launch(
    card: Card,
    x: Tensor,
    layers: list[Layer],
    ys: list[Tensor],
    norm: Norm | None,
    columns: Tensor | None,
    epilogue: Epilogue,
    choice: Choice | None = None,
) -> Launch:
    kind, eps, gain, shift, plus_one = norm or NO_NORM
    late = norm is not None and _is_late(x, norm)
    chosen, grouped = choice or (None, False)
    job = Job(*_job(layers, ys, epilogue)[:4], grouped, tuple(y.shape[1] for y in ys), kind, late, plus_one)
    plan = _few_rows_plan(card, layers[0].format, len(x), x.itemsize, job, (gain is not None) + (columns is not None))
    tensors = (x, *(_parts(layers, i) for i in range(3)), biases_of(layers), tuple(ys), gain, shift, columns)
    return plan._replace(arguments=(*tensors, epilogue.residual, chosen, eps, *plan.arguments))


def many_rows_launches(
    card: Card, x: Tensor, unit: Tensor | None, layers: list[Layer], ys: list[Tensor], epilogue: Epilogue,
    ends: Tensor | None = None,
) -> list[Launch]:  # fmt: skip
    """`x` holds 16-bit values, or 8-bit codes with each row's `unit`. A row is a multiple of 16 bytes."""
    x = x.clone() if x.data_ptr() % 16 else x
    fmt, M, widths = layers[0].format, len(x), tuple(y.shape[1] for y in ys)
    coding, job = Coding.of(fmt, x.itemsize), _job(layers, ys, epilogue)
    blocks = sum(ceil_div(N * job.sides, BLOCK_OUTPUTS) for N in widths)
    tile, splits = many_rows_tile(card, _rows_to_a_matrix(M, fmt), blocks, fmt.K, coding, fmt.matrices)
    options = {"num_warps": 8, "launch_pdl": card.chains}
    sources: list[Tensor | TensorDescriptor | None] = [x, None]
    if tile.hopper:
        layout = NVMMASharedLayout(128, 8 * x.itemsize)
        heights = (tile.rows, tile.tail)
        sources = [TensorDescriptor.from_tensor(x, [rows, coding.slice], layout) if rows else None for rows in heights]
        options["maxnreg"] = 2**16 // (tile.residents * 384) // 8 * 8
    units = None if unit is None else _parts(layers, 1 if fmt.is_plain_bytes else 3)
    partials = None if splits == 1 else x.new_empty(blocks * splits * M * BLOCK_OUTPUTS, dtype=torch.float32)
    outputs = (biases_of(layers), tuple(ys), epilogue.residual, widths, M)
    # A kernel that leaves partial sums has no epilogue, so one compiled copy serves them all.
    own = (None, None, None, widths, M, job._replace(activation=None)) if splits > 1 else (*outputs, job)
    weights = (*(_parts(layers, i) for i in range(3)), units)
    settings = (constants(own[-1]), constants(coding), constants(tile), card.chains)
    product = Launch(
        many_rows_kernel,
        (blocks * _row_blocks(M, tile.rows + tile.tail, fmt), splits),
        (*weights, *sources, unit, ends, partials, *own[:-1], fmt.K, x.shape[1], *settings),
        options,
    )
    if splits == 1:
        return [product]
    rows = 4 if M <= 64 else max(32 // power_of_two(splits), 4)
    arguments = (partials, *outputs, splits, constants(job), rows, card.chains)
    return [product, Launch(sum_splits_kernel, (blocks, ceil_div(M, rows)), arguments, {"launch_pdl": card.chains})]


def matmul_launch(card: Card, x: Tensor, layer: Layer, y: Tensor, ends: Tensor | None = None) -> Launch:
    (fmt, parts, bias), job = layer, constants(_job([layer], [y], Epilogue()))
    tile, shape = matmul_tile(_rows_to_a_matrix(len(x), fmt), x.itemsize), constants(Shape.of(fmt, card.has_ptx))
    return Launch(
        matmul_kernel,
        (_row_blocks(len(x), tile.M, fmt) * ceil_div(fmt.N, tile.N),),
        (x, *parts[:3], bias, y, ends, len(x), fmt.N, shape, job, tile.M, tile.N, tile.K),
        {"num_warps": tile.warps, "num_stages": tile.stages},
    )
