"""What Inductor needs to compile a CPU graph well."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.decomposition import select_decomp_table

from qcompile import ops
from qcompile.formats.format import Format
from qcompile.kernels import cpu, dispatch
from qcompile.ops.linear import whole_linear
from qcompile.plan.program import Program, aten, value


def hide_indices(program: Program) -> None:
    """Where Inductor traces an index to an `arange`, the C++ that checks it can use a variable before declaring it.

    transformers' attention masks meet that at dynamic lengths, on torch 2.11. Inductor does not see through `| 0`.
    """
    for node in program.calls(aten.index.Tensor):
        for index in node.all_input_nodes[1:]:
            if value(node).is_cpu and value(index).dtype == torch.int64:
                node.replace_input_with(index, program.insert(node, aten.bitwise_or.Scalar, index, 0, val=value(index)))


def _inline_linear(x: Tensor, parts: list[Tensor], format: str, bias: Tensor | None) -> Tensor:
    fmt, count = Format.parse(format), x.numel()
    # Inductor would skip any 16-bit rounding around the kernel, and so differ from an eager call.
    rounds_nothing = x.dtype == torch.bfloat16 and bias is None and not (fmt.column_scaled or fmt.input_dtype)
    is_exact = x.dtype == torch.float32 or rounds_nothing
    if is_exact and fmt.layout == "cpu" and type(count) is int and cpu.is_one_call(fmt, count // fmt.K):
        return dispatch.linear(x, fmt, parts, bias)
    return whole_linear(x, parts, format, bias)


def decompositions(program: Program) -> dict[Any, Callable[..., Any]] | None:
    """At a few rows, the Python around torch's packed kernel would take longer than the kernel, so it is traced."""
    has_cpu_weights = any(recipe.format.layout == "cpu" for recipe in program.parts)
    return {**select_decomp_table(), ops.linear: _inline_linear} if has_cpu_weights else None
