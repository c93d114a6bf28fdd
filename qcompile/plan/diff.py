"""Graphs as stable text. A line is one op; weights go by their names and formats, other tensors by dtype and shape.

    - linear(f32[2,128], fc.weight, fc.bias)
    + qcompile.linear(f32[2,128], fc.weight:int4/g128, fc.bias)

No generated name appears, so a diff changes only where the graph does. Sizes are those of the example.
"""

import operator

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.formats.format import dtype_name
from qcompile.plan.execution import packed_operands
from qcompile.plan.program import Program, op_name, traced_size, value
from qcompile.plan.uses import slot_read

Listing = list[tuple[str, str]]  # each op's identity and its line, in order


def _size(size: int | torch.SymInt) -> str:
    example = traced_size(size)
    return "?" if example is None else str(example)


def _type(result: object) -> str:
    if isinstance(result, Tensor):
        dtype = dtype_name(result.dtype).replace("float", "f").replace("int", "i")
        return f"{dtype}[{','.join(map(_size, result.shape))}]"
    return _size(result) if isinstance(result, torch.SymInt) else "?"


def _line(program: Program, node: Node, packed_names: dict[Node, str]) -> str:
    hidden = [fmt.text for fmt, _ in packed_operands(node)]

    def show(argument: object) -> str:
        if isinstance(argument, list | tuple):
            items = list(map(show, argument))
            is_parts = argument and all(isinstance(item, Node) and item in packed_names for item in argument)
            return ", ".join(dict.fromkeys(items)) if is_parts else f"[{', '.join(items)}]"
        if not isinstance(argument, Node):
            return dtype_name(argument) if isinstance(argument, torch.dtype) else str(argument)
        if argument in program.weights:
            return slot_read(program, argument, node).names[0]
        return packed_names.get(argument) or _type(value(argument))

    given = [argument for argument in node.args if argument not in hidden and argument != hidden]
    while given and given[-1] in (None, []):
        given.pop()
    return f"{op_name(node)}({', '.join([*map(show, given), *(f'{k}={show(v)}' for k, v in node.kwargs.items())])})"


def listing(program: Program) -> Listing:
    packed_names = {
        node: f"{recipe.name}:{recipe.format.label}" for recipe, nodes in program.parts.items() for node in nodes
    }
    calls = (node for node in program.graph.nodes if node.op in ("call_function", "call_method"))
    return [(node.name, _line(program, node, packed_names)) for node in calls if node.target is not operator.getitem]


def diff(before: Listing, after: Listing) -> str:
    """The ops that left and those that came, in graph order."""
    kept = set(before) & set(after)
    changes: list[list[str]] = [[] for _ in range(len(kept) + 1)]  # by the number of kept ops that come first
    for sign, entries in (("-", before), ("+", after)):
        position = 0
        for entry in entries:
            if entry in kept:
                position += 1
            else:
                changes[position].append(f"{sign} {entry[1]}")
    return "\n".join(line for lines in changes for line in lines)
