"""Compiles only the opening of a step that is nearly all fused kernels.

What comes before the first linear, such as masks and rotary tables, is dozens of tiny launches. Inductor could add
little to the rest, and tracing it would take longer than all else in a first call.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.compile_fx import compile_fx
from torch.fx.passes.split_module import split_module

from qcompile import ops
from qcompile.plan.program import Program, value


def compile_opening(program: Program) -> Callable[..., Any]:
    first = next(program.calls(ops.linear, ops.fused_linear))
    halves: Any = split_module(
        program.module, program.module, lambda node: int(node >= first), keep_original_order=True
    )
    for call in halves.graph.find_nodes(op="call_module", target="submod_0"):
        opening = halves._modules.pop(call.target)
        halves.submod_0 = compile_fx(opening, [value(node) for node in opening.graph.find_nodes(op="placeholder")])
    return halves.forward
