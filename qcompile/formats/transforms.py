"""The optional transforms on either side of a weight's core `C`. With all of them, `x @ W.T` is

    rotate(mix(x[..., permutation] * column_scale), input_rotation) @ C.T, then rotate(., output_rotation) * row_scale

A rotation is `kron(factor, H)`: a small stored orthogonal matrix, and the normalized Sylvester-Hadamard matrix of the
order that makes up the width. Random signs go in the scale vectors. All arithmetic here is in float32.

`mix` spreads an outlier over its 15 neighbours, which keeps a row of 8-bit inputs accurate.
"""

import functools

import torch
from torch import Tensor

from qcompile.formats.format import MIXED_COLUMNS, Format, PartSpec


@functools.cache
def specs(fmt: Format) -> dict[str, PartSpec]:
    every = {
        "permutation": (fmt.permuted, PartSpec((fmt.K,), torch.int32)),
        "column_scale": (fmt.column_scaled, PartSpec((fmt.K,), fmt.scale_dtype)),
        "input_rotation": (fmt.input_rotation, PartSpec((fmt.input_rotation,) * 2, torch.float32)),
        "output_rotation": (fmt.output_rotation, PartSpec((fmt.output_rotation,) * 2, torch.float32)),
        "row_scale": (fmt.row_scaled, PartSpec((fmt.N,), torch.float32)),
    }
    return {name: spec for name, (present, spec) in every.items() if present}


def fit_fused_kernels(fmt: Format) -> bool:
    """Whether it has at most column scales, which are then its last part."""
    return len(specs(fmt)) == fmt.column_scaled


def has_input_transform(fmt: Format) -> bool:
    return bool(fmt.permuted or fmt.column_scaled or fmt.input_rotation)


def has_output_transform(fmt: Format) -> bool:
    return bool(fmt.row_scaled or fmt.output_rotation)


def rotate(x: Tensor, factor: Tensor) -> Tensor:
    """`x @ kron(factor, H)`. The transposed factor undoes it."""
    order = x.shape[-1] // len(factor)
    for level in range(order.bit_length() - 1):
        first, second = x.unflatten(-1, (-1, 2, 2**level)).unbind(-2)
        x = torch.stack([first + second, first - second], dim=-2).flatten(-3)
    return (factor.T @ x.unflatten(-1, (len(factor), order))).flatten(-2) * order**-0.5


def mix(x: Tensor) -> Tensor:
    """Each run of 16 times the Sylvester-Hadamard matrix, over 16, so that nothing grows. Twice gives `x / 16`."""
    index = torch.arange(MIXED_COLUMNS, device=x.device)
    common = index[:, None] & index
    odd = (common ^ common >> 1 ^ common >> 2 ^ common >> 3) & 1
    x = x if x.dtype == torch.float64 else x.float()
    return (x.unflatten(-1, (-1, MIXED_COLUMNS)) @ ((1 - 2 * odd).to(x.dtype) / MIXED_COLUMNS)).flatten(-2).float()


def scale_columns(x: Tensor, columns: Tensor | None, mixed: bool = False) -> Tensor:
    """An input as a core reads it, where there are no other transforms."""
    return x if columns is None else (mix(x * columns) if mixed else x * columns).to(x.dtype)


def core_of(weight: Tensor, columns: Tensor | None, mixed: bool) -> Tensor:
    """The core that stands for rows of a weight, where there are no other transforms."""
    core = weight if columns is None else weight.float() / columns
    return mix(core.double()) * MIXED_COLUMNS if mixed else core  # Neither autocast nor TF32 touches float64.


def transform_input(x: Tensor, fmt: Format, parts: dict[str, Tensor]) -> Tensor:
    x = x.float()
    if "permutation" in parts:
        x = x[..., parts["permutation"]]
    if "column_scale" in parts:
        x = scale_columns(x, parts["column_scale"], fmt.mixed)
    return rotate(x, parts["input_rotation"]) if "input_rotation" in parts else x


def transform_output(y: Tensor, parts: dict[str, Tensor]) -> Tensor:
    y = y.float()
    if "output_rotation" in parts:
        y = rotate(y, parts["output_rotation"])
    return y * parts["row_scale"] if "row_scale" in parts else y


def restore_columns(rows: Tensor, fmt: Format, parts: dict[str, Tensor]) -> Tensor:
    """Rows of the core, with the input transform folded in."""
    if "input_rotation" in parts:
        rows = rotate(rows, parts["input_rotation"].T)
    if "column_scale" in parts:
        rows = (mix(rows) if fmt.mixed else rows) * parts["column_scale"]
    return rows[..., parts["permutation"].argsort()] if "permutation" in parts else rows


def restore(core: Tensor, fmt: Format, parts: dict[str, Tensor]) -> Tensor:
    """The weight `W` that a float32 core stands for."""
    return transform_output(restore_columns(core, fmt, parts).T, parts).T
