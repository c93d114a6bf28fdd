"""Replays a graph that is one decode step over a static KV cache, whose launches would cost more than its kernels.

Unlike Inductor's CUDA graphs this shows nothing to the caller, so it can be the default: outputs are copies, any cache
will do, and so will any thread.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from qcompile import ops
from qcompile.backend.cuda_graphs import Captured, warm_up
from qcompile.plan.program import Program, arguments, aten, traced_size, value
from qcompile.plan.views import packet

KEPT = 8  # graphs, one for each cache in use
MOST_COPIED = 2**20  # elements of an input that may move between calls
_HARMLESS = (torch.Size, torch._C._set_grad_enabled, _enter_autocast, _exit_autocast)


def _storage(node: Node) -> object:
    return value(node).untyped_storage()._cdata if isinstance(value(node), Tensor) else None


def _written(program: Program) -> set[object]:
    """The storages that the graph writes in place."""
    return {
        _storage(target)
        for node in program.graph.nodes
        if isinstance(node.target, OpOverload)
        for argument in node.target._schema.arguments
        if argument.alias_info is not None and argument.alias_info.is_write
        for target in tree_leaves(arguments(node)[argument.name])
        if isinstance(target, Node)
    }


def _outputs(program: Program) -> list[Any]:
    return tree_leaves(program.graph.output_node().args)


def written_or_returned(program: Program) -> set[Node]:
    """The inputs whose memory the graph changes or hands on."""
    storages = _written(program) | {_storage(node) for node in _outputs(program) if isinstance(node, Node)}
    return {node for node in program.graph.find_nodes(op="placeholder") if _storage(node) in storages}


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
    """Whether a step on a GPU has so few other launches that fusing them would gain a few percent at most."""
    fused = list(program.calls(ops.linear, ops.fused_linear, ops.attention, ops.add_norm))
    others = [
        node
        for node in program.graph.nodes
        if isinstance(node.target, OpOverload)
        and node.target.namespace != "qcompile"
        and _storage(node)
        and (node.target._schema.is_mutable or _storage(node) not in map(_storage, node.all_input_nodes))
    ]
    return all(value(node.all_input_nodes[0]).is_cuda for node in fused) and 5 * len(others) < len(fused)


def makes_a_cache(program: Program) -> bool:
    """Whether a graph hands on a KV cache of its own making, which must not lie in memory that a replay reuses."""
    given = {_storage(node) for node in program.graph.find_nodes(op="placeholder")}
    filled = {_storage(node) for node in program.calls(aten.index_copy_.default) if value(node).ndim == 4}
    grown = {
        _storage(node)
        for node in program.calls(aten.cat.default)
        if value(node).ndim == 4
        and arguments(node)["dim"] in (2, -2)
        and _storage(arguments(node)["tensors"][0]) in given
    }
    return any(_storage(node) in (filled | grown) - given for node in _outputs(program) if isinstance(node, Node))


@dataclass(eq=False)
class Replayer:
    """Inputs are known by their place in the call. A graph is captured when its addresses come a second time."""

    device: torch.device
    copied: list[int]  # small tensors that the graph only reads
    addressed: list[int]  # the other tensors
    numbers: list[int]
    passed_on: dict[int, int]  # outputs that are inputs
    graphs: OrderedDict[object, tuple[Captured[list[Any]], list[Tensor]] | None] = field(default_factory=OrderedDict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @staticmethod
    def of(program: Program) -> "Replayer | None":
        """For a decode step that can be replayed, with its placeholders as they will be called."""
        attention = next(program.calls(ops.attention), None)
        if attention is None or not value(attention).is_cuda or program.trainable or needs_host(program):
            return None
        inputs, outputs = program.graph.find_nodes(op="placeholder"), _outputs(program)
        made = [_storage(node) for node in outputs if isinstance(node, Node) and node not in inputs and _storage(node)]
        if len(set(made)) < len(made) or set(made) & set(map(_storage, inputs)):
            return None  # copies of the outputs would not share memory as they do
        written = _written(program)

        def is_copied(node: Node) -> bool:
            stays = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") or _storage(node) in written
            small = (traced_size(value(node).numel()) or 0) <= MOST_COPIED
            return not stays and small and is_contiguous_or_false(value(node))

        tensors = [i for i, node in enumerate(inputs) if _storage(node)]
        return Replayer(
            value(attention).device,
            [i for i in tensors if is_copied(inputs[i])],
            [i for i in tensors if not is_copied(inputs[i])],
            [i for i, node in enumerate(inputs) if not _storage(node)],
            {i: inputs.index(node) for i, node in enumerate(outputs) if node in inputs},
        )

    def _capture(self, compiled: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Captured[list[Any]], list[Tensor]]:
        buffers = {i: inputs[i].clone() for i in self.copied}

        def work() -> list[Any]:
            outputs = compiled(*(buffers.get(i, given) for i, given in enumerate(inputs)))
            return [None if i in self.passed_on else output for i, output in enumerate(outputs)]  # holds no cache

        return Captured(work, self.device), list(buffers.values())

    def __call__(self, compiled: Callable[..., Any], *inputs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return compiled(*inputs)
        addresses = map(Tensor.data_ptr, map(inputs.__getitem__, self.addressed))
        key = (torch.cuda.current_stream(self.device).cuda_stream, *addresses, *map(inputs.__getitem__, self.numbers))
        with self.lock:
            known = self.graphs.pop(key, False)
            graph = None if known is False else known or self._capture(compiled, inputs)
            self.graphs[key] = graph  # type: ignore[assignment]
            if len(self.graphs) > KEPT:
                self.graphs.popitem(last=False)
            if not isinstance(graph, tuple):
                return warm_up(lambda: compiled(*inputs), self.device)
            captured, buffers = graph
            for buffer, i in zip(buffers, self.copied, strict=True):
                buffer.copy_(inputs[i])
            captured.replay()
            return [
                inputs[self.passed_on[i]]
                if i in self.passed_on
                else output.clone()
                if torch.is_tensor(output)
                else output
                for i, output in enumerate(captured.result)
            ]
