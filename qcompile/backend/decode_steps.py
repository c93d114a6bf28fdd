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
from torch._prims_common import is_contiguous_or_false
from torch.fx import Node

from qcompile import ops
from qcompile.backend.cuda_graphs import Captured, warm_up
from qcompile.backend.effects import needs_host, outputs_of, storage_of, written_storages
from qcompile.plan.program import Program, traced_size, value

KEPT = 8  # graphs, one for each cache in use
MOST_COPIED = 2**20  # elements of an input that may move between calls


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
        inputs, outputs = program.graph.find_nodes(op="placeholder"), outputs_of(program)
        made = [
            storage_of(node) for node in outputs if isinstance(node, Node) and node not in inputs and storage_of(node)
        ]
        if len(set(made)) < len(made) or set(made) & set(map(storage_of, inputs)):
            return None  # copies of the outputs would not share memory as they do
        written = written_storages(program)

        def is_copied(node: Node) -> bool:
            stays = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") or storage_of(node) in written
            small = (traced_size(value(node).numel()) or 0) <= MOST_COPIED
            return not stays and small and is_contiguous_or_false(value(node))

        tensors = [i for i, node in enumerate(inputs) if storage_of(node)]
        return Replayer(
            value(attention).device,
            [i for i in tensors if is_copied(inputs[i])],
            [i for i in tensors if not is_copied(inputs[i])],
            [i for i, node in enumerate(inputs) if not storage_of(node)],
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
                return warm_up(lambda: compiled(*inputs))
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
