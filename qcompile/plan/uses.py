"""How a graph reads its matrices: through which views, by which ops, and in what role."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.fx import Node

from qcompile.formats.format import FLOAT_DTYPES
from qcompile.plan.inventory import Slot, Weight
from qcompile.plan.program import Program, arguments, aten, op_name, same_shape, value

_SAME = {aten.alias, aten.detach, aten.detach_, aten.contiguous, aten.clone, aten.to, aten._to_copy, aten.type_as}
_SAME_IF_SHAPE_IS = {aten.view, aten.reshape, aten.expand}
_FLIPS = {aten.t, aten.numpy_T, aten.mT, aten.mH, aten.matrix_H, aten.adjoint}
_SWAPS = {aten.transpose, aten.swapaxes, aten.swapdims}
_BEFORE_A_CHOICE = {
    aten.softmax,
    aten.log_softmax,
    aten.sigmoid,
    aten.add,
    aten.mul,
    aten.div,
    *_SAME,
    *_SAME_IF_SHAPE_IS,
}
_CHOICES = {aten.topk, aten.sort, aten.argsort}


class View(NamedTuple):
    source: Node  # the parameter's own node
    transposed: bool


class Use(NamedTuple):
    node: Node
    weight: Weight
    slot: Slot
    role: Literal["linear", "head", "router", "table", "other"]
    transposed: bool = False
    reason: str = ""  # for the role "other"


def packet(node: object) -> object:
    """The op that a node calls, whatever the overload."""
    return getattr(node.target, "overloadpacket", None) if isinstance(node, Node) else None


def flips(node: Node) -> bool | None:
    """Whether a node transposes the matrix that is its first argument; None if it gives other values."""
    op, source = packet(node), node.args[0] if node.args else None
    if not isinstance(source, Node) or not isinstance(value(source), Tensor) or value(source).ndim != 2:
        return None
    before, after = value(source), value(node)
    if not isinstance(after, Tensor) or after.device != before.device or node.target is aten.view.dtype:
        return None
    if after.dtype != before.dtype and after.dtype not in FLOAT_DTYPES:
        return None
    if op in _SAME or (op in _SAME_IF_SHAPE_IS and same_shape(after.shape, before.shape)):
        return False
    if op in _SWAPS:
        return node.args[1] % 2 != node.args[2] % 2  # type: ignore[operator]
    if op is aten.permute:
        return arguments(node)["dims"][0] % 2 == 1
    return True if op in _FLIPS else None


def weight_view(program: Program, node: object) -> View | None:
    """The matrix parameter that a node is, but for transposes, copies and casts."""
    transposed = False
    while isinstance(node, Node) and node not in program.weights:
        flip = flips(node)
        if flip is None:
            return None
        node, transposed = node.args[0], transposed != flip
    return View(node, transposed) if isinstance(node, Node) and program.weights[node].tensor.ndim == 2 else None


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


def _readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each op that reads a matrix's values, with the view that it reads them through."""
    for user in node.users:
        if user.args and user.args[0] is node and flips(user) is not None:
            yield from _readers(user)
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
        for node, through in _readers(source):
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
            elif node.op == "output":
                yield use._replace(reason="it is an output of the graph")
            else:
                yield use._replace(reason=f"it is read by {op_name(node)}, not as the weight of a linear or embedding")
