"""Takes in the norms on either side of a linear. `norms.py` has the spellings.

    qcompile.fused_linear(norm(x), ...)   ->  qcompile.fused_linear(x, ..., norm="rms", eps=eps, gain=gain)
    r + norm(qcompile.linear(x, W))       ->  qcompile.add_norm(qcompile.linear(x, W), r, norm="rms", ...)

The second is a launch either way, but one of Inductor's would break the chain of dependent launches.
"""

from dataclasses import replace

from torch.fx import Node

from qcompile import ops
from qcompile.passes.fuse_additions import residual_refusal
from qcompile.passes.linears import decide, find_linears, rebuild
from qcompile.passes.matching import between, either_order, in_dtype, is_tensor, obstacle
from qcompile.passes.norms import FoundNorm, find_norm
from qcompile.plan.program import Program, aten, value


def _refusal(norm: FoundNorm, result: Node, reader: Node) -> str | None:
    x = in_dtype(norm.x, value(result).dtype)
    if x is None:
        return "the norm changes the dtype"
    if len(result.users) > 1:
        return "the norm's output has a second reader"
    return obstacle(between([result], [x, *norm.vectors]) | {reader})


def fuse_norm(program: Program) -> None:
    for linears in find_linears(program):
        norm = None if "norm" in linears.settings else find_norm(linears.x)
        if norm and decide(program, f"{norm.kind} norm", linears, _refusal(norm, linears.x, linears.node)):
            x = in_dtype(norm.x, value(linears.x).dtype)
            assert x is not None
            fused = replace(linears, x=x, settings=norm.settings | linears.settings)
            rebuild(program, fused, linears.node, linears.outputs)


def fuse_later_norm(program: Program) -> None:
    makers = {linears.outputs[0]: linears for linears in find_linears(program)}
    for total in program.calls(aten.add.Tensor):
        for result, residual in either_order(total, aten.add):
            norm = find_norm(result) if is_tensor(result) and is_tensor(residual) else None
            y = norm and in_dtype(norm.x, value(result).dtype)
            if norm is None or y not in makers:
                continue
            refusal = residual_refusal(result, residual, total) or _refusal(norm, result, total)
            if decide(program, "norm and residual", makers[y], refusal):
                fused = program.insert(total, ops.add_norm, y, residual)
                fused.kwargs = norm.settings
                program.replace(total, fused)
            break
