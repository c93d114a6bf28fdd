"""What is left to do once a model is planned. A job holds no weight, so the floats can go as each is replaced."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight
from qcompile.plan.inventory import Slot, view_key
from qcompile.plan.program import Recipe, pack
from qcompile.quantizers.columns import Columns
from qcompile.quantizers.rounding import check_finite
from qcompile.weight import QuantizedWeight


@dataclass(eq=False)
class Job:
    """One packed copy, and the slots that will share it."""

    slots: list[Slot]
    format: Format
    transposed: bool
    columns: Columns
    group: object  # equal for linears that read one input; None for a table
    is_activated: bool  # whether its outputs go through an activation, one by one

    @property
    def name(self) -> str:
        return self.slots[0].names[0]

    @property
    def couples_rows(self) -> bool:
        """Whether one output's error could make up for another's, by enough to be worth the moments."""
        return self.format.bits <= 4 and not self.is_activated and not self.format.output_rotation

    @property
    def floats(self) -> Tensor:
        return getattr(self.slots[0].module, self.slots[0].attribute).detach()

    @property
    def matrix(self) -> Tensor:
        return self.floats.T if self.transposed else self.floats

    def pack(self) -> PackedWeight:
        return pack(self.floats, self.format, self.transposed, self.name, self.columns)

    def fill(self, packed: PackedWeight) -> None:
        with torch.inference_mode(False):
            parameter = nn.Parameter(QuantizedWeight(packed, self.floats.dtype, self.transposed), requires_grad=False)
        for slot in self.slots:
            slot.fill(parameter)


def jobs_of(recipes: Mapping[Slot, Recipe]) -> list[Job]:
    """Refuses weights that cannot be quantized, and reads all that one weight's codes need of the others."""
    for recipe in recipes.values():
        check_finite(recipe.weight.tensor, recipe.name)
    jobs: dict[object, Job] = {}
    columns: dict[object, Columns] = {}
    group_of = functools.cache(lambda source: source and object())
    activated = {weight for recipe in recipes.values() if recipe.source for weight in recipe.source.others}
    for slot, recipe in recipes.items():
        scales = recipe.columns_key
        if scales not in columns:
            columns[scales] = recipe.columns()
        job = Job(
            [], recipe.format, recipe.transposed, columns[scales], group_of(recipe.source), recipe.weight in activated
        )
        key = view_key(recipe.weight.tensor), recipe.format, recipe.transposed, scales
        jobs.setdefault(key, job).slots.append(slot)
    return list(jobs.values())
