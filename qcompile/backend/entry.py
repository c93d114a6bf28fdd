"""The backend that `torch.compile(model, backend="qcompile")` finds through the package's entry point."""

import functools
import logging
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._guards import TracingContext
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from qcompile import ops, passes
from qcompile.backend import cpu_graphs, frames, gpu_graphs
from qcompile.backend.binder import Binder, Binding, verdict
from qcompile.backend.decode_steps import Replayer
from qcompile.backend.effects import is_nearly_all_fused, makes_a_cache, written_or_returned
from qcompile.backend.opening import compile_opening
from qcompile.backend.retrace import retrace
from qcompile.formats.transforms import input_parts
from qcompile.options import Options
from qcompile.plan import Program
from qcompile.plan.execution import packed_operands
from qcompile.plan.inventory import Slot, Weight, all_names, refuse_dtensors, take_inventory
from qcompile.plan.program import Recipe, value
from qcompile.plan.recipes import is_matrix
from qcompile.weight import QuantizedWeight

log = logging.getLogger("qcompile")


def _is_weight(node: Node, given: object) -> bool:
    if isinstance(given, QuantizedWeight):
        return True
    static = isinstance(given, nn.Parameter) and all(isinstance(size, int) for size in node.meta["example_value"].shape)
    return static and not is_traceable_wrapper_subclass(given)


def _program(captured: GraphModule, inputs: Sequence[Any], options: Options) -> Program:
    sources = captured.graph.find_nodes(op="placeholder")
    positions = [i for i, (node, given) in enumerate(zip(sources, inputs, strict=True)) if _is_weight(node, given)]
    held = (
        node for node, given in zip(sources, inputs, strict=True) if isinstance(given, (nn.Parameter, QuantizedWeight))
    )
    inventory = take_inventory(frames.roots(held))
    refuse_dtensors(inventory)
    for i in positions:  # parameters that no module holds
        inventory.setdefault(id(inputs[i]), Weight(inputs[i], (Slot((sources[i].name,)),)))
    if inventory:
        options.check_patterns(all_names(inventory))
    module = retrace(captured, inputs)
    placeholders = module.graph.find_nodes(op="placeholder")
    for node, source, given in zip(placeholders, sources, inputs, strict=True):
        # Inductor learns from these which inputs stay put; without them CUDA graphs would copy every weight each call.
        node._dynamo_source = source._dynamo_source
        node.meta["tensor_dict"] = source.meta.get("tensor_dict", {})
        node.meta["requires_grad"] = getattr(given, "requires_grad", False)
    switches_on = any(n.target is torch._C._set_grad_enabled and n.args[0] for n in captured.graph.nodes)
    weights = {placeholders[i]: inventory[id(inputs[i])] for i in positions}
    return Program(module, options, inventory, weights, trainable=torch.is_grad_enabled() or switches_on)


def _report(program: Program) -> None:
    for slot in (slot for weight in program.weights.values() for slot in weight.slots if slot in program.left):
        log.info("%s stays float: %s", slot.names[0], program.left[slot])
    packed = [w.tensor.format for w in program.inventory.values() if isinstance(w.tensor, QuantizedWeight)]
    scheme = program.options.scheme
    if packed and scheme and all(fmt.scheme != scheme for fmt in packed):
        warnings.warn(f"qcompile: weights that are already quantized keep their format, not {scheme}", stacklevel=1)


def _inductor_settings(program: Program, mode: str | None, is_replayed: bool) -> dict[str, Any]:
    settings = dict(list_mode_options(mode)) if mode else {}
    if program.options.cudagraphs or settings.get("triton.cudagraphs"):
        settings["triton.cudagraphs"] = not is_replayed and not makes_a_cache(program)
    return settings


def _vectors_to_copy(program: Program) -> list[Node]:
    """The norms' gains and shifts that codes depend on, where the graph does nothing with them but read."""
    operands = {weight for recipe in program.parts for weight in recipe.operands if weight.tensor.ndim == 1}
    exposed = written_or_returned(program)
    return [
        node
        for node, weight in program.weights.items()
        if weight in operands and node.users and node not in exposed
        if not (program.trainable and weight.tensor.requires_grad)
    ]


def _merged(program: Program) -> list[list[Recipe]]:
    """The groups of packed weights that are taken to have the same input transforms."""
    recipes = program.recipes_by_codes()
    groups = (
        [recipes[parts[0]] for fmt, parts in packed_operands(node) if input_parts(fmt) and parts[0] in recipes]
        for node in program.calls(ops.fused_linear)
    )
    return [group for group in groups if len(group) > 1 and isinstance(group[0].weight.tensor, QuantizedWeight)]


def _compile(
    program: Program,
    captured: GraphModule,
    inputs: Sequence[Any],
    before: list[Node],
    mode: str | None,
    caller_replays: bool,
) -> Binder:
    """Drops the float weights that nothing reads, puts the parts last, and hands the rest to Inductor."""
    position = {id(inputs[i]): i for i, node in enumerate(before) if node in program.weights}
    kept = [i for i, node in enumerate(before) if node.users or node not in program.weights]
    copied = [kept.index(before.index(node)) for node in _vectors_to_copy(program)]
    packed = [recipe for recipe in program.parts if isinstance(recipe.weight.tensor, QuantizedWeight)]
    floats = [recipe for recipe in program.parts if not isinstance(recipe.weight.tensor, QuantizedWeight)]
    parts = [node for recipe in packed + floats for node in program.parts[recipe]]
    body = next(node for node in program.graph.nodes if node.op != "placeholder")
    for node in parts:
        body.prepend(node)
        node._dynamo_source = None  # type: ignore[attr-defined]
        node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
    for node in program.weights:
        if not node.users:
            program.graph.erase_node(node)
    cpu_graphs.hide_indices(program)
    gpu_graphs.multiply_outer_products(program)
    gpu_graphs.sum_routers_products(program)
    gpu_graphs.sort_instead_of_topk(program)
    module = program.module
    module.meta["dynamo_compile_id"] = captured.meta["dynamo_compile_id"]
    module._param_name_to_source = {}  # type: ignore[assignment]
    module.recompile()

    options = program.options
    if floats:
        frames.keep_below_recompile_limit(captured)
    replayer = None if options.cudagraphs is False or mode == "max-autotune-no-cudagraphs" else Replayer.of(program)
    if caller_replays and is_nearly_all_fused(program):
        compiled: Any = compile_opening(program)
    else:
        settings = _inductor_settings(program, mode, replayer is not None)
        with TracingContext.get().fake_mode, torch.inference_mode(False):  # type: ignore[union-attr]
            fakes = [torch.empty(value(n).shape, dtype=value(n).dtype, device=value(n).device) for n in parts]
        examples, table = [inputs[i] for i in kept] + fakes, cpu_graphs.decompositions(program)
        compiled = compile_fx(module, examples, config_patches=settings, decompositions=table)
    if replayer is not None:
        compiled = functools.partial(replayer, compiled)

    def bind(recipes: Iterable[Recipe]) -> list[Binding]:
        def places(weights: Iterable[Weight]) -> tuple[int, ...]:
            return tuple(position[id(weight.tensor)] for weight in weights)

        return [
            Binding(places([r.weight])[0], r.format, r.transposed, r.name, r.estimate, places(r.operands))
            for r in recipes
        ]

    has_marks = any(slot.left_float for weight in program.inventory.values() for slot in weight.slots)
    verdicts = {
        position[id(weight.tensor)]: verdict(weight, options)
        for weight in program.weights.values()
        if (options.patterns or has_marks)
        and is_matrix(weight.tensor)
        and not isinstance(weight.tensor, QuantizedWeight)
    }
    return Binder(
        compiled, kept, bind(packed), bind(floats), options, verdicts, copied, list(map(bind, _merged(program)))
    )


def backend(
    captured: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
    caller_replays: bool = False,
) -> Binder:
    """A caller that replays the graph itself does not feel the host's cost, so Inductor may be spared most of it."""
    program = _program(captured, inputs, Options.parse(options or {}))
    before = program.graph.find_nodes(op="placeholder")
    passes.run_all(program)
    _report(program)
    frames.drop_guards_on_parts(captured, inputs)
    return _compile(program, captured, inputs, before, mode, caller_replays)
