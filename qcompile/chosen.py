"""`W[choice]` of a quantized stack, in eager mode. Nothing is decoded if it is then multiplied, as experts are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile import ops
from qcompile.decoded import Coded, ReadOnly, wrapper
from qcompile.formats.format import Format
from qcompile.formats.stacks import Choice, rows_of

aten = torch.ops.aten
MATMULS = {
    each
    for name in ("matmul", "bmm", "mm")
    for each in (getattr(torch, name), getattr(Tensor, name), getattr(aten, name).default)
}
ORDERINGS = (aten.t.default, aten.transpose.int, aten.permute.default)
CHOICES = (aten.index.Tensor, aten.index_select.default, aten.select.int)


def swaps_last_axes(ndim: int, first: Any = 0, second: int = 1) -> bool | None:
    """Whether two swapped axes, or an order of all, transpose each matrix; None if they move an earlier axis."""
    same, order = list(range(ndim)), list(range(ndim))
    if isinstance(first, int):
        order[first], order[second] = order[second], order[first]
    else:
        order = [axis % ndim for axis in first]
    return order != same if order[:-2] == same[:-2] else None


def stack_product(left: Any, right: Any) -> Any:
    """`left @ right`, where one is a stack or some of its matrices, and lies the way round that it was quantized."""
    stack: Any
    stack, x, form = (right, left, "rows") if isinstance(right, Coded) else (left, right, "columns")
    if isinstance(x, Coded) or not stack.format.matrices or stack.transposed != (form == "rows"):
        return NotImplemented
    return ops.stacked_linear(x, stack.tensors, stack.format.text, getattr(stack, "choice", None), form)


class Chosen(ReadOnly):
    format: Format
    tensors: list[Tensor]
    transposed: bool
    choice: Tensor

    @staticmethod
    def __new__(cls, stack: Any, choice: Tensor, flip: bool = False) -> "Chosen":
        shape = (*choice.shape, stack.format.N, stack.format.K)
        chosen = wrapper(cls, shape, stack.transposed != flip, stack.dtype, stack.device)
        vars(chosen).update(
            format=stack.format, tensors=stack.tensors, transposed=stack.transposed != flip, choice=choice
        )
        return chosen

    def decoded(self) -> Tensor:
        indices = Choice(self.choice.flatten(), False).indices(0, self.format.matrices).view(self.choice.shape)
        rows = ops.embedding(rows_of(self.format, indices), self.tensors, self.format.core.text, self.dtype)
        return rows.mT if self.transposed else rows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = NotImplemented
        if func in MATMULS and len(args) == 2 and not kwargs:
            result = stack_product(*args)
        elif func is F.linear and not kwargs and isinstance(args[1], Chosen) and args[1].ndim == 2:
            result = stack_product(args[0], Chosen(args[1], args[1].choice, True))
            if result is not NotImplemented and len(args) > 2 and args[2] is not None:
                result = result + args[2].to(result.dtype)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {}) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in ORDERINGS and (flip := swaps_last_axes(args[0].ndim, *args[1:])) is not None:
            return Chosen(args[0], args[0].choice, flip)
        return super().__torch_dispatch__(func, types, args, kwargs)


def choose(func: Any, stack: Any, *how: Any) -> Any:
    """For `index`, `index_select` and `select` along the first axis."""
    axis, choice = (len(how[0]) - 1, how[0][0]) if func is aten.index.Tensor else (how[0] % 3, how[1])
    if func is aten.select.int and axis == 0:
        return Chosen(stack, torch.arange(len(stack), device=stack.device)[choice])
    if axis or choice.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return Chosen(stack, choice.to(stack.device, copy=True).view(-1 if func is not aten.index.Tensor else choice.shape))
