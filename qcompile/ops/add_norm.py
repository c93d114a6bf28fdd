"""`add_norm(x, residual, norm, eps, ...)`: `residual + norm(x)`. The other arguments are the fields of `Norm`."""

from typing import Any

from torch import Tensor

from qcompile.formats.format import FLOAT_DTYPES
from qcompile.kernels import dispatch
from qcompile.kernels.fusion import Norm
from qcompile.ops.library import define, define_composite, is_plain_inference

SIGNATURE = (
    "(Tensor x, Tensor residual, *, str norm, float eps, Tensor? gain=None, Tensor? shift=None, bool plus_one=False)"
    " -> Tensor"
)

_kernel = define(
    f"_add_norm{SIGNATURE}",
    lambda x, residual, norm, **rest: dispatch.add_norm(x, residual, Norm(norm, **rest)),
    lambda x, residual, **_: x.new_empty(x.shape),
)


def _choose(x: Tensor, residual: Tensor, norm: str, **rest: Any) -> Tensor:
    record = Norm(norm, **rest).checked()
    alike = (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device)
    fits = x.is_cuda and x.dtype in FLOAT_DTYPES and alike and record.fits_kernel(x)
    if fits and is_plain_inference(x.device, x, residual, rest):
        return _kernel(x, residual, norm=norm, **rest)
    return residual + record.apply(x)


add_norm = define_composite(f"add_norm{SIGNATURE}", _choose)
