"""Which parameter a node is, but for transposes, copies and casts."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from qcompile.chosen import swaps_last_axes
from qcompile.formats.format import FLOAT_DTYPES
from qcompile.plan.program import Program, arguments, aten, same_shape, value

SAME = {aten.alias, aten.detach, aten.detach_, aten.contiguous, aten.clone, aten.to, aten._to_copy, aten.type_as}
SAME_IF_SHAPE_IS = {aten.view, aten.reshape, aten.expand}
_FLIPS = {aten.t, aten.numpy_T, aten.mT, aten.mH, aten.matrix_H, aten.adjoint}
_SWAPS = {aten.transpose, aten.swapaxes, aten.swapdims}


class View(NamedTuple):
    source: Node
    transposed: bool


def packet(node: object) -> object:
    """The op that a node calls, whatever the overload."""
    return getattr(node.target, "overloadpacket", None) if isinstance(node, Node) else None


def flips(node: Node) -> bool | None:
    """Whether a node transposes each matrix of its first argument; None if it gives other values."""
    op, source = packet(node), node.args[0] if node.args else None
    if not isinstance(source, Node) or not isinstance(value(source), Tensor) or value(source).ndim < 2:
        return None
    before, after = value(source), value(node)
    if not isinstance(after, Tensor) or after.device != before.device or node.target is aten.view.dtype:
        return None
    if after.dtype != before.dtype and after.dtype not in FLOAT_DTYPES:
        return None
    if op in SAME or (op in SAME_IF_SHAPE_IS and same_shape(after.shape, before.shape)):
        return False
    if op in _SWAPS or op is aten.permute:
        return swaps_last_axes(before.ndim, *list(arguments(node).values())[1:])
    return True if op in _FLIPS and (op is not aten.numpy_T or before.ndim == 2) else None


def viewed(node: Any) -> View:
    """What a node shows, whether or not that is a parameter."""
    transposed = False
    while isinstance(node, Node) and (flip := flips(node)) is not None:
        node, transposed = node.args[0], transposed != flip
    return View(node, transposed)


def weight_view(program: Program, node: object) -> View | None:
    """For a parameter that is one matrix."""
    view = viewed(node)
    weight = program.weights.get(view.source) if isinstance(view.source, Node) else None
    return view if weight and weight.tensor.ndim == 2 else None
