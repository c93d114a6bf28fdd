"""What Inductor needs to compile the choice of experts well on a GPU."""

import operator

import torch

from qcompile import ops
from qcompile.plan.program import Program, arguments, aten, value

LONGEST_SORT = 256  # that Inductor writes a kernel for


def sort_instead_of_topk(program: Program) -> None:
    """`topk` takes two slow launches, where a short sort is fused with the softmax before it."""
    for node in program.calls(aten.topk.default) if any(program.calls(ops.stacked_linear)) else ():
        x, count, axis, largest, _ = arguments(node).values()
        length = value(x).shape[axis] if value(x).ndim else None
        if not value(x).is_cuda or type(length) is not int or length > LONGEST_SORT:
            continue
        settings = {"stable": True, "dim": axis, "descending": largest}
        results = tuple(torch.sort(value(x), **settings))
        sort = program.insert(node, aten.sort.stable, x, val=results)
        sort.kwargs = settings
        for user in list(node.users):
            whole = program.insert(node, operator.getitem, sort, user.args[1], val=results[user.args[1]])  # type: ignore[index]
            best = program.insert(node, aten.slice.Tensor, whole, axis, 0, count, val=value(user))
            program.replace(user, program.insert(node, aten.contiguous.default, best, val=value(user)))
