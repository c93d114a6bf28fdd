"""What the fusions ask of a graph: which op a node is, what it is but for casts, and whether work may be moved."""

import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from qcompile.plan.program import arguments, aten, is_pure, op_name, value
from qcompile.plan.views import packet

CASTS = {aten.to, aten._to_copy, aten.type_as}
_CHECKS = {aten._assert_tensor_metadata, aten._assert_scalar, aten.sym_constrain_range_for_size}


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def is_number(argument: object) -> bool:
    return type(argument) in (int, float)


def is_size(size: object, wanted: int) -> bool:
    """Whether a size is this on every call."""
    return type(size) is int and size == wanted


def first(node: Any) -> Any:
    return node.args[0]


def either_order(node: object, *ops: object) -> list[tuple[Any, Any]]:
    """The operands of a plain sum or product, both ways round; nothing for any other node."""
    if not isinstance(node, Node) or packet(node) not in ops or arguments(node).get("alpha", 1) != 1:
        return []
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])]


def is_last_axis(node: Node, dim: object) -> bool:
    (dim, *others) = dim if isinstance(dim, list | tuple) and dim else (dim,)
    return not others and dim in (-1, value(node).ndim - 1)


def swaps_heads(node: Any) -> bool:
    """Whether a node swaps the heads with the positions, which are axes 1 and 2 of four."""
    return packet(node) is aten.transpose and sorted(dim % 4 for dim in node.args[1:]) == [1, 2]


def is_cast(node: object, dtype: torch.dtype) -> bool:
    """Whether a node only converts between `dtype` and float32, which fused kernels compute in."""
    if not isinstance(node, Node) or packet(node) not in CASTS:
        return False
    before, after = value(first(node)), value(node)
    return before.device == after.device and {before.dtype, after.dtype} <= {dtype, torch.float32}


def uncast(node: Any, dtype: torch.dtype) -> Any:
    return uncast(first(node), dtype) if is_cast(node, dtype) else node


def in_dtype(node: Node, dtype: torch.dtype) -> Node | None:
    """The earliest node in `dtype` that this one is, but for casts."""
    earlier = in_dtype(first(node), dtype) if is_cast(node, dtype) else None
    return earlier or (node if value(node).dtype == dtype else None)


class Piece(NamedTuple):
    source: Node
    start: int
    end: int


def piece(node: Any, axis: int = -1) -> Piece | None:
    """The run along an axis of another tensor that a node is."""
    if not is_tensor(node) or not value(node).ndim or type(width := value(node).shape[axis]) is not int:
        return None
    cut = first(node) if node.target is operator.getitem else node
    if packet(cut) not in (aten.slice, aten.chunk, aten.split, aten.split_with_sizes):
        return None
    given, whole = arguments(cut), value(first(cut)).shape[axis]
    if (given["dim"] - axis) % value(node).ndim or type(whole) is not int:
        return None
    if cut is not node:
        start = sum(earlier.shape[axis] for earlier in value(cut)[: node.args[1]])
    elif given["step"] == 1 and not isinstance(given["start"], Node):
        start = slice(given["start"], None).indices(whole)[0]
    else:
        return None
    return Piece(first(cut), start, start + width) if type(start) is int else None


def between(results: Collection[Node], sources: Collection[Node]) -> set[Node]:
    """The results, and the nodes through which they depend on the sources."""
    earliest, seen, pending = min(sources), set(), list(results)
    while pending:
        node = pending.pop()
        if node not in seen and node not in sources and node > earliest:
            seen.add(node)
            pending += node.all_input_nodes
    found = set(results)
    for node in sorted(seen):
        if any(source in found or source in sources for source in node.all_input_nodes):
            found.add(node)
    return found


def is_increment(node: Node) -> bool:
    """Whether a node adds to a counter that the graph is given, such as a KV cache's length."""
    if packet(node) is not aten.add_ or first(node).op != "placeholder" or is_tensor(node.args[1]) or node.kwargs:
        return False
    return value(node).ndim == 0 and value(node).dtype == torch.int64


def _span(nodes: Collection[Node]) -> Iterator[Node]:
    node, last = min(nodes), max(nodes)
    while node is not last:
        yield (node := node.next)


def obstacle(nodes: Collection[Node], index: Node | None = None) -> str | None:
    """Why these nodes cannot all run at one moment: an op among them that writes, or whose effects are unknown.

    They read floats and masks, so a counter may change, unless they also read an `index` that may be a view of it.
    """
    counters_matter = index is not None and packet(index) is not aten.add
    for node in _span(nodes):
        computes_sizes = getattr(node.target, "__module__", "") == "_operator" and not any(
            isinstance(leaf, Tensor) for leaf in tree_leaves(value(node))
        )
        harmless = node.op in ("placeholder", "get_attr") or is_pure(node) or computes_sizes or packet(node) in _CHECKS
        if not (harmless or node in nodes or (is_increment(node) and not counters_matter)):
            return f"{op_name(node)} runs in between, and may change what is read"
    return None
