"""The two front ends beside Dynamo: one watches a real call, for planning; one exports, for a graph that runs again."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from qcompile.options import Options
from qcompile.plan import Program
from qcompile.plan.inventory import Inventory, Slot, Weight, all_names, standing_in, take_inventory
from qcompile.weight import QuantizedWeight


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def calls(model: nn.Module, example: object) -> list[Call]:
    """An example is a tensor, a tuple of arguments or a mapping of keyword arguments; a list holds several."""
    if example is None:
        if getattr(model, "main_input_name", None) != "input_ids":
            raise ValueError("an example input is needed: only a transformers text model can do without one")
        device = next(model.parameters()).device
        example = {key: tensor.to(device) for key, tensor in model.dummy_inputs.items()}  # type: ignore[operator, union-attr]
    examples = example if isinstance(example, list) else [example]
    if not examples or not all(isinstance(each, Tensor | tuple | Mapping) for each in examples):
        raise TypeError(f"an example is a tensor, a tuple, a dict or a list of those; got {example!r:.80}")
    return [
        Call((), dict(each)) if isinstance(each, Mapping) else Call(each if isinstance(each, tuple) else (each,), {})
        for each in examples
    ]


def only_call(model: nn.Module, example: object) -> Call:
    first, *others = calls(model, example)
    if others:
        raise ValueError("a graph has one path, so it takes one example")
    return first


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Undoes what a call does to buffers, plain attributes and the random number generators."""
    saved = [(module, dict(vars(module)), dict(module._buffers)) for module in model.modules()]
    devices = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    try:
        for module, _, buffers in saved:
            module._buffers.update({name: buffer.clone() for name, buffer in buffers.items() if buffer is not None})
        with torch.random.fork_rng(devices, device_type="cuda"):
            yield
    finally:
        for module, attributes, buffers in saved:
            for held, before in ((vars(module), attributes), (module._buffers, buffers)):
                held.clear()
                held.update(before)


def _alias(weight: Weight, slot: Slot) -> nn.Parameter:
    renormalizes = getattr(slot.module, "max_norm", None) is not None  # such an embedding edits its table when called
    return nn.Parameter(weight.tensor.clone() if renormalizes else weight.tensor.detach(), requires_grad=False)


def on_aliases(inventory: Inventory) -> contextlib.AbstractContextManager[None]:
    """Tracers keep weak references to what they see, and a quantized weight that has one cannot be moved."""
    packed = (weight for weight in inventory.values() if isinstance(weight.tensor, QuantizedWeight))
    return standing_in(inventory, {slot: _alias(weight, slot) for weight in packed for slot in weight.slots})


def watch(model: nn.Module, call: Call, inventory: Inventory, options: Options) -> Program:
    """Records one real call. Python's control flow just happens, so nothing can break the graph."""
    options.check_patterns(all_names(inventory))
    owners = {slot: weight for weight in inventory.values() for slot in weight.slots}
    aliases = {slot: _alias(weight, slot) for slot, weight in owners.items()}  # tied slots are told apart
    leaves, structure = tree_flatten(tuple(call))
    copies = {id(leaf): leaf.detach().clone() for leaf in leaves if isinstance(leaf, Tensor)}
    leaves = copy.deepcopy(leaves, dict(copies))  # the call may edit its arguments, a KV cache above all

    def run(*_: Tensor) -> list[Tensor]:
        args, kwargs = tree_unflatten(leaves, structure)
        return [leaf for leaf in tree_leaves(model(*args, **kwargs)) if isinstance(leaf, Tensor)]

    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        leaving_no_trace(model),
        standing_in(inventory, aliases),
        torch._C.DisableTorchFunctionSubclass(),  # a quantized weight is recorded as the float one that it stands for
    ):
        inputs = [*aliases.values(), *copies.values()]
        module = make_fx(run, pre_dispatch=True, _error_on_data_dependent_ops=False)(*inputs)
    slots = dict(zip(module.graph.find_nodes(op="placeholder"), aliases, strict=False))
    return Program(module, options, inventory, {node: owners[slot] for node, slot in slots.items()}, slots)


def _export(model: nn.Module, call: Call) -> tuple[ExportedProgram, dict[int, nn.Parameter]]:
    """Exports with every size dynamic that can be. Quantized weights are hidden behind floats of one element."""
    inventory = take_inventory({"": model})
    stand_ins: dict[Slot, nn.Parameter] = {}
    hidden: dict[int, nn.Parameter] = {}
    for weight in inventory.values():
        if isinstance(tensor := weight.tensor, QuantizedWeight):
            one = torch.zeros((), dtype=tensor.dtype, device=tensor.device)
            stand_in = nn.Parameter(one.expand(tensor.shape), requires_grad=False)
            stand_ins |= dict.fromkeys(weight.slots, stand_in)
            hidden[id(stand_in)] = tensor
    shapes: Any = torch.export.ShapesCollection()
    call = tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, call)
    for leaf in tree_leaves(call):
        if isinstance(leaf, Tensor):
            shapes[leaf] = (Dim.AUTO,) * leaf.ndim
    # Size-oblivious, so that an example's batch of one is not taken for a promise.
    oblivious = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    uncached = torch._dynamo.config.patch(fake_tensor_cache_enabled=False)  # With so many sizes, it only costs time.
    with standing_in(inventory, stand_ins), oblivious, uncached:
        return torch.export.export(model, call.args, call.kwargs, dynamic_shapes=shapes), hidden


def export(graph: nn.Module | ExportedProgram, example: object, options: Options) -> Program:
    """A program whose weights are attributes of a new module. `graph` is left as it was."""
    if isinstance(graph, ExportedProgram):
        return _program_of(graph, {}, options)
    return export_call(graph, only_call(graph, example), options)


def export_call(model: nn.Module, call: Call, options: Options) -> Program:
    program = _program_of(*_export(model, call), options)
    slots = (slot for weight in take_inventory({"": model}).values() for slot in weight.slots)
    reasons = {name: slot.left_float for slot in slots for name in slot.names}
    for slot in (slot for weight in program.inventory.values() for slot in weight.slots):
        slot.leave_float(reasons.get(slot.names[0]))
    return program


def _program_of(graph: ExportedProgram, hidden: dict[int, nn.Parameter], options: Options) -> Program:
    module = graph.module()
    for weight in take_inventory({"": module}).values():
        for slot in weight.slots:
            slot.fill(hidden.get(id(weight.tensor), weight.tensor))
    inventory = take_inventory({"": module})
    options.check_patterns(all_names(inventory))
    by_name = {name: weight for weight in inventory.values() for name in weight.names}
    attributes = module.graph.find_nodes(op="get_attr")
    return Program(module, options, inventory, {n: by_name[n.target] for n in attributes if n.target in by_name})
