"""Quantizes a float checkpoint as it is read, to the codes that `quantize` would choose."""

import functools
from typing import Any

from torch import Tensor, nn

from qcompile import planning
from qcompile.checkpoints.filling import Filling
from qcompile.options import Options
from qcompile.plan.inventory import Slot, Weight
from qcompile.plan.program import Recipe, pack
from qcompile.progress import progress
from qcompile.quantizers.rounding import NO_COLUMNS
from qcompile.reloading import Reloader
from qcompile.weight import QuantizedWeight


def stream(filling: Filling, example: object, options: Options) -> None:
    names: dict[Slot, str] = {}
    for weight in filling.inventory.values():
        names |= filling.stored_names(weight)
        for slot in weight.slots:
            if names[slot] not in filling.source.pieces:  # A stack is checked when it is joined.
                filling.checked(filling.source.tensors[names[slot]], weight.tensor)
    filling.read_buffers()
    device = filling.device_of(next(filling.model.parameters()))
    with planning.without_values(filling.model, device, names, filling.dtype, filling.buffers):
        program = planning.plan(filling.model, example, options)
    # The plan's slots are its own, and are known here by their first names.
    own = {slot.names[0]: (slot, weight.tensor) for weight in filling.inventory.values() for slot in weight.slots}

    def floats(weight: Weight) -> Tensor:
        slot, like = own[weight.names[0]]
        return filling.plain(names[slot], like, copy=False)

    columns: dict[Any, Any] = {None: NO_COLUMNS}

    @functools.cache
    def quantized(recipe: Recipe) -> nn.Parameter:
        if recipe.estimate and recipe.columns_key not in columns:
            columns[recipe.columns_key] = recipe.estimate.columns(map(floats, recipe.operands))
        packed = pack(floats(recipe.weight), recipe.format, recipe.transposed, recipe.name, columns[recipe.columns_key])
        return nn.Parameter(QuantizedWeight(packed, recipe.weight.tensor.dtype, recipe.transposed), requires_grad=False)

    for weight in progress(program.inventory.values(), "loading", "weight"):
        kept = None
        for planned in weight.slots:
            slot, like = own[planned.names[0]]
            if planned not in program.recipes and kept is None:
                kept = nn.Parameter(filling.plain(names[slot], like), like.requires_grad)
            filling.parameters[slot] = quantized(program.recipes[planned]) if planned in program.recipes else kept  # type: ignore[assignment]
            if planned in program.left:
                filling.left[slot] = program.left[planned]
    filling.apply()
    Reloader.of(program.recipes).install(filling.model)
