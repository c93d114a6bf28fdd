"""`borrow_gradient(value, source)`: equal to `value`, and its gradient flows to both arguments.

The backend uses it to give a trainable float weight the gradient that its quantized copy would have. The op dissolves
when it is compiled, and `source`, whose values nothing reads, is never computed.
"""

from typing import Any

import torch
from torch import Tensor

from qcompile.ops.library import define_composite


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


borrow_gradient = define_composite("borrow_gradient(Tensor value, Tensor source) -> Tensor", _Borrow.apply)
