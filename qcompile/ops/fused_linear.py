"""`fused_linear(x, parts, formats, biases, ...)`: a norm, up to four linears that read it, and an epilogue.

The keyword arguments are the fields of `Norm` and `Epilogue`. It gives one output for each weight, or a single one
when there is an epilogue. `biases` is empty, or has one for each weight. The weights' input transforms must be equal,
which the plan sees to.
"""

from typing import Any

from torch import Tensor

from qcompile.formats import transforms
from qcompile.formats.packed import split_parts
from qcompile.formats.tiled import TILE_ROWS
from qcompile.kernels import dispatch
from qcompile.kernels.fusion import ACTIVATIONS, Epilogue, Layer, Norm, fusion_fault
from qcompile.kernels.routines import by_routine
from qcompile.ops.library import define, define_composite, is_plain_inference
from qcompile.ops.linear import check_input, linear

SIGNATURE = (
    "(Tensor x, Tensor[] parts, str[] formats, Tensor[] biases, *, str? norm=None, float eps=0., Tensor? gain=None,"
    " Tensor? shift=None, bool plus_one=False, str? activation=None, int? gate=None, Tensor? residual=None) -> Tensor[]"
)


def _records(
    parts: list[Tensor],
    formats: list[str],
    biases: list[Tensor],
    norm: str | None = None,
    eps: float = 0.0,
    **rest: Any,
) -> tuple[list[Layer], Norm | None, Epilogue]:
    each_bias: list[Any] = biases or [None] * len(formats)
    weights = zip(split_parts(parts, formats), each_bias, strict=True)
    epilogue = Epilogue(*(rest.pop(field, None) for field in Epilogue._fields))
    layers = [Layer(*weight, bias) for weight, bias in weights]
    return layers, Norm(norm, eps, **rest).checked() if norm else None, epilogue


def _fits_kernel(x: Tensor, layers: list[Layer], norm: Norm | None, epilogue: Epilogue) -> bool:
    fmt, widths = layers[0].format, epilogue.widths(layers)
    if fmt.layout != "tiled" or fusion_fault([layer.format for layer in layers]):
        return False
    if epilogue.gate is not None and len(layers) == 1 and (widths[0] % TILE_ROWS or fmt.output_rotation):
        return False  # the halves would share a strip, or a rotation
    if epilogue.gate is not None and len({layer.format for layer in layers}) > 1:
        return False
    if (residual := epilogue.residual) is not None:
        wanted = (*x.shape[:-1], widths[0]), x.dtype, x.device
        if (residual.shape, residual.dtype, residual.device) != wanted:
            return False
    return norm is None or norm.fits_kernel(x)


def _check(layers: list[Layer], epilogue: Epilogue) -> None:
    if epilogue.activation not in (None, *ACTIVATIONS):
        raise ValueError(f"fused_linear: the activation is one of {list(ACTIVATIONS)}; got {epilogue.activation!r}")
    widths = [layer.format.N for layer in layers]
    if epilogue.gate is not None:
        if epilogue.gate not in (0, 1) or len(widths) > 2 or len(set(widths)) > 1 or sum(widths) % 2:
            raise ValueError(f"fused_linear: a gate is 0 or 1, of two equal halves; got {epilogue.gate} of {widths}")
    elif len(widths) > 1 and not epilogue.is_empty:
        raise ValueError(f"fused_linear: an epilogue without a gate takes one weight; got {len(widths)}")


def _fake(x: Tensor, *weights: Any, **settings: Any) -> list[Tensor]:
    layers, _, epilogue = _records(*weights, **settings)
    return [x.new_empty((*x.shape[:-1], N)) for N in epilogue.widths(layers)]


_kernel = define(
    f"_fused_linear{SIGNATURE}",
    by_routine(lambda x, *weights, **settings: dispatch.fused_linear(x, *_records(*weights, **settings))),
    _fake,
)


def _choose(x: Tensor, *weights: Any, **settings: Any) -> list[Tensor]:
    layers, norm, epilogue = _records(*weights, **settings)
    _check(layers, epilogue)
    if is_plain_inference(x.device, x, weights[2], settings) and _fits_kernel(x, layers, norm, epilogue):
        for layer in layers:
            check_input(x, layer.format, layer.parts[0], layer.bias)
        return _kernel(x, *weights, **settings)
    x = x if norm is None else norm.apply(x)
    if all(layer.columns is not None and transforms.only_scale_columns(layer.format) for layer in layers):
        # Out here, the compiler fuses the product with the norm.
        x = transforms.scale_columns(x, layers[0].columns, layers[0].format.mixed)
        layers = [layer.core for layer in layers]
    return epilogue.apply([linear(x, layer.parts, layer.format.text, layer.bias) for layer in layers])


fused_linear = define_composite(f"fused_linear{SIGNATURE}", _choose)
