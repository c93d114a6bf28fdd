"""Recognizes a rotary embedding that turns a head's first half against its second, by the node that gives its result.

x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin
cat([the same of x[..., :R], x[..., R:]], -1)
"""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from qcompile.passes.matching import Piece, either_order, first, in_dtype, is_last_axis, is_tensor, piece, uncast
from qcompile.plan.program import arguments, aten, value
from qcompile.plan.views import packet


class Rotary(NamedTuple):
    x: Node
    cos: Node
    sin: Node


def _pair(node: Any) -> list[Node]:
    """The two tensors that a node joins along the last axis."""
    is_join = packet(node) in (aten.cat, aten.concat) and is_last_axis(node, arguments(node)["dim"])
    return list(first(node)) if is_join and len(first(node)) == 2 else []


def _turned(node: Any) -> Node | None:
    """The `x` of `cat([-x[..., half:], x[..., :half]], -1)`."""
    negated, low = _pair(node) or (None, None)
    if packet(negated) is not aten.neg or not (cut := piece(low)) or cut.start:
        return None
    fits = piece(first(negated)) == Piece(cut.source, cut.end, 2 * cut.end)
    return cut.source if fits and value(cut.source).shape[-1] == 2 * cut.end else None


def _whole(node: Node, dtype: torch.dtype) -> Rotary | None:
    for straight, crossed in either_order(uncast(node, dtype), aten.add):
        for x, cos in either_order(straight, aten.mul):
            for turned, sin in either_order(crossed, aten.mul):
                same = is_tensor(x) and uncast(_turned(uncast(turned, dtype)), dtype) is uncast(x, dtype)
                if same and is_tensor(cos) and is_tensor(sin) and (source := in_dtype(x, dtype)):
                    return Rotary(source, cos, sin)
    return None


def find_rotary(result: Node) -> Rotary | None:
    """The tables' last axis is as wide as the part that is rotated."""
    dtype = value(result).dtype
    rotated, rest = _pair(result) or (result, None)
    found = _whole(rotated, dtype)
    if found is None or any(value(table).shape[-1:] != value(found.x).shape[-1:] for table in (found.cos, found.sin)):
        return None
    if rest is None:
        return found
    tail = piece(rest)
    if tail is None or tail.end != value(tail.source).shape[-1]:
        return None
    is_head = piece(found.x) == Piece(tail.source, 0, tail.start) or (found.x is tail.source and tail.start == tail.end)
    return found._replace(x=tail.source) if is_head else None
