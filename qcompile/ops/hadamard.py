"""`hadamard(x, factor, scale, transpose)`: `scale * x @ kron(factor, H)`, with gradients for `x` and `factor`."""

from typing import Any

import torch
from torch import Tensor

from qcompile.formats.format import FLOAT_DTYPES, dtype_name
from qcompile.kernels import dispatch
from qcompile.ops.library import LIBRARY, define

WIDEST = 2**20

hadamard = define(
    "hadamard(Tensor x, Tensor? factor, float scale, bool transpose) -> Tensor",
    dispatch.rotate,
    lambda x, *_: x.new_empty(x.shape),
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, factor, ctx.scale, ctx.transpose = inputs
    ctx.save_for_backward(x if factor is not None and factor.requires_grad else None, factor)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (x, factor), for_factor = ctx.saved_tensors, None
    if x is not None:
        runs = (-1, len(factor), x.shape[-1] // len(factor))
        mixed = hadamard(x.reshape(runs).float(), None, ctx.scale, False)
        for_factor = torch.einsum("nip,njp->ji" if ctx.transpose else "nip,njp->ij", mixed, grad.reshape(runs).float())
    return hadamard(grad, factor, ctx.scale, not ctx.transpose), for_factor, None, None


torch.library.register_autograd(hadamard, _backward, setup_context=_remember, lib=LIBRARY)


def hadamard_transform(
    x: Tensor, factor: Tensor | None = None, *, scale: float = 1.0, transpose: bool = False
) -> Tensor:
    """`scale * x @ kron(factor, H)` along the last axis, where `H` is the orthogonal Sylvester-Hadamard matrix.

    The width is a power of two, times the order of the square `factor` if there is one. `transpose` takes the
    transposed matrix, which undoes the transform if the factor is orthogonal.
    """
    if x.ndim == 0 or x.dtype not in FLOAT_DTYPES:
        raise ValueError(f"expected float16, bfloat16 or float32 rows; found {dtype_name(x.dtype)} {list(x.shape)}")
    if factor is not None and (
        factor.ndim != 2 or not 0 < factor.shape[0] == factor.shape[1] or factor.device != x.device
    ):
        raise ValueError(f"expected a square factor on {x.device}; found {list(factor.shape)} on {factor.device}")
    width, order = int(x.shape[-1]), 1 if factor is None else int(factor.shape[0])
    if width % order or width == 0 or width // order & width // order - 1 or width > WIDEST:
        raise ValueError(f"the width must be a power of two times {order}, and at most {WIDEST:,}; got {width}")
    return hadamard(x, None if factor is None else factor.float(), scale, transpose)
