"""Puts quantized ops in the place of linears and embeddings whose weight has a recipe.

    linear(x, W, bias)   ->  qcompile.linear(x, parts of W, bias)
    embedding(W, index)  ->  qcompile.embedding(index, parts of W)

An embedding's other arguments shape only the weight's gradient. Where that is wanted, the float op stays behind
`borrow_gradient` with all its arguments, for the backward pass alone.
"""

from typing import Any

from torch.fx import Node

from qcompile import ops
from qcompile.plan.program import Program, arguments, aten, value
from qcompile.plan.uses import slot_read
from qcompile.plan.views import weight_view


def _packed(program: Program, node: Node) -> tuple[list[Node], str] | None:
    """The arguments `parts` and `format` for a node's weight, if it is to be packed the way this node reads it."""
    view = weight_view(program, arguments(node)["weight"])
    recipe = view and program.recipes.get(slot_read(program, view.source, node))
    if not view or not recipe or recipe.transposed != view.transposed or node in program.declined:
        return None
    return program.parts_of(recipe, view.source), recipe.format.text


def _wants_gradient(program: Program, weight: Node) -> bool:
    view = weight_view(program, weight)
    return program.trainable and view is not None and program.weights[view.source].tensor.requires_grad


def borrow(program: Program, node: Node, quantized: Node, *float_arguments: Any, fixed: Node | None = None) -> Node:
    """The float op gives no gradient to `fixed`, which gets its own from the quantized one."""
    detached = fixed and program.insert(node, aten.detach.default, fixed, val=value(fixed))
    given = (detached if each is fixed else each for each in float_arguments)
    return program.insert(node, ops.borrow_gradient, quantized, program.insert(node, node.target, *given))  # type: ignore[arg-type]


def quantize_linear(program: Program) -> None:
    for node in program.calls(aten.linear.default):
        if packed := _packed(program, node):
            x, weight, bias = arguments(node).values()
            y = program.insert(node, ops.linear, x, *packed, bias)
            if _wants_gradient(program, weight):
                y = borrow(program, node, y, x, weight, fixed=x)
            program.replace(node, y)


def quantize_embedding(program: Program) -> None:
    for node in program.calls(aten.embedding.default):
        if packed := _packed(program, node):
            given = arguments(node)
            y = program.insert(node, ops.embedding, given["indices"], *packed, value(node).dtype)
            if _wants_gradient(program, given["weight"]):
                y = borrow(program, node, y, *given.values())
            program.replace(node, y)
