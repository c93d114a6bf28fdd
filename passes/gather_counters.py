"""Keeps a KV cache's length counters, one to a layer, from costing two launches in every layer.

    p = arange(1) + n; n += 1; qcompile.attention(..., p, ...)  ->  qcompile.attention(..., n, ...); ...; all n += 1

An increment moves to the graph's end only if nothing reads the counter after it, through a view or otherwise.
"""

from collections import Counter, defaultdict

from torch.fx import Node

from qcompile import ops
from qcompile.passes.matching import either_order, first, is_increment, is_number, is_tensor
from qcompile.plan.program import Program, arguments, aten, is_pure, value

COPYING = {aten.add.Tensor, aten.sub.Tensor, aten.clone.default}


def _postponable(program: Program) -> dict[Node, Node]:
    """Each counter's increment, where that can wait."""
    inputs = [node for node in program.graph.find_nodes(op="placeholder") if is_tensor(node)]
    sharers = Counter(value(node).untyped_storage()._cdata for node in inputs)
    return {
        first(node): node
        for node in program.calls(aten.add_.Tensor)
        if is_increment(node)
        and is_number(node.args[1])
        and not node.users
        and sharers[value(first(node)).untyped_storage()._cdata] == 1
        and all(user is node or (user < node and user.target in COPYING) for user in first(node).users)
    }


def _is_zero(node: object) -> bool:
    return isinstance(node, Node) and is_pure(node) and node.target is aten.arange.default and node.args == (1,)


def gather_counters(program: Program) -> None:
    increments = _postponable(program)
    moved: defaultdict[tuple[object, object], dict[Node, Node]] = defaultdict(dict)
    for attention in program.calls(ops.attention):
        position = arguments(attention)["position"]
        for zero, counter in either_order(position, aten.add):
            alone = len(position.users) == 1 and _is_zero(zero) and len(zero.users) == 1
            if alone and counter in increments and value(counter).device == value(position).device:
                program.replace(position, counter)
                moved[increments[counter].args[1], value(counter).device][counter] = increments[counter]
    for (amount, _), counters in moved.items():
        for increment in counters.values():
            program.erase(increment)
        program.insert(program.graph.output_node(), aten._foreach_add_.Scalar, list(counters), amount)
