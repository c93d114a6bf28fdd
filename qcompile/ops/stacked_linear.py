"""`stacked_linear(x, parts, format, choice, form)`: products with the chosen matrices of a stack `W[E, N, K]`.

    "rows"                 x @ W[choice].mT     with no choice, x @ W.mT
    "columns"              W[choice] @ x
    "groups"               torch._grouped_mm(x, W.mT, choice), which leaves open the rows after the last group
    "groups, then zeros"   the same with zeros there

The first two broadcast as `matmul` does. Only the chosen matrices are read, and on a GPU the host never waits for the
choice. `x` has a gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qcompile.formats.format import Format, dtype_name
from qcompile.formats.stacks import Choice
from qcompile.kernels import dispatch
from qcompile.kernels.routines import by_routine
from qcompile.ops.library import LIBRARY, define, define_composite
from qcompile.ops.linear import check_input

FORMS = ("rows", "columns", "groups", "groups, then zeros")
ARGUMENTS = "Tensor[] parts, str format, Tensor choice, bool grouped"


def _fake(x: Tensor, parts: list[Tensor], format: str, choice: Tensor, grouped: bool) -> Tensor:
    return x.new_empty((x.shape[0], Format.parse(format).N))


_kernel = define(
    f"_stacked_linear(Tensor x, {ARGUMENTS}) -> Tensor",
    by_routine(lambda x, parts, text, *choice: dispatch.stacked_linear(x, Format.parse(text), parts, Choice(*choice))),
    _fake,
)
_input_gradient = define(
    f"stacked_linear_input_gradient(Tensor grad, {ARGUMENTS}) -> Tensor",
    lambda grad, parts, format, *choice: dispatch.stacked_gradient(grad, Format.parse(format), parts, Choice(*choice)),
    lambda grad, parts, format, *choice: grad.new_empty((grad.shape[0], Format.parse(format).K)),
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, parts, ctx.format, choice, ctx.grouped = inputs
    ctx.save_for_backward(choice, *parts)


def _backward_by(op: Callable[..., Tensor]) -> Callable[..., tuple[Any, ...]]:
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        choice, *parts = ctx.saved_tensors
        return op(grad, parts, ctx.format, choice, ctx.grouped), [None] * len(parts), None, None, None

    return backward


torch.library.register_autograd(_kernel, _backward_by(_input_gradient), setup_context=_remember, lib=LIBRARY)
torch.library.register_autograd(_input_gradient, _backward_by(_kernel), setup_context=_remember, lib=LIBRARY)


def by_rows(product: Callable[[Tensor, Choice], Tensor], x: Tensor, choice: Tensor, form: str) -> Tensor:
    """Any form, by a product that takes a matrix of rows."""
    if form.startswith("groups"):
        y = product(x, Choice(choice, True))
        return y if form == "groups" else y.where(torch.arange(y.shape[0], device=y.device)[:, None] < choice[-1], 0)
    if form == "columns" and x.ndim > 1:
        return by_rows(product, x.mT, choice, "rows").mT.contiguous()
    x, choice = torch.broadcast_tensors(x, choice[..., None, None] if x.ndim > 1 else choice[..., None])
    y = product(x.reshape(-1, x.shape[-1]), Choice(choice[..., 0].reshape(-1), False))
    return y.view(*x.shape[:-1], y.shape[1])


def _run(x: Tensor, parts: list[Tensor], format: str, choice: Tensor | None, form: str) -> Tensor:
    fmt = Format.parse(format)
    if form not in FORMS or not fmt.matrices:
        raise ValueError(f"stacked_linear takes a stack and one of the forms {FORMS}; got {fmt.shape} and {form!r}")
    choice = torch.arange(fmt.matrices, device=x.device) if choice is None else choice.to(x.device)
    if choice.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"stacked_linear: expected an int32 or int64 choice, found {dtype_name(choice.dtype)}")
    if form.startswith("groups") and (x.ndim, choice.shape) != (2, (fmt.matrices,)):
        found = f"{list(x.shape)} and {list(choice.shape)}"
        raise RuntimeError(f"stacked_linear: expected a matrix of rows and {fmt.matrices} ends, found {found}")
    if not form.startswith("groups") and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))

    def product(rows: Tensor, chosen: Choice) -> Tensor:
        check_input(rows, fmt, parts[0], None)
        return _kernel(rows, parts, format, *chosen)

    return by_rows(product, x, choice, form)


stacked_linear = define_composite(
    "stacked_linear(Tensor x, Tensor[] parts, str format, Tensor? choice, str form) -> Tensor", _run
)
