"""A stack of matrices, such as a layer's experts. Its core holds them one below the other, each padded to `STACK_ROWS`.

A *choice* says which matrix each row of an input meets. It has one index for each row or, where the rows are *grouped*
matrix by matrix, the end of each matrix's rows. The last matrix then takes all that are left.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight, Unpacked, part_specs


class Choice(NamedTuple):
    tensor: Tensor
    grouped: bool

    def indices(self, rows: int, matrices: int) -> Tensor:
        """Each row's matrix, from 0 up. An index out of range fails as it does in torch."""
        device = self.tensor.device
        if self.grouped:
            return (self.tensor[:-1] <= torch.arange(rows, device=device)[:, None]).sum(1)
        return torch.arange(matrices, device=device)[self.tensor]


def rows_of(fmt: Format, indices: Tensor) -> Tensor:
    """The core's rows `[..., N]` that hold some matrices."""
    return indices[..., None] * (fmt.core.N // fmt.matrices) + torch.arange(fmt.N, device=indices.device)


def core_rows(stack: Tensor, fmt: Format, rows: slice) -> Tensor:
    """Some rows of the core that stands for a stack `[matrices, N, ...]`. Padding repeats a matrix's last row."""
    row, height = torch.arange(rows.start, rows.stop, device=stack.device), fmt.core.N // fmt.matrices
    return stack[row // height, (row % height).clamp(max=fmt.N - 1)]


def joined(fmt: Format, device: torch.device, matrices: Iterable[list[PackedWeight]]) -> PackedWeight:
    """The stack of some matrices, each given as the weights whose rows make it."""
    one, specs = replace(fmt, matrices=1), part_specs(fmt)

    def packed(weights: list[PackedWeight]) -> PackedWeight:
        whole = [
            torch.cat(each)[None] for each in zip(*(weight.affine(slice(None)) for weight in weights), strict=True)
        ]

        def affine(rows: slice) -> Unpacked:
            codes, scale, zero_point = (core_rows(each, one, rows) for each in whole)
            return codes, scale, zero_point

        return PackedWeight.build(one, device, affine)

    parts = zip(*(packed(weights).tensors for weights in matrices), strict=True)
    whole = [
        each[0] if axis is None else torch.cat(each, axis)
        for each, (_, _, axis) in zip(parts, specs.values(), strict=True)
    ]
    return PackedWeight.of(fmt, whole).settled()


def matrix_of(fmt: Format, parts: Sequence[Tensor], index: int) -> tuple[Format, list[Tensor]]:
    """One matrix with its padding, as a weight to read."""
    own = [
        part if axis is None else part.unflatten(axis, (fmt.matrices, -1)).select(axis, index).contiguous()
        for part, (_, _, axis) in zip(parts, part_specs(fmt).values(), strict=True)
    ]
    return replace(fmt.core, N=fmt.core.N // fmt.matrices), own
