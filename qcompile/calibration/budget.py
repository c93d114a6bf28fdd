"""Spends an average number of bits where the model's output is most sensitive to error."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qcompile.backend.capture import Call
from qcompile.calibration.gradients import differentiable, projection
from qcompile.formats.format import PER_ROW, SCHEMES, Format
from qcompile.formats.packed import stored_bytes
from qcompile.plan import Program
from qcompile.plan.inventory import Weight
from qcompile.plan.program import Recipe
from qcompile.progress import progress
from qcompile.quantizers.rounding import check_finite, round_to_nearest

GROUP_SIZES = (32, 64, 128, PER_ROW)
TRIED_ROWS = 64  # of a weight, on which each format's error is measured


class Candidate(NamedTuple):
    """For all the weights that read one input."""

    recipes: dict[Recipe, Recipe]  # what each becomes
    size: int  # in bytes


def _matrix(recipe: Recipe, like_weight: Tensor) -> Tensor:
    return (like_weight.mT if recipe.transposed else like_weight).detach().flatten(0, -2)


def _candidates(program: Program) -> Iterator[list[Candidate]]:
    """For each group of weights. One that an override names has a single candidate."""
    groups: defaultdict[object, dict[Recipe, None]] = defaultdict(dict)
    for slot, recipe in program.recipes.items():
        groups[(recipe,) if program.options.override(slot.names) else recipe.source or recipe.weight][recipe] = None
    sizes = [program.options.group_size] if program.options.group_size else GROUP_SIZES
    codings = [(scheme, size) for scheme, (_, grid) in SCHEMES.items() if grid == "affine" for size in sizes]

    def coded(recipe: Recipe, scheme: str, size: int) -> Recipe:
        N, K, layout = recipe.format.N, recipe.format.K, recipe.format.layout
        fmt = Format.of(scheme, N, K, PER_ROW if size > K else size, layout)
        return recipe.in_format(replace(fmt, matrices=recipe.format.matrices))

    for key, recipes in groups.items():
        is_fixed = type(key) is tuple
        ways = [{each: each if is_fixed else coded(each, *coding) for each in recipes} for coding in codings]
        distinct = {tuple(way.values()): way for way in ways}.values()
        yield [Candidate(way, sum(stored_bytes(each.format) for each in way.values())) for way in distinct]


def _sensitivities(model: nn.Module, program: Program, samples: list[Call]) -> dict[Weight, Tensor]:
    """For each column of each weight, the cost of errors as large as their rows' weights."""
    found: dict[Weight, Tensor] = {}

    def reduce(recipe: Recipe, alias: Tensor) -> None:
        assert alias.grad is not None
        gradient, alias.grad = _matrix(recipe, alias.grad.to_dense()).float(), None
        costs = _matrix(recipe, alias).float().square().mean(1) @ gradient.square_()
        found[recipe.weight] = found.get(recipe.weight, 0) + costs

    seeded = torch.Generator().manual_seed(0)
    recipes = {recipe.weight: recipe for recipe in program.recipes.values()}
    with differentiable(model, program.inventory, recipes.__contains__) as aliases:
        for weight, alias in aliases.items():  # so that only one gradient is held at a time
            alias.register_post_accumulate_grad_hook(functools.partial(reduce, recipes[weight]))
        for args, kwargs in progress(copy.deepcopy(samples), "measuring sensitivity", "sample"):
            if (loss := projection(model(*args, **kwargs), seeded)) is None:
                raise ValueError("bits needs a model whose output has a gradient, to measure what each weight matters")
            loss.backward()
    if broken := next((weight for weight, costs in found.items() if not costs.isfinite().all()), None):
        raise ValueError(f"the samples give NaN or infinite gradients at {broken.names[0]}")
    return found


def _costs(candidates: list[Candidate], sensitivities: dict[Weight, Tensor]) -> list[float]:
    """A weight that no sample reached is taken to be as sensitive as the middle one."""
    usual = sorted(float(each.sum()) for each in sensitivities.values())[len(sensitivities) // 2]
    columns = {recipe.columns_key: recipe for candidate in candidates for recipe in candidate.recipes.values()}
    scales = {key: recipe.columns() for key, recipe in columns.items()}

    def cost(recipe: Recipe) -> float:
        rows = _matrix(recipe, recipe.weight.tensor)
        rows = rows[:: max(len(rows) // TRIED_ROWS, 1)].float()
        fmt = replace(recipe.format, N=len(rows), layout="canonical", matrices=0)
        errors = (round_to_nearest(rows, fmt, scales[recipe.columns_key]).dequantize() - rows).square()
        relative = (errors / rows.square().mean(1, keepdim=True)).nan_to_num(0).mean(0)
        return float((relative * sensitivities.get(recipe.weight, usual / fmt.K)).sum())

    return [sum(map(cost, candidate.recipes.values())) for candidate in candidates]


def spend(sizes: list[list[int]], costs: list[list[float]], budget: float) -> list[int]:
    """A candidate from each list. From the smallest, it takes the step that saves most for its size, while any fits."""
    chosen = [min(range(len(each)), key=lambda i: (each[i], own[i])) for each, own in zip(sizes, costs, strict=True)]
    budget -= sum(each[i] for each, i in zip(sizes, chosen, strict=True))
    while steps := [
        ((costs[group][now] - costs[group][i]) / more, group, i, more)
        for group, now in enumerate(chosen)
        for i, size in enumerate(sizes[group])
        if 0 < (more := size - sizes[group][now]) <= budget and costs[group][i] < costs[group][now]
    ]:
        _, group, chosen[group], more = max(steps)
        budget -= more
    return chosen


def check_budget(program: Program, bits: float) -> float:
    """Gives the budget in bytes, or refuses one that cannot be met."""
    count = sum(math.prod(recipe.format.shape) for recipe in set(program.recipes.values()))
    least = sum(min(candidate.size for candidate in candidates) for candidates in _candidates(program))
    if least > bits * count / 8:
        raise ValueError(
            f"bits={bits} cannot be met; the least for this model is {math.ceil(800 * least / count) / 100}"
        )
    return bits * count / 8


def allocate(model: nn.Module, program: Program, budget: float, samples: list[Call]) -> None:
    """Changes the formats of the recipes, which all of a model's programs share."""
    for recipe in program.recipes.values():
        check_finite(recipe.weight.tensor, recipe.name)
    if not program.recipes:
        return
    groups, sensitivities = list(_candidates(program)), _sensitivities(model, program, samples)
    costs = [_costs(candidates, sensitivities) for candidates in progress(groups, "trying formats", "layer")]
    chosen = spend([[candidate.size for candidate in candidates] for candidates in groups], costs, budget)
    changes = {
        old: new for candidates, i in zip(groups, chosen, strict=True) for old, new in candidates[i].recipes.items()
    }
    program.recipes.update({slot: changes[recipe] for slot, recipe in program.recipes.items()})
