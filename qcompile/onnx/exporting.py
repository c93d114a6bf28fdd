"""`qcompile.export_onnx`."""

import contextlib
import copy
import importlib.util
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

from qcompile import api, passes
from qcompile.backend import capture, frames
from qcompile.backend.capture import Call
from qcompile.backend.frames import collector_paused
from qcompile.calibration.samples import writes_text
from qcompile.onnx.attention import fuse_grouped_attention
from qcompile.onnx.lowering import lower
from qcompile.onnx.planes import CPU
from qcompile.onnx.weights import Target
from qcompile.options import Options
from qcompile.plan.program import Fusion, Pass
from qcompile.weight import QuantizedWeight, is_quantized

OPSETS = range(21, 24)


class Exported(NamedTuple):
    path: Path
    error: float | None  # the largest relative one against the dequantized twin; None if it was not checked
    fusions: list[Fusion]
    shapes: dict[str, list[int | str]]  # of each input and output


def _copied(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """On the same memory, or else on the CPU in a dtype."""

    def moved(tensor: Tensor) -> Tensor:
        if isinstance(tensor, QuantizedWeight):
            return QuantizedWeight(tensor.packed.to(CPU), dtype or tensor.dtype, tensor.transposed)
        return tensor.detach().to(CPU, dtype if tensor.is_floating_point() else None)

    memo: dict[int, Any] = {
        id(each): nn.Parameter(moved(each), False) if dtype else each for each in model.parameters()
    }
    if dtype:  # A float32 buffer, such as rotary frequencies, keeps its precision in a model that was not float32.
        usual = next(model.parameters()).dtype
        memo |= {id(each): moved(each) if each.dtype == usual else each.to(CPU) for each in model.buffers()}
    return copy.deepcopy(model, memo).eval()


def _quantized(model: nn.Module, example: object, options: dict[str, Any]) -> nn.Module:
    inner = frames.unwrap(model)
    if not is_quantized(inner):
        return api.quantize(_copied(inner), example, **frames.compile_options(model) | options)
    if refused := sorted(options.keys() - {"passes"}):
        raise ValueError(f"the model is quantized already, so {refused[0]} has no effect")
    return inner


def _usual_axes(tensor: Tensor) -> dict[int, Any]:
    """The batch, and the sequence of token ids or of `[batch, sequence, features]`."""
    has_sequence = tensor.ndim == 3 or (tensor.ndim == 2 and not tensor.is_floating_point())
    return dict.fromkeys(range(min(tensor.ndim, 1 + has_sequence)), Dim.AUTO)


def _interface(model: nn.Module, call: Call) -> dict[str, Any]:
    shapes: Any = torch.export.ShapesCollection()
    for leaf in (leaf for leaf in tree_leaves(call) if isinstance(leaf, Tensor)):
        shapes[leaf] = _usual_axes(leaf)
    with torch.no_grad():
        output = model(*copy.deepcopy(call.args), **copy.deepcopy(call.kwargs))
    is_named = isinstance(output, Mapping) and all(isinstance(each, Tensor) for each in output.values())
    return {"dynamic_shapes": shapes, "output_names": list(output) if is_named else None}


def check_installed() -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("exporting needs qcompile's [onnxruntime] or [onnxruntime-gpu] extra")


@contextlib.contextmanager
def _exporter_quiet() -> Iterator[None]:
    """It warns of its own workings, and of each torchvision op that it cannot register."""
    registration = logging.getLogger("torch.onnx._internal.exporter._registration")
    registration.addFilter(nothing := logging.Filter("nothing"))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        registration.removeFilter(nothing)


@collector_paused()
def export_onnx(
    model: nn.Module, example: object, path: str | PathLike[str], *, target: str = "cpu", int8_inputs: bool = False,
    standard_ops: bool = False, check: bool = True, input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None, dynamic_shapes: Any = None, opset_version: int = 23, **options: Any,
) -> Exported:  # fmt: skip
    """Writes a float, quantized or compiled model with its weights packed, once ONNX Runtime has agreed with PyTorch.

    With no example, a causal language model gets a KV cache. `int8_inputs` trades some accuracy for speed on a CPU.
    """
    if target not in ("cpu", "cuda"):
        raise ValueError(f"target is 'cpu' or 'cuda'; got {target!r}")
    if opset_version not in OPSETS:
        raise ValueError(f"opset_version is {OPSETS[0]} to {OPSETS[-1]}; got {opset_version!r}")
    if (int8_inputs or standard_ops) and (target != "cpu" or int8_inputs == standard_ops):
        raise ValueError("int8_inputs and standard_ops are for the target 'cpu', and exclude each other")
    if not (path := Path(path)).parent.is_dir() or path.is_dir():
        raise FileNotFoundError(f"{path} is not a file in a directory that exists")
    check_installed()
    from qcompile.onnx import checking, files

    aim, own_passes = Target(target, int8_inputs, standard_ops), Options.parse({"passes": options.get("passes")}).passes
    small: Any = _copied(_quantized(model, example, options), aim.dtype)
    axis_names: Callable[[str], dict[int, str]] | None = None
    if has_cache := example is None and writes_text(small):
        from qcompile.onnx import decoders  # needs transformers

        small, axis_names = decoders.WithCache(small), decoders.axis_names
        traced = small.sample(2, 5, 3)
        calls = [small.sample(1, 5, 3), small.sample(3, 9, 1, padding=2), small.sample(1, 0, 7)]
        interface = decoders.interface(traced)
    else:
        if hasattr(getattr(small, "config", None), "use_cache"):
            small.config.use_cache = False
        first = capture.only_call(small, example)
        calls = [
            tree_map_only(
                Tensor, lambda x: x.detach().to(CPU, aim.dtype if x.is_floating_point() else None, copy=True), first
            )
        ]
        traced, interface = calls[0], _interface(small, calls[0])
    program = capture.export_call(small, traced, Options(passes=own_passes))
    passes.plan_weights(program)
    steps: list[Pass] = [each for each in passes.FUSE if each not in (passes.fuse_attention, passes.gather_counters)]
    passes.run(program, [*passes.REWRITE, *steps, *own_passes])
    if has_cache and target == "cpu" and not standard_ops:
        fuse_grouped_attention(program, opset_version)
    given = {"input_names": input_names, "output_names": output_names, "dynamic_shapes": dynamic_shapes}
    interface |= {key: each for key, each in given.items() if each is not None}
    with _exporter_quiet():
        settings = {"opset_version": opset_version, "optimize": False, "verbose": False, **interface}
        exported: Any = torch.onnx.export(lower(program, aim), traced.args, kwargs=traced.kwargs, **settings).model  # type: ignore[union-attr]
    files.finish(exported, aim, axis_names)
    with files.writing(exported, path) as written:
        error = checking.check(written, api.dequantize(_copied(small, torch.float32)), calls, aim) if check else None
    ends = (*exported.graph.inputs, *exported.graph.outputs)
    shapes = {each.name: [size if isinstance(size, int) else str(size) for size in each.shape or ()] for each in ends}
    return Exported(path, error, program.fusions, shapes)
