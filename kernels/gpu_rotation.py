"""The launches of the rotation kernel: before a product, after some, and alone."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from qcompile.formats.bits import ceil_div
from qcompile.formats.format import rotated_width
from qcompile.kernels.fusion import NO_NORM, Epilogue, Layer, Norm, biases_of
from qcompile.kernels.launch import Card, Launch, constants
from qcompile.kernels.rotation import rotate_kernel
from qcompile.kernels.tiles import power_of_two


class RotationTile(NamedTuple):
    reads: int  # the width of an input
    writes: int
    padded: int  # `reads` as a power of two
    order: int  # of the factor
    A: int
    B: int
    rows: int  # of the `A`, that a block makes
    chunk: int  # that it reads at a time
    first: int  # its first block, among those of one row of the input


class RotationJob(NamedTuple):
    chained: bool
    transposed: bool
    sides: int
    activation: str | None
    norm: str | None
    plus_one: bool
    tiles: tuple[object, ...] = ()
    blocks: int = 0  # to a row of the input
    repeats: int = 1  # rows of the input, to a block


class Sizes(NamedTuple):
    """The most that each may be."""

    B: int
    rows: int
    chunk: int
    repeats: int
    warps: int
    stages: int


def sizes_for(card: Card, few: bool, input_bytes: int, width: int, sides: int) -> Sizes:
    if input_bytes == 4:
        return Sizes(64, 32, 32, 1 if few else 4, 4, 1)
    B = 64 if width <= 4096 else 128
    if not few and card.has_wgmma and 8192 < width <= 32768 // sides:  # so that the left matrix is made only once
        return Sizes(B, 128 // sides, 128, 8, 8, 2) if width <= 16384 else Sizes(B, 128, 256, 16, 8, 1)
    return Sizes(B, 16, 256 if card.has_wgmma else 128, 1, 8, 1) if few else Sizes(B, 64, 64, 4, 4, 2)


@functools.lru_cache(maxsize=4096)
def _plan(
    card: Card, few: bool, repeats: int, input_bytes: int, shapes: tuple[tuple[int, int, int], ...], job: RotationJob
) -> Any:
    """The job with its tiles, and the launch options. A shape is what is read and written, and the factor's order.

    More than `repeats` rows to a block would leave multiprocessors idle.
    """
    widths = [rotated_width(max(reads, writes), order) for reads, writes, order in shapes]
    most, tiles, blocks = sizes_for(card, few, input_bytes, max(widths), job.sides), [], 0
    for width, (reads, writes, order) in zip(widths, shapes, strict=True):
        B = min(width // order, most.B)
        rows, chunk = (min(max(power_of_two(width // B), 16), each) for each in (most.rows, most.chunk))
        tiles.append(
            RotationTile(reads, writes, max(power_of_two(reads), 16), order, width // B, B, rows, chunk, blocks)
        )
        blocks += ceil_div(width // B, rows)
    options = {"num_warps": most.warps, "num_stages": most.stages, "launch_pdl": job.chained}
    return job._replace(tiles=tuple(map(constants, tiles)), blocks=blocks, repeats=min(most.repeats, repeats)), options


def _launch(
    card: Card, ys: list[Tensor], xs: list[Tensor], factors: list[Tensor] | None, *, norm: Norm | None = None,
    columns: Tensor | None = None, row_scales: tuple[Tensor, ...] | None = None,
    biases: tuple[Tensor | None, ...] | None = None, epilogue: Epilogue = Epilogue(), scale: float = 1.0,  # noqa: B008
    transposed: bool = False, chained: bool = True,
) -> Launch:  # fmt: skip
    kind, eps, gain, shift, plus_one = norm or NO_NORM
    shapes = tuple((xs[i].shape[1], y.shape[1], len(factors[i]) if factors else 1) for i, y in enumerate(ys))
    job = RotationJob(chained and card.chains, transposed, len(xs) // len(ys), epilogue.activation, kind, plus_one)
    M = len(xs[0])
    repeats = min(power_of_two(ceil_div(M, card.multiprocessors)), 16)
    job, options = _plan(card, M <= 64, repeats, xs[0].itemsize, shapes, job)
    tensors = (tuple(ys), tuple(xs), factors and tuple(factors), gain, shift, columns, row_scales, biases)
    arguments = (*tensors, epilogue.residual, eps, scale, M, constants(job))
    return Launch(rotate_kernel, (ceil_div(M, job.repeats) * job.blocks,), arguments, options)


def rotate_inputs_launch(card: Card, y: Tensor, x: Tensor, norm: Norm | None, layer: Layer) -> Launch:
    return _launch(card, [y], [x], [layer.part("input_rotation")], norm=norm, columns=layer.columns)


def rotate_outputs_launch(
    card: Card, ys: list[Tensor], xs: list[Tensor], layers: list[Layer], epilogue: Epilogue
) -> Launch:
    """With a gate, `layers` is the activated one and then the other."""
    factors, row_scales = ([layer.part(name) for layer in layers] for name in ("output_rotation", "row_scale"))
    return _launch(card, ys, xs, factors, row_scales=tuple(row_scales), biases=biases_of(layers), epilogue=epilogue)


def rotate_launch(card: Card, y: Tensor, x: Tensor, factor: Tensor | None, scale: float, transposed: bool) -> Launch:
    """It does not start early, since the kernel before it may write the factor."""
    factors = None if factor is None else [factor]
    return _launch(card, [y], [x], factors, scale=scale, transposed=transposed, chained=False)
