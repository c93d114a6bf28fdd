"""`linear(x, parts, format, bias)`: `x @ W.T + bias` in the dtype of `x`, with gradients for `x` and `bias`."""

import functools
from typing import Any

import torch
from torch import Tensor

from qcompile.formats.format import FLOAT_DTYPES, Format, dtype_name
from qcompile.kernels import dispatch
from qcompile.kernels.routines import by_routine
from qcompile.ops.library import LIBRARY, define, is_unobserved


def check_input(x: Tensor, fmt: Format, codes: Tensor, bias: Tensor | None) -> None:
    if x.ndim == 0 or x.shape[-1] != fmt.K:
        raise RuntimeError(f"linear: expected an input of width {fmt.K}, found shape {list(x.shape)}")
    if x.dtype not in FLOAT_DTYPES:
        raise RuntimeError(f"linear: expected a float16, bfloat16 or float32 input, found {dtype_name(x.dtype)}")
    if x.device != codes.device:
        raise RuntimeError(f"linear: the input is on {x.device} but the weight is on {codes.device}")
    if bias is not None and (bias.shape != (fmt.N,) or bias.device != x.device or bias.dtype != x.dtype):
        raise RuntimeError(
            f"linear: expected a {dtype_name(x.dtype)} bias of shape [{fmt.N}] on {x.device}, "
            f"found {dtype_name(bias.dtype)} {list(bias.shape)} on {bias.device}"
        )


@by_routine
def _run(x: Tensor, parts: list[Tensor], format: str, bias: Tensor | None) -> Tensor:
    fmt = Format.parse(format)
    check_input(x, fmt, parts[0], bias)
    return dispatch.linear(x, fmt, parts, bias)


def _fake(x: Tensor, parts: list[Tensor], format: str, bias: Tensor | None) -> Tensor:
    fmt = Format.parse(format)
    check_input(x, fmt, parts[0], bias)
    return x.new_empty((*x.shape[:-1], fmt.N))


linear = define("linear(Tensor x, Tensor[] parts, str format, Tensor? bias) -> Tensor", _run, _fake)


def eager_linear(x: Tensor, parts: list[Tensor], format: str, bias: Tensor | None) -> Tensor:
    """The op, without the dispatcher where that would only take time."""
    is_plain = is_unobserved(x) and (bias is None or is_unobserved(bias)) and type(parts[0]) is Tensor
    return (_run if is_plain else linear)(x, parts, format, bias)


# The same, for where a decomposition leaves it whole: Inductor refuses to call an op that has one.
whole_linear = define("_linear(Tensor x, Tensor[] parts, str format, Tensor? bias) -> Tensor", _run, _fake)

# One opaque op, so that no compiler can decode the weight in the forward pass and keep it for the backward one.
_input_gradient = define(
    "linear_input_gradient(Tensor grad, Tensor[] parts, str format) -> Tensor",
    lambda grad, parts, format: grad.contiguous() @ dispatch.dequantize(Format.parse(format), parts, grad.dtype),
    lambda grad, parts, format: grad.new_empty((*grad.shape[:-1], Format.parse(format).K)),
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, parts, ctx.format, bias = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(*parts)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    parts = list(ctx.saved_tensors)
    for_input = _input_gradient(grad, parts, ctx.format) if ctx.needs_input_grad[0] else None
    for_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.has_bias else None
    return for_input, [None] * len(parts), None, for_bias


def _backward_of_gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    parts = list(ctx.saved_tensors)
    return linear(grad, parts, ctx.format, None), [None] * len(parts), None


torch.library.register_autograd(linear, _backward, setup_context=_remember, lib=LIBRARY)
torch.library.register_autograd(
    _input_gradient,
    _backward_of_gradient,
    setup_context=lambda ctx, inputs, output: _remember(ctx, (*inputs, None), output),
    lib=LIBRARY,
)


def _autocast(device_type: str, x: Tensor, parts: list[Tensor], format: str, bias: Tensor | None) -> Tensor:
    """Casts as `torch.nn.functional.linear` does. `register_autocast` would fix the dtype, and cast the scales too."""
    dtype = torch.get_autocast_dtype(device_type)
    with torch.autocast(device_type, enabled=False):
        return linear(x.to(dtype), parts, format, None if bias is None else bias.to(dtype))


for _device_type in ("cpu", "cuda"):
    LIBRARY.impl(linear, functools.partial(_autocast, _device_type), f"Autocast{_device_type.upper()}")
