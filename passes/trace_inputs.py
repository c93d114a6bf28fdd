"""Finds, for each weight that will be quantized, the others that read its input, and what makes that input.

    norm(x)                                 ->  its gain and shift
    activation(linear(x)) * linear(x), ...  ->  the rows of those linears, and the norm before them

Where either is found, formats that gain from it get column scales. The graph itself is not changed.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from qcompile.passes.matching import CASTS, first, is_last_axis, is_tensor, piece
from qcompile.passes.norms import find_any_norm
from qcompile.plan.inventory import Weight
from qcompile.plan.program import Program, Recipe, Source, aten, same_shape, value
from qcompile.plan.uses import slot_read
from qcompile.plan.views import packet, weight_view
from qcompile.quantizers.columns import Estimate, Rows
from qcompile.weight import QuantizedWeight

_SAME_VALUES = {*CASTS, aten.contiguous, aten.clone, aten.alias, aten.dropout}
_SAME_ORDER = {aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze}


def _keeps_columns(node: Any) -> bool:
    op = packet(node)
    if op is aten.transpose:
        return not any(is_last_axis(node, dim) for dim in node.args[1:])
    if op is aten.permute:
        return is_last_axis(node, node.args[1][-1])
    return op in (*_SAME_VALUES, *_SAME_ORDER) and same_shape(value(node).shape[-1:], value(first(node)).shape[-1:])


def _origin(node: Any) -> Any:
    """The node whose columns these are, but for casts, dropout and the arrangement of the leading axes."""
    while _keeps_columns(node):
        node = first(node)
    return node


def _recipe(program: Program, linear: Node) -> Recipe | None:
    """That of a linear whose floats are yet to be quantized."""
    view = weight_view(program, linear.args[1]) if linear not in program.declined else None
    recipe = view and program.recipes.get(slot_read(program, view.source, linear))
    return recipe if recipe and not isinstance(recipe.weight.tensor, QuantizedWeight) else None


class Producer(NamedTuple):
    linear: Node
    start: int  # the output that makes the first column
    recipe: Recipe


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _producers(program: Program, x: Node) -> list[Producer]:
    """If each column of `x` is a function of one output of each of some linears, those that will be quantized."""
    found, seen, pending = set(), set(), [x] if _is_pointwise(x) else []
    while pending:
        node = _origin(pending.pop())
        if node in seen or not is_tensor(node) or not value(node).ndim or node in program.weights:
            continue
        seen.add(node)
        whole, start, _ = piece(node) or (node, 0, 0)
        if not same_shape(value(node).shape[-1:], value(x).shape[-1:]):
            return []
        if (linear := _origin(whole)).target is aten.linear.default:
            found.add((linear, start))
        elif _is_pointwise(node):
            pending += node.all_input_nodes
        else:
            return []
    return [Producer(linear, start, recipe) for linear, start in sorted(found) if (recipe := _recipe(program, linear))]


def _vector(program: Program, node: Node | None) -> Weight | None:
    weight = program.weights.get(_origin(node))
    return weight if weight and weight.tensor.ndim == 1 else None


def _source(program: Program, x: Node, readers: list[Recipe]) -> Source:
    weights, norm = tuple(reader.weight for reader in readers), find_any_norm(x)
    producers = [] if norm else _producers(program, x)
    if program.options.saved_as or (not norm and not producers):
        return Source(weights)
    if len(earlier := {_origin(first(producer.linear)) for producer in producers}) == 1:
        norm = find_any_norm(*earlier)
    gain, shift = (_vector(program, norm.gain), _vector(program, norm.shift)) if norm else (None, None)
    estimate = Estimate(
        tuple(reader.transposed for reader in readers),
        tuple(Rows(recipe.transposed, start, start + readers[0].format.K) for _, start, recipe in producers),
        has_gain=gain is not None,
        plus_one=bool(gain and norm and norm.plus_one),
        has_shift=shift is not None,
    )
    return Source(weights, estimate, (*(each.recipe.weight for each in producers), *filter(None, (gain, shift))))


def trace_inputs(*programs: Program) -> None:
    """Completes the recipes. A weight that is used several times goes by its first use."""
    recipes = programs[0].recipes
    sources: dict[Weight, Source | None] = {}
    tables = {
        program.weights[view.source]
        for program in programs
        for node in program.calls(aten.embedding.default)
        if (view := weight_view(program, first(node)))
    }
    for program in programs:
        groups: defaultdict[Node, list[Recipe]] = defaultdict(list)
        for linear in program.calls(aten.linear.default):
            recipe = _recipe(program, linear)
            if recipe and recipe.weight not in tables and recipe.weight not in sources:
                sources[recipe.weight] = None
                groups[_origin(first(linear))].append(recipe)
        for x, readers in groups.items():
            sources |= dict.fromkeys((reader.weight for reader in readers), _source(program, x, readers))
    for slot, recipe in recipes.items():
        recipes[slot] = replace(recipe, source=sources.get(recipe.weight)).in_format(recipe.format)
