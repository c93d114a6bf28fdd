"""Recognizes products with a stack of matrices that is one parameter, as a layer's experts are.

    x @ V, V @ x, linear(x, V, bias)     V is the stack, `stack[choice]` or `stack.index_select(0, choice)`
    _grouped_mm(x, stack, ends)

The matrices may be transposed, copied or cast on the way.
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from qcompile.plan.program import Program, arguments, aten, op_name, value
from qcompile.plan.views import viewed

MATMULS = (aten.bmm.default, aten.matmul.default, aten.mm.default)
# transformers' own op for where torch's cannot be compiled. It gives zeros after the last group.
ZERO_FILLING = "transformers.grouped_mm_fallback"


class StackView(NamedTuple):
    source: Node
    transposed: bool
    selection: Node | None


class StackProduct(NamedTuple):
    view: StackView  # `transposed` says whether the parameter is `[E, K, N]`
    x: Node
    form: str  # as `qcompile.stacked_linear` takes it
    ends: Node | None = None
    bias: Node | None = None


def choice_of(node: Node) -> Any:
    """The indices, or the one number, by which a node takes some matrices of a stack; None for any other node."""
    if node.target is aten.index.Tensor:
        choice, *others = arguments(node)["indices"]
        return None if others or value(choice).dtype not in (torch.int32, torch.int64) else choice
    is_selection = node.target in (aten.index_select.default, aten.select.int) and node.args[1] in (0, -3)
    return node.args[2] if is_selection else None


def stack_view(program: Program, node: Any) -> StackView | None:
    (source, transposed), selection = viewed(node), None
    if isinstance(source, Node) and choice_of(source) is not None:
        whole = viewed(source.args[0])
        source, transposed, selection = whole.source, transposed != whole.transposed, source
    is_stack = isinstance(source, Node) and source in program.weights and value(source).ndim == 3
    return StackView(source, transposed, selection) if is_stack else None


def stack_product(program: Program, node: Node) -> StackProduct | None:
    is_grouped = node.target is aten._grouped_mm.default or op_name(node) == ZERO_FILLING
    if not is_grouped and node.target not in (*MATMULS, aten.linear.default):
        return None
    x, other, *rest = arguments(node).values()
    left, right = stack_view(program, x), stack_view(program, other)
    if left and not right and node.target in MATMULS:
        return StackProduct(left, other, "columns")
    if left or not right:
        return None
    if node.target is aten.linear.default:
        return StackProduct(right, x, "rows", bias=rest[0])
    right = right._replace(transposed=not right.transposed)
    if not is_grouped:
        return StackProduct(right, x, "rows")
    is_plain = value(x).ndim == 2 and not right.selection and not any(rest[1:])
    form = "groups" if node.target is aten._grouped_mm.default else "groups, then zeros"
    return StackProduct(right, x, form, rest[0]) if is_plain else None
