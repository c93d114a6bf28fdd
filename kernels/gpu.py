"""The tiled layout's jobs: pick the kernels for the row count and the card, allocate, and launch."""

from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.formats import inputs
from qcompile.formats.bits import round_up
from qcompile.formats.format import Format
from qcompile.formats.packed import part_specs
from qcompile.formats.stacks import Choice
from qcompile.formats.transforms import scale_columns
from qcompile.kernels.fusion import WIDEST_NORM, Epilogue, Layer, Norm
from qcompile.kernels.gpu_elementwise import (
    epilogue_launch,
    gather_launch,
    norm_launch,
    round_matrix_launch,
    round_rows_launch,
)
from qcompile.kernels.gpu_products import few_rows_launch, many_rows_launches, matmul_launch, takes_prologue
from qcompile.kernels.gpu_rotation import rotate_inputs_launch, rotate_launch, rotate_outputs_launch
from qcompile.kernels.launch import Card, card_of
from qcompile.kernels.tiles import FEW_ROWS, Shape, takes_two_sets

Regime = Literal["few rows", "many rows", "8-bit", "portable", "scratch"]

# A fused kernel decodes a weight again for each block of rows. From these many, doing so once for cuBLAS is faster:
SCRATCH_ROWS = 256  # than the portable kernel
TWO_TERMS_SCRATCH_ROWS = 2048  # than `wgmma`, where a weight has a mask or a second lattice point
WIDEST_ROUNDING = 2**16  # a block holds a whole row, and sums of int8 products fit an int32


def regime(card: Card, x: Tensor, fmt: Format, N: int) -> Regime:
    """Only "8-bit" multiplies rounded inputs as codes. The others take their values, which comes to the same."""
    M, is_fp8 = len(x), fmt.is_e4m3
    if card.capability >= 80:
        if not is_fp8 and (M <= FEW_ROWS or takes_two_sets(M, N, Shape.of(fmt), x.itemsize)):
            return "few rows"
        if fmt.input_dtype and fmt.K <= WIDEST_ROUNDING and (card.capability >= 89 or not is_fp8):
            return "8-bit"
        if M >= TWO_TERMS_SCRATCH_ROWS and (fmt.grid == "sparse" or fmt.residual):
            return "scratch"
        if x.itemsize == 2 and fmt.K % 8 == 0 and (card.has_wgmma or M < 2 * SCRATCH_ROWS):
            return "many rows"
        if M <= 2 * FEW_ROWS and not is_fp8:
            return "few rows"
    return "portable" if M < SCRATCH_ROWS else "scratch"


def core(fmt: Format, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    y = parts[0].new_empty((fmt.N, fmt.K), dtype=dtype)
    gather_launch(card_of(y.device), y, None, fmt, parts, 1.0).run()
    return y


def gather(index: Tensor, fmt: Format, parts: list[Tensor], dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    y = index.new_empty((len(index), fmt.K), dtype=dtype)
    gather_launch(card_of(y.device), y, index, fmt, parts, scale).run()
    return y


def round_matrix(y: Tensor, x: Tensor, peak: Tensor) -> None:
    round_matrix_launch(y, x, peak).run()


def rotate(x: Tensor, factor: Tensor | None, scale: float, transposed: bool) -> Tensor:
    y = x.new_empty(x.shape)
    rotate_launch(card_of(x.device), y, x, factor, scale, transposed).run()
    return y


def normed(
    x: Tensor, norm: Norm | None, residual: Tensor | None = None, columns: Tensor | None = None,
    order: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if x.shape[1] > WIDEST_NORM:  # so there is no norm
        return scale_columns(x, columns) if order is None else x[:, order]
    y = x.new_empty(x.shape)
    norm_launch(card_of(x.device), y, x, norm, residual, columns, order).run()
    return y


def _rounded(
    card: Card, x: Tensor, norm: Norm | None, columns: Tensor | None, mixed: bool, dtype: torch.dtype, as_codes: bool
) -> tuple[Tensor, Tensor | None]:
    """The normed and rounded rows: their codes and units, or else their values."""
    M, K = x.shape
    if K > WIDEST_ROUNDING:  # wider than any fused norm
        return inputs.rounded(scale_columns(x, columns, mixed), dtype), None
    y = x.new_empty((M, round_up(K, 16)), dtype=dtype) if as_codes else x.new_empty((M, K))
    unit = x.new_empty(M, dtype=torch.float32) if as_codes else None
    round_rows_launch(card, y, unit, x, norm, columns, mixed, dtype).run()
    return y, unit


def _halves(layer: Layer) -> list[Layer]:
    half = replace(layer.format, N=layer.format.N // 2)
    biases = (None, None) if layer.bias is None else layer.bias.chunk(2)
    specs = part_specs(half).values()
    parts = [
        (part, part) if spec.row_axis is None else part.chunk(2) for spec, part in zip(specs, layer.parts, strict=True)
    ]
    return [Layer(half, [pair[i] for pair in parts], biases[i]) for i in range(2)]


def _unfused(x: Tensor, layer: Layer, way: Regime) -> Tensor:
    if way == "scratch":
        return F.linear(x, core(layer.format, layer.parts, x.dtype), layer.bias)
    y = x.new_empty((len(x), layer.format.N))
    matmul_launch(card_of(x.device), x, layer, y).run()
    return y


def _products(
    x: Tensor, layers: list[Layer], norm: Norm | None, columns: Tensor | None, mixed: bool, epilogue: Epilogue
) -> list[Tensor]:
    card, widths, fmt, dtype = card_of(x.device), epilogue.widths(layers), layers[0].format, x.dtype
    way, unit = regime(card, x, fmt, sum(layer.format.N for layer in layers)), None
    if epilogue.gate is not None:
        halves = layers if len(layers) == 2 else _halves(layers[0])
        layers = halves[::-1] if epilogue.gate else halves
    if fmt.input_dtype:
        x, unit = _rounded(card, x, norm, columns, mixed, fmt.input_dtype, way == "8-bit")
        norm, columns = None, None
    elif (norm or columns is not None) and not (way == "few rows" and takes_prologue(x, norm)):
        x, norm, columns = normed(x, norm, None, columns), None, None
    if way in ("portable", "scratch"):
        ys = [_unfused(x, layer, way) for layer in layers]
        launches = [] if epilogue.is_empty else [epilogue_launch(ys, epilogue)]
    else:
        ys = [x.new_empty((len(x), N), dtype=dtype) for N in widths]
        if way == "few rows":
            launches = [few_rows_launch(card, x, layers, ys, norm, columns, epilogue)]
        else:
            launches = many_rows_launches(card, x, unit, layers, ys, epilogue)
    for launch in launches:
        launch.run()
    return ys[: len(widths)]


def _rotated_products(x: Tensor, layers: list[Layer], norm: Norm | None, epilogue: Epilogue) -> list[Tensor]:
    """Three launches: the norm goes with the input's rotation, and the epilogue with the outputs'."""
    card, layers = card_of(x.device), layers[::-1] if epilogue.gate else layers
    rotated = x.new_empty((len(x), layers[0].format.core.K))
    rotate_inputs_launch(card, rotated, x, norm, layers[0]).run()
    products = _products(rotated, [layer.core._replace(bias=None) for layer in layers], None, None, False, Epilogue())
    ys = [x.new_empty((len(x), N)) for N in epilogue.widths(layers)]
    rotate_outputs_launch(card, ys, products, layers, epilogue).run()
    return ys


def fused_linear(x: Tensor, layers: list[Layer], norm: Norm | None, epilogue: Epilogue) -> list[Tensor]:
    if layers[0].format.input_rotation:
        return _rotated_products(x, layers, norm, epilogue)
    if layers[0].format.permuted:
        x, norm = normed(x, norm, order=layers[0].part("permutation")), None
    return _products(x, [layer.core for layer in layers], norm, layers[0].columns, layers[0].format.mixed, epilogue)


def stacked_linear(x: Tensor, layer: Layer, choice: Choice) -> Tensor:
    """Few rows each read their own matrix. Many are grouped, so that each matrix is read once."""
    card, fmt, y = card_of(x.device), layer.format, x.new_empty((len(x), layer.format.N))
    if card.capability >= 80 and not fmt.is_e4m3 and 2 * len(x) <= min(3 * fmt.matrices, 2**16):
        few_rows_launch(card, x, [layer], [y], None, None, Epilogue(), choice).run()
    elif not choice.grouped:
        indices, order = choice.indices(len(x), fmt.matrices).sort()
        ends = torch.searchsorted(indices, torch.arange(fmt.matrices, device=x.device), right=True, out_int32=True)
        y.index_copy_(0, order, stacked_linear(x[order], layer, Choice(ends, True)))
    elif card.capability >= 80 and x.itemsize == 2 and fmt.K % 8 == 0:
        many_rows_launches(card, x, None, [layer], [y], Epilogue(), choice.tensor)[0].run()
    else:
        matmul_launch(card, x, layer, y, choice.tensor).run()
    return y


def linear(x: Tensor, fmt: Format, parts: list[Tensor], bias: Tensor | None) -> Tensor:
    """With the core alone."""
    return _products(x, [Layer(fmt, parts, bias)], None, None, False, Epilogue())[0]
