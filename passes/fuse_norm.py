"""Takes the norm before a linear into its kernel. `norms.py` has the spellings.

qcompile.fused_linear(norm(x), ...)  ->  qcompile.fused_linear(x, ..., norm="rms", eps=eps, gain=gain)
"""

from dataclasses import replace

from qcompile.passes.linears import Linears, decide, find_linears, rebuild
from qcompile.passes.matching import between, in_dtype, obstacle
from qcompile.passes.norms import FoundNorm, find_norm
from qcompile.plan.program import Program, value


def _refusal(linears: Linears, norm: FoundNorm) -> str | None:
    x = in_dtype(norm.x, value(linears.x).dtype)
    if x is None:
        return "the norm changes the dtype"
    if len(linears.x.users) > 1:
        return "the norm's output has a second reader"
    vectors = [vector for vector in (norm.gain, norm.shift) if vector]
    return obstacle(between([linears.x], [x, *vectors]) | {linears.node})


def fuse_norm(program: Program) -> None:
    for linears in find_linears(program):
        norm = None if "norm" in linears.settings else find_norm(linears.x)
        if norm and decide(program, f"{norm.kind} norm", linears, _refusal(linears, norm)):
            given = {"gain": norm.gain, "shift": norm.shift, "plus_one": norm.plus_one}
            settings = {"norm": norm.kind, "eps": float(norm.eps)} | {key: item for key, item in given.items() if item}
            x = in_dtype(norm.x, value(linears.x).dtype)
            assert x is not None
            rebuild(program, replace(linears, x=x, settings=settings | linears.settings), linears.node, linears.outputs)
