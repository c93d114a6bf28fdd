"""What a graph writes, hands on and asks of the host, which decides how it may be compiled and replayed."""

from typing import Any

import torch
from torch import Tensor
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch._ops import OpOverload
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from qcompile import ops
from qcompile.plan.program import Program, arguments, aten, value
from qcompile.plan.views import packet

_HARMLESS = (torch.Size, torch._C._set_grad_enabled, _enter_autocast, _exit_autocast)


def storage_of(node: Node) -> object:
    return value(node).untyped_storage()._cdata if isinstance(value(node), Tensor) else None


def written_storages(program: Program) -> set[object]:
    """The storages that the graph writes in place."""
    return {
        storage_of(target)
        for node in program.graph.nodes
        if isinstance(node.target, OpOverload)
        for argument in node.target._schema.arguments
        if argument.alias_info is not None and argument.alias_info.is_write
        for target in tree_leaves(arguments(node)[argument.name])
        if isinstance(target, Node)
    }


def outputs_of(program: Program) -> list[Any]:
    return tree_leaves(program.graph.output_node().args)


def written_or_returned(program: Program) -> set[Node]:
    """The inputs whose memory the graph changes or hands on."""
    storages = written_storages(program) | {storage_of(node) for node in outputs_of(program) if isinstance(node, Node)}
    return {node for node in program.graph.find_nodes(op="placeholder") if storage_of(node) in storages}


def needs_host(program: Program) -> bool:
    """Whether a graph spans devices, reads a value on the host, or calls code that might."""
    nodes = program.graph.nodes
    tensors = [node for node in nodes if isinstance(value(node), Tensor)]
    # A tensor with no axes that the graph makes on the host is a constant, or comes from an input that counts here.
    if len({value(node).device for node in tensors if value(node).ndim or node.op == "placeholder"}) > 1:
        return True
    for node in (node for node in nodes if node.op.startswith("call") and node.target not in _HARMLESS):
        home = node.target.namespace if isinstance(node.target, OpOverload) else getattr(node.target, "__module__", "")
        unknown = home not in ("aten", "prims", "qcompile", "_operator") or packet(node) is aten._grouped_mm
        if unknown or node.meta.get("unbacked_bindings"):
            return True
    return get_first_incompatible_cudagraph_node(program.module) is not None


def is_nearly_all_fused(program: Program) -> bool:
    """Whether a step on a GPU has so few other launches that they cannot be part of every layer."""
    fused = list(program.calls(ops.linear, ops.fused_linear, ops.attention, ops.add_norm))
    others = [
        node
        for node in program.graph.nodes
        if isinstance(node.target, OpOverload)
        and node.target.namespace != "qcompile"
        and storage_of(node)
        and (node.target._schema.is_mutable or storage_of(node) not in map(storage_of, node.all_input_nodes))
    ]
    return all(value(node.all_input_nodes[0]).is_cuda for node in fused) and 5 * len(others) < len(fused)


def makes_a_cache(program: Program) -> bool:
    """Whether a graph hands on a KV cache of its own making, which must not lie in memory that a replay reuses."""
    given = {storage_of(node) for node in program.graph.find_nodes(op="placeholder")}
    filled = {storage_of(node) for node in program.calls(aten.index_copy_.default) if value(node).ndim == 4}
    grown = {
        storage_of(node)
        for node in program.calls(aten.cat.default)
        if value(node).ndim == 4
        and arguments(node)["dim"] in (2, -2)
        and storage_of(arguments(node)["tensors"][0]) in given
    }
    return any(storage_of(node) in (filled | grown) - given for node in outputs_of(program) if isinstance(node, Node))
