"""Takes a sum that follows a linear into its kernel.

add(qcompile.linear(x, W), b)        ->  qcompile.linear(x, W, b)                  `b` has one value for each output
add(qcompile.fused_linear(...), r)   ->  qcompile.fused_linear(..., residual=r)    `r` has the result's shape
"""

from collections.abc import Iterator
from dataclasses import replace

from torch._prims_common import is_contiguous_or_false
from torch.fx import Node

from qcompile import ops
from qcompile.passes.linears import Linears, decide, find_linears, rebuild
from qcompile.passes.matching import either_order, is_tensor, obstacle
from qcompile.plan.program import Program, aten, same_shape, value


def _sums(y: Node) -> Iterator[tuple[Node, Node]]:
    """Each node that adds a tensor to `y`, with that tensor. In place is as good, where it is `y` that is written."""
    for user in y.users:
        for own, other in either_order(user, aten.add) or either_order(user, aten.add_)[:1]:
            if own is y and other is not y and is_tensor(other):
                yield user, other


def _mismatch(y: Node, other: Node, total: Node) -> str | None:
    if (value(other).dtype, value(other).device) != (value(y).dtype, value(y).device):
        return "what is added has another dtype or device"
    return None if is_contiguous_or_false(value(total)) else "the sum has another memory layout"


def residual_refusal(y: Node, residual: Node, total: Node) -> str | None:
    return (
        _mismatch(y, residual, total)
        if same_shape(value(residual).shape, value(y).shape)
        else "what is added is broadcast"
    )


def _immovable(linears: Linears, total: Node) -> str | None:
    shared = len(linears.outputs[0].users) > 1
    return "the linear's output has a second reader" if shared else obstacle([linears.node, total])


def fuse_bias(program: Program) -> None:
    for linear in find_linears(program):
        if linear.node.target is not ops.linear or linear.biases:
            continue
        for total, bias in _sums(linear.node):
            if same_shape(value(bias).shape, value(linear.node).shape[-1:]):
                if decide(program, "bias", linear, _mismatch(linear.node, bias, total) or _immovable(linear, total)):
                    program.replace(total, program.insert(total, ops.linear, *linear.node.args[:3], bias))
                break


def fuse_residual(program: Program) -> None:
    for linears in find_linears(program):
        y, *others = linears.outputs
        if others or "residual" in linears.settings:
            continue
        for total, residual in _sums(y):
            refusal = residual_refusal(y, residual, total) or _immovable(linears, total)
            if decide(program, "residual", linears, refusal):
                rebuild(program, replace(linears, settings=linears.settings | {"residual": residual}), total, [total])
            break
