"""What Inductor needs to compile a GPU graph well, where a step is so short that each launch counts."""

import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from qcompile import ops
from qcompile.plan.program import Program, arguments, aten, same_shape, value

MOST_EXPERTS = 512
LONGEST_SORT = 256  # that Inductor writes a kernel for


def _call(program: Program, before: Node, target: Any, *args: Any) -> Node:
    return program.insert(before, target, *args, val=target(*map_arg(args, value)))


def _is_plain_on_gpu(node: Node) -> bool:
    """Whether a product's tensors have one dtype, so that autocast did nothing to it."""
    return value(node).is_cuda and all(value(each).dtype == value(node).dtype for each in node.all_input_nodes)


def multiply_outer_products(program: Program) -> None:
    """A rotary table's angles are a matrix product with nothing to sum, which Inductor would hand to cuBLAS."""
    for node in filter(_is_plain_on_gpu, program.calls(aten.matmul.default)):
        left, right = map(value, arguments(node).values())
        if min(left.ndim, right.ndim) > 1 and same_shape(left.shape[-1:], (1,)):
            product = _call(program, node, aten.mul.Tensor, *node.args)
            program.replace(node, _call(program, node, aten.contiguous.default, product))


def sum_routers_products(program: Program) -> None:
    """At one row, a sum that Inductor writes takes half as long as cuBLAS does for a router's small float linear."""
    routers = program.calls(aten.linear.default) if any(program.calls(ops.stacked_linear)) else ()
    for node in filter(_is_plain_on_gpu, routers):
        x, weight, bias = arguments(node).values()
        is_one_row = same_shape(value(x).shape[:-1], (1,) * (value(x).ndim - 1))
        if is_one_row and value(weight).ndim == 2 and weight in program.weights and len(value(weight)) <= MOST_EXPERTS:
            wide = _call(program, node, aten.to.dtype, x, torch.promote_types(value(x).dtype, torch.float32))
            terms = _call(
                program, node, aten.mul.Tensor, _call(program, node, aten.unsqueeze.default, wide, -2), weight
            )
            y = _call(program, node, aten.sum.dim_IntList, terms, [-1])
            y = y if bias is None else _call(program, node, aten.add.Tensor, y, bias)
            program.replace(node, _call(program, node, aten.to.dtype, y, value(node).dtype))


def sort_instead_of_topk(program: Program) -> None:
    """`topk` takes two slow launches, where a short sort is fused with the softmax before it."""
    for node in program.calls(aten.topk.default) if any(program.calls(ops.stacked_linear)) else ():
        x, count, axis, largest, _ = arguments(node).values()
        length = value(x).shape[axis] if value(x).ndim else None
        if not value(x).is_cuda or type(length) is not int or length > LONGEST_SORT:
            continue
        settings = {"stable": True, "dim": axis, "descending": largest}
        sort = program.insert(node, aten.sort.stable, x, val=tuple(torch.sort(value(x), **settings)))
        sort.kwargs = settings
        for user in list(node.users):
            whole = _call(program, node, operator.getitem, sort, user.args[1])
            best = _call(program, node, aten.slice.Tensor, whole, axis, 0, count)
            program.replace(user, _call(program, node, aten.contiguous.default, best))
