"""Turns Dynamo's graph of torch calls into pre-dispatch ATen, the form that `torch.export` gives too.

Only calls that compute tensors and sizes are traced through. Anything else (a custom autograd function, a checkpointed
region, a context manager) is copied as it is, so that its meaning cannot be lost on the way.
"""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node, Proxy
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    make_fx,
    track_tensor_tree,
)
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.utils._pytree import tree_leaves

from qcompile.backend.fast_paths import SPELLED_OUT
from qcompile.weight import QuantizedWeight

_TRACED_MODULES = {"_operator", "builtins", "math", "torch", "torch.functional", "torch.nn.functional", None}
_TRACED_MODULES |= {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft")}
_AUTOGRAD_METHODS = {"requires_grad_", "register_hook", "retain_grad", "backward"}
_VALUES = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def _computes_values(node: Node) -> bool:
    if isinstance(node.target, OpOverload | OpOverloadPacket):
        return True
    if not any(isinstance(leaf, _VALUES) for leaf in tree_leaves(node.meta.get("example_value"))):
        return node.target is torch.ops.aten._assert_scalar or getattr(node.target, "__module__", "") == "_operator"
    if node.op == "call_method":
        return node.target not in _AUTOGRAD_METHODS
    is_function = isinstance(node.target, types.FunctionType | types.BuiltinFunctionType)
    return is_function and node.target.__module__ in _TRACED_MODULES


class _Retracer(PropagateUnbackedSymInts):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.copied: dict[Node, Proxy] = {}

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(SPELLED_OUT.get(target, target), args, kwargs)

    def run_node(self, node: Node) -> Any:
        if node.op in ("placeholder", "get_attr", "output") or _computes_values(node):
            return super().run_node(node)
        tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]

        def proxy(source: Node) -> Any:
            given = self.env[source]
            if isinstance(given, torch.nn.Module):
                tracer.root.register_module(str(source.target), given)
                return given
            if isinstance(given, _VALUES) or source not in self.copied:
                return torch.utils._pytree.tree_map_only(_VALUES, tracer.unwrap_proxy, given)
            return self.copied[source]

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), proxy)
        with disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
            result = super().run_node(node)
        with self._set_current_node(node):
            self.copied[node] = tracer.create_proxy(node.op, node.target, args, kwargs)
        return track_tensor_tree(result, self.copied[node], constant=None, tracer=tracer)


def retrace(captured: GraphModule, inputs: Sequence[Any]) -> GraphModule:
    """A graph with the same placeholders, where a quantized weight looks like the float one that it stands for."""
    context = TracingContext.get()
    mode = context.fake_mode  # a fresh one, not to be mixed with the graph's example values
    assert mode is not None

    def fake(node: Any, given: Any) -> Any:
        if isinstance(given, QuantizedWeight):
            with mode:
                return torch.empty(given.shape, dtype=given.dtype, device=given.device)
        if not isinstance(given, Tensor):
            return given
        return mode.from_tensor(
            given, symbolic_context=context.tensor_to_context.get(given), source=node._dynamo_source
        )

    fakes = [fake(*pair) for pair in zip(captured.graph.find_nodes(op="placeholder"), inputs, strict=True)]
    # The graph may switch grad mode and leave it switched.
    same_grad_mode = torch.set_grad_enabled(torch.is_grad_enabled())
    with same_grad_mode, mode, enable_python_dispatcher(), torch.fx.traceback.preserve_node_meta():
        module = make_fx(lambda *args: _Retracer(captured).run(*args), pre_dispatch=True)(*fakes)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    for name in list(module._buffers):  # constants; Inductor would look for a buffer's source in the user's code
        vars(module)[name] = module._buffers.pop(name)
    return module
