"""Runs an exported file in ONNX Runtime, beside the model that it came from."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from qcompile.backend.capture import Call
from qcompile.comparison import compare_outputs
from qcompile.onnx.weights import Target
from qcompile.testing import ROUNDING_NOISE
from qcompile.twin import RoundingWeight

TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}


def session(path: Path | str, target: Target) -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ImportError(
            "the check needs qcompile's [onnxruntime] or [onnxruntime-gpu] extra; or pass check=False"
        ) from error
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    wanted = ["CUDAExecutionProvider"] * (target.name == "cuda") + ["CPUExecutionProvider"]
    providers = [each for each in wanted if each in onnxruntime.get_available_providers()]
    return onnxruntime.InferenceSession(str(path), settings, providers)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def run(running: Any, call: Call) -> list[Tensor]:
    feed = {entry.name: tensor.numpy() for entry, tensor in zip(running.get_inputs(), _tensors(call), strict=True)}
    return [torch.from_numpy(each) for each in running.run(None, feed)]


def resized(call: Call, shapes: list[list[Any]], reference: Callable[[Call], object]) -> list[Call]:
    """The example with other sizes along its dynamic axes: all of them if the model allows it, or else the batch."""
    leaves, structure = tree_flatten(call)
    for axes in (slice(None), slice(1)):
        changed, each_shape = list(leaves), iter(shapes)
        for i in (i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)):
            for axis, (size, name) in enumerate(zip(leaves[i].shape, next(each_shape)[axes], strict=False)):
                if not isinstance(name, int) and size:
                    index = torch.arange(size - 1 if size > 2 else size + 1) % size
                    changed[i] = changed[i].index_select(axis, index)
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            reference(other := tree_unflatten(changed, structure))
            return [other]
    return []


def allowed_error(twin: nn.Module, target: Target) -> float:
    """Where inputs are rounded, a last bit can tip one to the next code, in each layer."""
    noises = [ROUNDING_NOISE[each.input_dtype] for each in twin.parameters() if isinstance(each, RoundingWeight)]
    noises += [ROUNDING_NOISE[torch.int8]] * sum(each.ndim == 2 for each in twin.parameters()) * target.int8_inputs
    return max(TOLERANCE[target.name], sum(each**2 for each in noises) ** 0.5)


@torch.no_grad()
def check(path: Path, twin: nn.Module, calls: list[Call], target: Target) -> float:
    """The largest relative error. With one call, a second shape is made of it."""

    def reference(call: Call) -> list[Tensor]:
        args, kwargs = torch.utils._pytree.tree_map_only(
            Tensor, lambda x: x.float().clone() if x.is_floating_point() else x.clone(), call
        )
        return _tensors(twin(*args, **kwargs))

    running, worst, allowed = session(path, target), 0.0, allowed_error(twin, target)
    others = resized(calls[0], [entry.shape for entry in running.get_inputs()], reference) if len(calls) == 1 else []
    for call in (*calls, *others):
        found, expected = ([each.double() for each in side] for side in (run(running, call), reference(call)))
        worst = max(worst, compare_outputs(expected, found).relative_error)
        if not worst <= allowed:
            shapes = [list(each.shape) for each in _tensors(call)[:3]]
            raise RuntimeError(
                f"ONNX Runtime differs from PyTorch by {worst:.1e} on inputs {shapes}, "
                f"and {allowed:.1e} is allowed. No file was written"
            )
    return worst
