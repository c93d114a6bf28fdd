"""The optional transforms on either side of a weight's core `C`. With all of them, `x @ W.T` is

    rotate(mix(x[..., permutation] * column_scale), input_rotation) @ C.T, then rotate(., output_rotation) * row_scale

A rotation is `kron(factor, H)`: a small stored orthogonal matrix, and the normalized Sylvester-Hadamard matrix of the
least order that makes up the width. Inputs are padded with zeros to that size, and outputs are cut back. Random signs
go in the scale vectors. All arithmetic here is in float32.

`mix` spreads an outlier over its 15 neighbours, which keeps a row of 8-bit inputs accurate.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.formats.format import MIXED_COLUMNS, Format, PartSpec, rotated_width

Parts = dict[str, Tensor]
INPUT_PARTS = ("permutation", "column_scale", "input_rotation")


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


def input_parts(fmt: Format) -> list[str]:
    """Those in which weights must agree for one kernel to read them."""
    return [name for name in specs(fmt) if name in INPUT_PARTS]


def only_scale_columns(fmt: Format) -> bool:
    """Whether it has at most column scales, which are then its last part."""
    return len(specs(fmt)) == fmt.column_scaled


def rotate_both_sides(fmt: Format) -> bool:
    return len(specs(fmt)) == 4 and not (fmt.permuted or fmt.input_dtype or fmt.rotated_rows)


def fit_fused_kernels(fmt: Format) -> bool:
    only_permute = list(specs(fmt)) == ["permutation"]
    return only_scale_columns(fmt) or only_permute or rotate_both_sides(fmt)


def has_output_transform(fmt: Format) -> bool:
    return bool(fmt.row_scaled or fmt.output_rotation)


def _hadamard(order: int, like: Tensor) -> Tensor:
    """Of ones and minus ones, up to order 256."""
    index = torch.arange(order, device=like.device)
    common = index[:, None] & index
    for shift in (4, 2, 1):
        common = common ^ common >> shift
    return (1 - 2 * (common & 1)).to(like.dtype)


def rotate(x: Tensor, factor: Tensor) -> Tensor:
    """`x @ kron(factor, H)`. The transposed factor undoes it."""
    width, done = rotated_width(x.shape[-1], len(factor)), 1
    y = F.pad(x, (0, width - x.shape[-1]))
    with torch._C._DisableAutocast():
        while (order := min(width // len(factor) // done, 64)) > 1:
            matrix = _hadamard(order, x)
            y = y.reshape(-1, order) @ matrix if done == 1 else matrix @ y.reshape(-1, order, done)
            done *= order
        return (factor.T * done**-0.5 @ y.reshape(-1, len(factor), done)).reshape(*x.shape[:-1], width)


def mix(x: Tensor) -> Tensor:
    """Each run of 16 times the Sylvester-Hadamard matrix, over 16, so that nothing grows. Twice gives `x / 16`."""
    x = x if x.dtype == torch.float64 else x.float()
    return (x.unflatten(-1, (-1, MIXED_COLUMNS)) @ (_hadamard(MIXED_COLUMNS, x) / MIXED_COLUMNS)).flatten(-2).float()


def scale_columns(x: Tensor, columns: Tensor | None, mixed: bool = False) -> Tensor:
    """An input as a core reads it, where there are no other transforms."""
    return x if columns is None else (mix(x * columns) if mixed else x * columns).to(x.dtype)


def core_of(weight: Tensor, fmt: Format, parts: Parts) -> Tensor:
    """The core that stands for a weight, or for some of its rows where it has no output transform."""
    core = weight.float() / parts["column_scale"] if "column_scale" in parts else weight
    if fmt.mixed:
        core = mix(core.double()) * MIXED_COLUMNS  # Neither autocast nor TF32 touches float64.
    if "input_rotation" in parts:
        core = rotate(core.float(), parts["input_rotation"])
    if "row_scale" in parts:
        core = (core / parts["row_scale"][:, None]).nan_to_num_(0, 0, 0)
    return rotate(core.float().T, parts["output_rotation"].T).T if "output_rotation" in parts else core


def transform_input(x: Tensor, fmt: Format, parts: Parts) -> Tensor:
    x = x.float()
    if "permutation" in parts:
        x = x[..., parts["permutation"]]
    if "column_scale" in parts:
        x = scale_columns(x, parts["column_scale"], fmt.mixed)
    return rotate(x, parts["input_rotation"]) if "input_rotation" in parts else x


def transform_output(y: Tensor, fmt: Format, parts: Parts) -> Tensor:
    y = y.float()
    if "output_rotation" in parts:
        y = rotate(y, parts["output_rotation"])[..., fmt.first_row : fmt.first_row + fmt.N]
    return y * parts["row_scale"] if "row_scale" in parts else y


def restore_columns(rows: Tensor, fmt: Format, parts: Parts) -> Tensor:
    """Rows of the core, with the input transform folded in."""
    if "input_rotation" in parts:
        rows = rotate(rows, parts["input_rotation"].T)[..., : fmt.K]
    if "column_scale" in parts:
        rows = (mix(rows) if fmt.mixed else rows) * parts["column_scale"]
    return rows[..., parts["permutation"].argsort()] if "permutation" in parts else rows


def restore(core: Tensor, fmt: Format, parts: Parts) -> Tensor:
    """The weight `W` that a float32 core stands for."""
    return transform_output(restore_columns(core, fmt, parts).T, fmt, parts).T
