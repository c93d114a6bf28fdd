"""Checkpoints hold each expert's linears apart, where the model holds one stack. This joins them, one stack at a time.

A stack's *pieces* are, for each expert, the prefixes of the linears whose rows make its matrix.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from qcompile.checkpoints.files import CheckpointError, Entry, Tensors, blaming
from qcompile.checkpoints.readers.layer import StoredLayer
from qcompile.formats import stacks, transforms
from qcompile.formats.format import Grid
from qcompile.formats.packed import PackedWeight

Pieces = list[list[str]]
# Stacks do not round their inputs. These grids read the same codes.
WEIGHT_ONLY: dict[Grid, Grid] = {"symmetric": "affine", "global": "affine", "e4m3": "float8"}


def join_floats(tensors: Tensors, name: str, pieces: Pieces) -> None:
    """Puts one entry in the place of the pieces'."""
    with blaming(name):
        entries = [[tensors.pop(f"{prefix}weight") for prefix in expert] for expert in pieces]

    def read() -> Tensor:
        with blaming(entries[0][0]):
            matrices = [[entry.read() for entry in expert] for expert in entries]
            if len({each.shape for expert in matrices for each in expert}) > 1:
                raise ValueError("the experts' matrices differ in shape")
            return torch.cat([each for expert in matrices for each in expert]).unflatten(0, (len(pieces), -1))

    tensors[name] = Entry(entries[0][0].file, name, read)


def read_stack(
    whole: StoredLayer, pieces: Pieces, read: Callable[[StoredLayer], PackedWeight | None]
) -> PackedWeight | None:
    """None if its first piece is not quantized. `whole` has the sizes of one expert's matrix."""
    layers = [[replace(whole, prefix=prefix, N=whole.N // len(expert)) for prefix in expert] for expert in pieces]
    if (first := read(layers[0][0])) is None:
        return None
    if transforms.specs(first.format):
        raise CheckpointError(f"{layers[0][0].where('*')}: experts with act-order or rotations are not read")

    def alike(layer: StoredLayer) -> PackedWeight:
        if (packed := read(layer)) is None or packed.format != first.format:
            raise layer.fault("*", f"it is not {first.format.label}, as the stack's first linear is")
        return packed

    fmt = replace(
        first.format, N=whole.N, matrices=len(pieces), grid=WEIGHT_ONLY.get(first.format.grid, first.format.grid)
    )
    return stacks.joined(fmt, whole.device, (list(map(alike, expert)) for expert in layers))
