"""What a quantized weight does under `torch.onnx.export` itself, which traces it with no values.

The traced weight knows the real one, whose tensors enter the graph as constants. Its nodes are ONNX Runtime's own.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from qcompile.onnx.weights import Target, Weights
from qcompile.weight import EXPORTING, QuantizedWeight


def _lowered(weight: QuantizedWeight, is_table: bool = False) -> Weights:
    if weight.dtype == torch.bfloat16:
        raise ValueError(
            "ONNX Runtime's quantized operators take no bfloat16: cast the model, or use qcompile.export_onnx"
        )
    made, key = weight.lowered, is_table and weight.format.grid in ("nf4", "fp4")
    if key not in made:
        with _disable_current_modes(), unset_fake_temporarily(), torch._C.DisableTorchFunction():
            target = Target("cpu" if weight.dtype == torch.float32 else "cuda", has_functions=False)
            made[key] = Weights([EXPORTING[weight.origin].packed], target, key)
    return made[key]


def _product(x: Any, weight: Any, transposed: bool, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, QuantizedWeight) or weight.transposed != transposed:
        return NotImplemented
    y = _lowered(weight).forward(x)[0]
    return y if bias is None else y + bias


def lower(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call's result, or NotImplemented."""
    if func is F.linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        return _product(given["input"], given["weight"], False, given.get("bias"))
    if func in (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__) and not kwargs:
        return _product(args[0], args[1], True)
    if func in (torch.addmm, Tensor.addmm) and not kwargs:
        return _product(args[1], args[2], True, args[0])
    if func is F.embedding and kwargs.get("max_norm") is None and not args[1].transposed:
        return _lowered(args[1], True).embed(args[0])
    return NotImplemented
