"""Removes ops that change nothing, so that the fusions' patterns stay small.

    to(x) of x's own dtype and device, alias(x), a slice or view of all of x, dropout when not training   ->  x
    view(qcompile.linear(view(x)))   ->  qcompile.linear(x)     where the views only flatten and restore leading axes

Each of the first kind gives `x` itself or a view of it, so a write through either is still seen by both.
"""

import torch
from torch._ops import OpOverload
from torch.fx import Node

from qcompile import ops
from qcompile.passes.matching import CASTS, first, is_tensor, obstacle
from qcompile.plan.program import Program, arguments, aten, same_shape, value
from qcompile.plan.views import packet

RESHAPES = (aten.view, aten.reshape)


def _takes_values_alone(user: Node) -> bool:
    """Whether a user cannot tell a tensor from a view of all of it, as `t_` or a hook on its gradient could."""
    return user.op in ("output", "call_module") or (
        isinstance(user.target, OpOverload) and torch.Tag.inplace_view not in user.target.tags
    )


def _changes_nothing(node: Node) -> bool:
    op = packet(node)
    if op not in (*CASTS, *RESHAPES, aten.alias, aten.slice, aten.dropout) or not is_tensor(first(node)):
        return False
    if not all(map(_takes_values_alone, (*node.users, *first(node).users))):
        return False
    before, after, given = value(first(node)), value(node), arguments(node)
    if op is aten.dropout:
        return not given["train"]
    if op in (*RESHAPES, aten.slice):
        return before.dtype == after.dtype and same_shape(before.shape, after.shape)
    copies = op is aten._to_copy or given.get("copy") or given.get("memory_format")
    return not copies and (before.dtype, before.device) == (after.dtype, after.device)


def _unflatten(program: Program, linear: Node) -> None:
    flat, (restored, *others) = first(linear), linear.users or [None]
    if packet(flat) not in RESHAPES or restored is None or others or packet(restored) not in RESHAPES:
        return
    x = first(flat)
    if aten.view.dtype in (flat.target, restored.target) or obstacle([flat, linear, restored]):
        return
    wanted = (*value(x).shape[:-1], value(linear).shape[-1])
    if same_shape(value(x).shape[-1:], value(flat).shape[-1:]) and same_shape(value(restored).shape, wanted):
        program.replace(restored, program.insert(restored, ops.linear, x, *linear.args[1:]))


def tidy(program: Program) -> None:
    for node in program.calls(torch._C._log_api_usage_once):
        program.erase(node)
    for node in program.calls(aten._assert_tensor_metadata.default):
        if first(node).op == "call_function":  # follows from the inputs' own checks, which stay
            program.erase(node)
    for node in list(program.graph.nodes):
        if not node._erased and _changes_nothing(node):
            program.replace(node, first(node))
    for linear in program.calls(ops.linear):
        _unflatten(program, linear)
