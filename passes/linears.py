"""One view of a quantized linear, whether plain or already fused, which each fusion reads and builds anew."""

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from qcompile import ops
from qcompile.formats.format import Format
from qcompile.kernels.fusion import Epilogue, fusion_fault
from qcompile.passes.matching import first
from qcompile.plan.execution import packed_operands
from qcompile.plan.program import Fusion, Program, arguments, value


@dataclass(frozen=True)
class Linears:
    node: Node
    x: Node
    weights: list[tuple[Format, list[Node]]]
    biases: list[Node]
    settings: dict[str, Any]  # the keyword arguments of `fused_linear`
    outputs: list[Node]

    @property
    def has_epilogue(self) -> bool:
        return any(field in self.settings for field in Epilogue._fields)

    @property
    def fault(self) -> str | None:
        """Why no fused kernel can run it."""
        if value(self.outputs[0]).dtype != value(self.x).dtype:
            return "autocast changes the input's dtype"
        return fusion_fault([fmt for fmt, _ in self.weights])


def find_linears(program: Program) -> Iterator[Linears]:
    for node in program.calls(ops.linear, ops.fused_linear):
        given, weights = arguments(node), packed_operands(node)
        if node.target is ops.linear:
            yield Linears(node, first(node), weights, [given["bias"]] if given["bias"] else [], {}, [node])
        elif len(node.users) == len(value(node)) and all(user.target is operator.getitem for user in node.users):
            outputs = sorted(node.users, key=lambda user: user.args[1])  # type: ignore[arg-type, return-value]
            yield Linears(node, first(node), weights, list(given["biases"]), dict(node.kwargs), outputs)


def decide(program: Program, kind: str, linears: Linears, refusal: str | None) -> bool:
    """Notes a fusion for the report, and says whether to make it."""
    recipes = program.recipes_by_codes()
    where = " + ".join(recipes.get(parts[0], parts[0]).name for _, parts in linears.weights)
    program.fusions.append(Fusion(kind, where, refusal or linears.fault))
    return program.fusions[-1].declined is None


def rebuild(
    program: Program, linears: Linears, before: Node, results: list[Node], inner: Collection[Node] = ()
) -> None:
    """Inserts `linears` as one op, whose outputs stand for `results`. The `inner` nodes go, even those that write."""
    parts = [part for _, parts in linears.weights for part in parts]
    formats = [fmt.text for fmt, _ in linears.weights]
    values = [value(result) for result in results]
    fused = program.insert(before, ops.fused_linear, linears.x, parts, formats, linears.biases, val=values)
    fused.kwargs = linears.settings
    for i, result in enumerate(results):
        result.replace_all_uses_with(program.insert(before, operator.getitem, fused, i, val=values[i]))
    for node in sorted({*results, *inner}, reverse=True):
        if not node._erased:
            program.erase(node)
