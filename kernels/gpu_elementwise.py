"""The launches of the kernels that multiply nothing: gathers, norms, epilogues and rounding."""

import torch
from torch import Tensor

from qcompile.formats.bits import ceil_div
from qcompile.formats.format import Format
from qcompile.kernels.elementwise import epilogue_kernel, norm_kernel
from qcompile.kernels.fusion import NO_NORM, Epilogue, Norm
from qcompile.kernels.launch import Card, Launch, checks, constants
from qcompile.kernels.portable import gather_kernel
from qcompile.kernels.rounding import round_matrix_kernel, round_rows_kernel
from qcompile.kernels.tiles import FEW_ROWS, Shape, power_of_two


def gather_launch(
    card: Card, y: Tensor, index: Tensor | None, fmt: Format, parts: list[Tensor], scale: Tensor | float
) -> Launch:
    rows, columns = 16, 256
    factor = (scale, 1.0) if isinstance(scale, Tensor) else (None, scale)
    return Launch(
        gather_kernel,
        (ceil_div(len(y), rows) * ceil_div(fmt.K, columns),),
        (y, index, *parts[:3], len(y), *factor, fmt.N, constants(Shape.of(fmt, card.has_ptx)), rows, columns),
        checks(index is not None),
    )


def _row_block(x: Tensor) -> int:
    return max(power_of_two(x.shape[1]), 16)


def _row_launch(card: Card, kernel: object, x: Tensor, *arguments: object) -> Launch:
    block = _row_block(x)
    warps = min(max(block // 512, 1), 16)
    options = {"num_warps": warps, "launch_pdl": card.chains, "maxnreg": 64 if block <= 2**14 else 128}
    return Launch(kernel, (len(x),), (*arguments, block, card.chains), options)


def norm_launch(
    card: Card, y: Tensor, x: Tensor, norm: Norm | None, residual: Tensor | None, columns: Tensor | None,
    order: Tensor | None = None,
) -> Launch:  # fmt: skip
    kind, eps, gain, shift, plus_one = norm or NO_NORM
    tensors = (y, x, gain, shift, columns, residual, order)
    # Scattered loads are slow, so those of a few rows are shared among multiprocessors.
    piece = min(_row_block(x), 512) if order is not None and len(x) <= FEW_ROWS else _row_block(x)
    launch = _row_launch(card, norm_kernel, x, *tensors, eps, x.shape[1], kind, plus_one, piece)
    return launch._replace(grid=(len(x), ceil_div(x.shape[1], piece)))


def round_rows_launch(
    card: Card, y: Tensor, unit: Tensor | None, x: Tensor, norm: Norm | None, columns: Tensor | None, mixed: bool,
    dtype: torch.dtype,
) -> Launch:  # fmt: skip
    kind, eps, gain, shift, plus_one = norm or NO_NORM
    settings = (eps, x.shape[1], kind, plus_one, mixed, dtype.is_floating_point)
    return _row_launch(card, round_rows_kernel, x, y, unit, x, gain, shift, columns, *settings)


def round_matrix_launch(y: Tensor, x: Tensor, peak: Tensor) -> Launch:
    block, (N, K) = 64, x.shape
    grid = (ceil_div(N, block) * ceil_div(K, block),)
    return Launch(round_matrix_kernel, grid, (y, x, peak, N, K, y.stride(), x.stride(), block), {})


def epilogue_launch(ys: list[Tensor], epilogue: Epilogue) -> Launch:
    block, count, other = 2048, ys[0].numel(), None if epilogue.gate is None else ys[1]
    arguments = (ys[0], other, epilogue.residual, count, epilogue.activation, block)
    return Launch(epilogue_kernel, (ceil_div(count, block),), arguments, {})
