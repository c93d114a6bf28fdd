"""The functions that users call on a model."""

import copy
import gc
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from tqdm.auto import tqdm

from qcompile import passes
from qcompile.backend import capture as front_ends
from qcompile.backend import frames
from qcompile.formats.format import Format
from qcompile.options import Options
from qcompile.plan import Program
from qcompile.plan.diff import diff, listing
from qcompile.plan.inventory import LEFT_FLOAT, Slot, take_inventory, view_key
from qcompile.plan.program import pack
from qcompile.plan.report import Report, build_report
from qcompile.quantizers.rounding import check_finite
from qcompile.twin import twin_weight
from qcompile.weight import QuantizedWeight, is_quantized

Model = TypeVar("Model", bound=nn.Module)


def _watch(model: nn.Module, example: object, options: dict[str, Any]) -> list[Program]:
    parsed = Options.parse(options)
    inventory = take_inventory({"": model})
    return [front_ends.watch(model, call, inventory, parsed) for call in front_ends.calls(model, example)]


def _jobs(programs: list[Program]) -> Iterator[tuple[list[Slot], Format, bool]]:
    """The slots that share each packed copy. Holds no weight, so that each one's floats can go when it is replaced."""
    shared: dict[tuple[object, Format, bool], list[Slot]] = {}
    for slot, recipe in programs[0].recipes.items():
        check_finite(recipe.weight.tensor, recipe.name)
        shared.setdefault((view_key(recipe.weight.tensor), recipe.format, recipe.transposed), []).append(slot)
    return iter([(slots, fmt, transposed) for (_, fmt, transposed), slots in shared.items()])


def quantize(model: Model, example: object = None, **options: Any) -> Model:
    """Swaps the model's weights for quantized ones in place, freeing each one's floats in turn. Returns the model."""
    inner = frames.unwrap(model)
    if is_quantized(inner):
        raise ValueError("the model is already quantized; quantize the float model, or qcompile.dequantize(model)")
    programs = _watch(inner, example, options)
    passes.run_all(*programs)
    jobs, left = list(_jobs(programs)), programs[0].left
    del programs
    gc.collect()  # the graphs hold the floats, in cycles
    for slots, fmt, transposed in tqdm(jobs, "quantizing", unit="weight", leave=False, disable=None, delay=1):
        floats = getattr(slots[0].module, slots[0].attribute)
        with torch.inference_mode(False):
            weight = QuantizedWeight(pack(floats, fmt, transposed, slots[0].names[0]), floats.dtype, transposed)
            parameter = nn.Parameter(weight, requires_grad=False)
        for slot in slots:
            slot.fill(parameter)
    for slot, reason in left.items():
        vars(slot.module).setdefault(LEFT_FLOAT, {})[slot.attribute] = reason
    return model


def dequantize(model: nn.Module) -> nn.Module:
    """A new float model with the values that a quantized one computes with. It rounds inputs where that one does."""
    inner = frames.unwrap(model)
    floats: dict[int, Any] = {
        id(parameter): twin_weight(parameter)
        for parameter in inner.parameters()
        if isinstance(parameter, QuantizedWeight)
    }
    twin = copy.deepcopy(inner, floats)
    for module in twin.modules():
        vars(module).pop(LEFT_FLOAT, None)
    return twin


def explain(model: nn.Module, example: object = None, **options: Any) -> Report:
    """What `quantize` and the backend would do to a model. Changes nothing."""
    inner = frames.unwrap(model)
    programs = _watch(inner, example, options)
    before = list(map(listing, programs))
    passes.run_all(*programs)
    changes = "\n".join(diff(old, listing(program)) for old, program in zip(before, programs, strict=True))
    breaks = (frames.first_graph_break(inner, *call) for call in front_ends.calls(inner, example))
    notes = [
        f"graph break ({reason}): the backend alone sees less of this model, and may leave more of it float; "
        "after qcompile.quantize every weight listed here is quantized on every path"
        for reason in dict.fromkeys(breaks)
        if reason
    ]
    return build_report(programs, changes, notes)


def capture(graph: nn.Module | ExportedProgram, example: object = None, **options: Any) -> Program:
    """The untouched `Program` of a graph or module, to run passes on one by one. `bind` makes it a module again."""
    return front_ends.export(graph, example, Options.parse(options))


def rewrite(graph: nn.Module | ExportedProgram, example: object = None, **options: Any) -> GraphModule:
    """A new module that runs the graph with quantized ops, without Inductor. It holds no floats that it has packed."""
    program = capture(graph, example, **options)
    passes.run_all(program)
    return program.bind()


def generate(model: nn.Module, input_ids: Tensor | None = None, **arguments: Any) -> Any:
    """`model.generate(input_ids, **arguments)` with quantized weights, each step one CUDA graph where it can be.

    The model is quantized, compiled or float. The arguments may also hold qcompile's options.
    """
    from qcompile.generation import entry  # needs transformers, which is an extra

    return entry.generate(model, input_ids, arguments)
