"""How a graph reads its matrices: through which views, by which ops, and in what role."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import nn
from torch.fx import Node

from qcompile.plan.inventory import Slot, Weight
from qcompile.plan.program import Program, aten, op_name, value
from qcompile.plan.stacks import choice_of, stack_product, stack_view
from qcompile.plan.views import SAME, SAME_IF_SHAPE_IS, flips, packet, weight_view

_BEFORE_A_CHOICE = {
    aten.softmax,
    aten.log_softmax,
    aten.sigmoid,
    aten.add,
    aten.mul,
    aten.div,
    *SAME,
    *SAME_IF_SHAPE_IS,
}
_CHOICES = {aten.topk, aten.sort, aten.argsort}


class Use(NamedTuple):
    node: Node
    weight: Weight
    slot: Slot
    role: Literal["linear", "head", "router", "table", "stack", "other"]
    transposed: bool = False
    reason: str = ""  # for the role "other"


def slot_read(program: Program, source: Node, reader: Node) -> Slot:
    """Which of a tied weight's slots an op reads: the one whose name ends most like the op's module's path."""
    if source in program.slots:
        return program.slots[source]
    stack = list(reader.meta.get("nn_module_stack", {}).values())
    path = [word for word in re.findall(r"\w+", stack[-1][0] if stack else "") if word not in ("_modules", "__dict__")]

    def likeness(name: str) -> int:
        same = [a == b for a, b in zip(reversed(name.split(".")[:-1]), reversed(path), strict=False)]
        return [*same, False].index(False)

    return max(program.weights[source].slots, key=lambda slot: max(map(likeness, slot.names)))


def _readers(program: Program, node: Node) -> Iterator[tuple[Node, Node]]:
    """Each op that reads a matrix's values, with the view that it reads them through."""
    for user in node.users:
        is_view = flips(user) is not None or (choice_of(user) is not None and stack_view(program, user))
        if is_view and user.args[0] is node:
            yield from _readers(program, user)
        elif user.target is not aten._assert_tensor_metadata.default:
            yield user, node


def _feeds_a_choice(node: Node, depth: int = 6) -> bool:
    return depth > 0 and any(
        packet(user) in _CHOICES or (packet(user) in _BEFORE_A_CHOICE and _feeds_a_choice(user, depth - 1))
        for user in node.users
    )


def _last_linears(program: Program) -> set[Node]:
    """The linears whose result reaches no other linear."""
    feeds_one: set[Node] = set()
    for node in reversed(program.graph.nodes):
        if node in feeds_one or node.target is aten.linear.default:
            feeds_one.update(node.all_input_nodes)
    return set(program.calls(aten.linear.default)) - feeds_one


def is_declared_table(weight: Weight) -> bool:
    return weight.tensor.ndim == 2 and any(isinstance(slot.module, nn.Embedding) for slot in weight.slots)


def _vocabularies(program: Program) -> set[int]:
    views = (weight_view(program, node.args[0]) for node in program.calls(aten.embedding.default))
    looked_up = {program.weights[view.source].tensor.shape[view.transposed] for view in views if view}
    return looked_up | {len(weight.tensor) for weight in program.inventory.values() if is_declared_table(weight)}


def find_uses(program: Program) -> Iterator[Use]:
    """Every read of a matrix parameter, once `fold_linear` has run."""
    last, vocabularies = _last_linears(program), _vocabularies(program)
    for source, weight in program.weights.items():
        for node, through in _readers(program, source):
            view = weight_view(program, through)
            use = Use(node, weight, slot_read(program, source, node), "other", view is not None and view.transposed)
            position = node.args.index(through) if node.args.count(through) == 1 else None
            if node in program.declined:
                yield use._replace(reason=program.declined[node])
            elif view and node.target is aten.embedding.default and position == 0:
                yield use._replace(role="table")
            elif view and node.target is aten.linear.default and position == 1:
                is_head = node in last and value(through).shape[0] in vocabularies
                yield use._replace(role="head" if is_head else "router" if _feeds_a_choice(node) else "linear")
            elif (product := stack_product(program, node)) and product.view.source is source:
                yield use._replace(role="stack", transposed=product.view.transposed)
            elif node.op == "output":
                yield use._replace(reason="it is an output of the graph")
            else:
                yield use._replace(reason=f"it is read by {op_name(node)}, not as the weight of a linear or embedding")
