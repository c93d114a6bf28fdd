"""The execution plan: a graph of ops and packed weights, with an edge wherever one reads another."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node

from qcompile.formats.format import Format
from qcompile.formats.packed import part_specs, split_parts
from qcompile.plan.program import Program, arguments, op_name, value


class Part(NamedTuple):
    weight: str
    name: str


class Operand(NamedTuple):
    """A packed weight as an op takes it: the format that the op will decode, and the parts that it is handed."""

    format: Format
    parts: tuple[Part | None, ...]  # None for a tensor that belongs to no packed weight


@dataclass(frozen=True)
class PlannedWeight:
    format: Format
    parts: dict[str, Tensor]  # only their shapes, dtypes and devices count
    columns_key: Hashable = None  # equal for weights whose column scales are


@dataclass(frozen=True)
class PlannedOp:
    kind: str  # such as "qcompile.linear" or "add"
    device: torch.device | None = None
    operands: tuple[Operand, ...] = ()
    raw_reads: tuple[Part, ...] = ()  # parts that it takes as if they were ordinary tensors


class ExecutionPlan(nx.DiGraph):
    """Nodes are names. Each has the attribute `op` or the attribute `weight`."""

    def add_weight(self, name: str, weight: PlannedWeight) -> None:
        self.add_node(name, weight=weight)

    def add_op(self, name: str, op: PlannedOp, inputs: Iterable[str] = ()) -> None:
        self.add_node(name, op=op)
        parts = [*op.raw_reads, *(part for operand in op.operands for part in operand.parts)]
        self.add_edges_from((source, name) for source in [*inputs, *(part.weight for part in parts if part)])

    @property
    def ops(self) -> dict[str, PlannedOp]:
        return nx.get_node_attributes(self, "op")

    @property
    def weights(self) -> dict[str, PlannedWeight]:
        return nx.get_node_attributes(self, "weight")


def packed_operands(node: Node) -> list[tuple[Format, list[Node]]]:
    """The packed weights that a node takes."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "qcompile":
        return []
    given = arguments(node)
    formats = given.get("formats") or ([given["format"]] if "format" in given else [])
    return list(split_parts(given["parts"], formats)) if formats else []


def _device(node: Node) -> torch.device | None:
    result = value(node)
    return getattr(result[0] if isinstance(result, list | tuple) and result else result, "device", None)


def build_plan(program: Program) -> ExecutionPlan:
    plan = ExecutionPlan()
    owners: dict[Node, Part] = {}

    def add_weight(name: str, fmt: Format, nodes: list[Node], columns_key: Hashable = None) -> None:
        name, named = f"weight {name}", dict(zip(part_specs(fmt), nodes, strict=True))
        plan.add_weight(name, PlannedWeight(fmt, {part: value(node) for part, node in named.items()}, columns_key))
        owners.update({node: Part(name, part) for part, node in named.items()})

    for recipe, nodes in program.parts.items():
        add_weight(recipe.name, recipe.format, nodes, recipe.columns_key)
    for fmt, nodes in (operand for node in program.graph.nodes for operand in packed_operands(node)):
        if len(nodes) == len(part_specs(fmt)) and not any(node in owners for node in nodes):
            add_weight(nodes[0].name, fmt, nodes)  # the graph came with this op and its parts
    for node in program.graph.nodes:
        if node in owners:
            continue
        taken = packed_operands(node)
        operands = tuple(Operand(fmt, tuple(map(owners.get, parts))) for fmt, parts in taken)
        decoded = {part for _, parts in taken for part in parts}
        raw = tuple(owners[source] for source in node.all_input_nodes if source in owners and source not in decoded)
        inputs = [source.name for source in node.all_input_nodes if source not in owners]
        plan.add_op(node.name, PlannedOp(op_name(node), _device(node), operands, raw), inputs)
    return plan
