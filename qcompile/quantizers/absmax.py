"""int8 codes against one peak for the whole weight, as in SwitchBack: `codes = rint(127 * W / absmax)`."""

import torch
from torch import Tensor

from qcompile.formats.format import FLOAT_DTYPES, dtype_name
from qcompile.kernels import dispatch


def _quantize(weight: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    if weight.ndim != 2 or weight.dtype not in FLOAT_DTYPES or weight.numel() == 0:
        raise ValueError(
            "expected a float16, bfloat16 or float32 matrix that is not empty; "
            f"found {dtype_name(weight.dtype)} {list(weight.shape)}"
        )
    weight = weight.detach()
    absmax = torch.stack(weight.aminmax()).abs().amax(0, keepdim=True)
    if not absmax.isfinite():
        raise ValueError("the matrix holds NaN or infinite values and cannot be quantized")
    codes = weight.new_empty(weight.shape[::-1] if transposed else weight.shape, dtype=torch.int8)
    dispatch.round_matrix(codes.T if transposed else codes, weight, absmax)
    return codes, absmax


def quantize_global(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 codes `[N, K]` of a weight `[N, K]`, and its largest magnitude `[1]`. Zeros give zeros."""
    return _quantize(weight, False)


def quantize_global_transpose(weight: Tensor) -> tuple[Tensor, Tensor]:
    """As `quantize_global`, with the codes as a contiguous `[K, N]`."""
    return _quantize(weight, True)
