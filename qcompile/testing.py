"""Helpers for testing passes and models: a graph diff in stable text, and the check against the dequantized twin."""

import copy
import math
from collections.abc import Callable
from os import PathLike
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from qcompile import api, passes
from qcompile.comparison import compare
from qcompile.plan import choose_recipes
from qcompile.plan.diff import diff, listing
from qcompile.plan.program import Pass
from qcompile.twin import RoundingWeight
from qcompile.weight import is_quantized

# An input that differs in its last bit may round to the next 8-bit code. After a few layers many do, and two runs then
# differ by as much as the rounding itself: some 1% of a normal row in int8, and 3% in e4m3, in each of them.
ROUNDING_NOISE = {torch.int8: 2.0**-6, torch.float8_e4m3fn: 2.0**-4}


def graph_diff(
    graph: nn.Module | ExportedProgram, example: object = None, of: Pass | None = None, **options: Any
) -> str:
    """The ops that the passes remove and add, one to a line; with `of`, those of that pass alone, in its turn.

    A pass of your own runs after the built-in ones.
    """
    program = api.capture(graph, example, **options)
    steps = [*passes.CANONICALIZE, choose_recipes, passes.trace_inputs, *passes.REWRITE, *passes.FUSE]
    steps += program.options.passes
    if of is not None:
        passes.run(program, steps[: steps.index(of)] if of in steps else steps)
        steps = [of]
    before = listing(program)
    passes.run(program, steps)
    return diff(before, listing(program))


def onnx_listing(path: str | PathLike[str]) -> str:
    """An exported file's operators that read a weight or are not ONNX's own, each with its weights' sizes."""
    import onnx  # an extra

    graph = onnx.load(path, load_external_data=False).graph
    sizes = {each.name: "x".join(map(str, each.dims)) for each in graph.initializer if math.prod(each.dims) > 8}
    lines = ((node, [sizes[name] for name in node.input if name in sizes]) for node in graph.node)
    return "\n".join(
        f"{node.domain}.{node.op_type}({', '.join(read)})".lstrip(".") for node, read in lines if node.domain or read
    )


def tolerance(dtype: torch.dtype, device: torch.device | str, layers: int = 1) -> float:
    """The relative error allowed against the twin: a few roundings in the kernels' compute dtype for each layer.

    Two swapped nibbles in a row of 4,096 are an error of 2%, and one layer's tolerance is at most 0.8%.
    """
    if torch.device(device).type == "cpu":
        dtype = torch.bfloat16
    roundoff = 2.0**-17 if dtype == torch.float32 else torch.finfo(dtype).eps / 2  # float32 inputs keep 16 bits
    return 2 * roundoff * layers**0.5


def twin_of(model: nn.Module, example: object = None, **options: Any) -> nn.Module:
    """The dequantized twin of a quantized model, or of what these options make of a float one."""
    if not is_quantized(model):
        model = api.quantize(copy.deepcopy(model), example, **options)
    return api.dequantize(model)


def assert_matches(twin: nn.Module, candidate: Callable[..., Any], inputs: object, layers: int = 1) -> None:
    parameter = next(twin.parameters())
    noises = [ROUNDING_NOISE[each.input_dtype] for each in twin.parameters() if isinstance(each, RoundingWeight)]
    allowed = max([tolerance(parameter.dtype, parameter.device), *noises]) * layers**0.5
    error = compare(twin, candidate, inputs).relative_error
    if not error <= allowed:
        raise AssertionError(f"the relative error against the twin is {error:.2e}; at most {allowed:.2e} is allowed")
