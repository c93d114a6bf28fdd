"""`borrow_gradient(value, source)`: equal to `value`, and its gradient flows to both arguments.

The backend uses it to give a trainable float weight the gradient that its quantized copy would have. The op dissolves
when it is compiled, and `source`, whose values nothing reads, is never computed.
"""

from typing import Any

import torch
from torch import Tensor

from qcompile.ops.library import LIBRARY


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad


LIBRARY.define("borrow_gradient(Tensor value, Tensor source) -> Tensor")
LIBRARY.impl("borrow_gradient", _Borrow.apply, "CompositeImplicitAutograd")
borrow_gradient = torch.ops.qcompile.borrow_gradient.default
