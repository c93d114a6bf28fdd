"""The functions that users call on a model."""

import copy
import gc
import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from qcompile import passes, planning
from qcompile.backend import capture as front_ends
from qcompile.backend import frames
from qcompile.calibration import budget, samples
from qcompile.calibration.sequential import calibrate
from qcompile.formats.packed import PackedWeight
from qcompile.options import Options
from qcompile.plan import Program
from qcompile.plan.diff import listing
from qcompile.plan.inventory import LEFT_FLOAT, Slot
from qcompile.plan.jobs import Job, jobs_of
from qcompile.plan.report import Report, build_report
from qcompile.progress import progress
from qcompile.reloading import Reloader
from qcompile.twin import twin_weight
from qcompile.weight import QuantizedWeight, is_quantized

Model = TypeVar("Model", bound=nn.Module)


def _check_bits(bits: object, options: dict[str, Any]) -> None:
    if isinstance(bits, bool) or not isinstance(bits, int | float) or not 0 < bits < math.inf:
        raise ValueError(f"bits must be a positive number, such as 3.5; got {bits!r}")
    if options.get("saved_as") is not None:
        raise ValueError(f"bits chooses formats that {options['saved_as']} cannot express")
    if options.get("scheme") is not None:
        raise ValueError("bits chooses each weight's scheme, so it takes no scheme; fix some with overrides instead")


def _plan(
    model: nn.Module, example: object, calibration: object, bits: float | None, options: dict[str, Any]
) -> tuple[list[Job], dict[Slot, str], Reloader, list[front_ends.Call]]:
    """The jobs, why the other matrices stay float, the hook for later loads, and the samples to calibrate on."""
    parsed = Options.parse(options)
    if bits is not None:
        _check_bits(bits, options)
    is_self = isinstance(calibration, str) and calibration == "self"  # slow, so it waits for the other checks
    given = [] if calibration is None or is_self else samples.samples(model, calibration)
    examples = given[:1] if example is None and given else front_ends.calls(model, example)
    programs = planning.watch(model, examples, parsed)
    passes.plan_weights(*programs)
    allowed = None if bits is None else budget.check_budget(programs[0], bits)
    given = samples.samples(model, calibration) if is_self else given
    if allowed is not None:
        probes = given or (samples.own_texts(model, 8, 128) if samples.writes_text(model) else examples)
        budget.allocate(model, programs[0], allowed, probes[:16])
    passes.follow_recipes(*programs)
    recipes = {
        slot: each for slot, each in programs[0].recipes.items() if not isinstance(each.weight.tensor, QuantizedWeight)
    }
    return jobs_of(recipes), programs[0].left, Reloader.of(recipes), given


def quantize(
    model: Model, example: object = None, *, calibration: object = None, bits: float | None = None, **options: Any
) -> Model:
    """Swaps the model's weights for quantized ones in place, freeing each one's floats in turn. Returns the model.

    `calibration` is a list of texts or of example inputs, or "self". `bits` is an average size to meet. A model on
    the meta device gets placeholders, which `load_state_dict` fills.
    """
    inner = frames.unwrap(model)
    if is_quantized(inner):
        raise ValueError("the model is already quantized; quantize the float model, or qcompile.dequantize(model)")
    if any(parameter.is_meta for parameter in inner.parameters()):
        if calibration is not None or bits is not None:
            raise ValueError("calibration and bits need the weights' values, and this model is on the meta device")
        _make_placeholders(inner, example, Options.parse(options))
    else:
        quantize_floats(inner, example, calibration=calibration, bits=bits, **options)
    return model


def quantize_floats(
    model: nn.Module, example: object, *, calibration: object = None, bits: float | None = None, **options: Any
) -> None:
    """`quantize`, for a model of which some may be quantized already."""
    jobs, left, reloader, given = _plan(model, example, calibration, bits, options)
    gc.collect()  # the graphs hold the floats, in cycles
    calibrated = calibrate(model, [job for job in jobs if not job.format.matrices], given) if given else {}
    for job in progress(jobs, "quantizing", "weight"):
        job.fill(calibrated.pop(job).to(job.floats.device) if job in calibrated else job.pack())
        for slot in job.slots:
            slot.leave_float(None)
    for slot, reason in left.items():
        slot.leave_float(reason)
    reloader.install(model)


def _make_placeholders(model: nn.Module, example: object, options: Options) -> None:
    if real := next((name for name, parameter in model.named_parameters() if not parameter.is_meta), None):
        raise ValueError(f"some of the model is on the meta device, as offloaded weights are, but {real} is not")
    with planning.without_values(model, torch.device("cpu")):
        program = planning.plan(model, example, options)
    made: dict[object, nn.Parameter] = {}
    for slot, recipe in program.recipes.items():
        packed = PackedWeight.blank(recipe.format, torch.device("meta"))
        weight = QuantizedWeight(packed, recipe.weight.tensor.dtype, recipe.transposed)
        slot.fill(made.setdefault(recipe, nn.Parameter(weight, requires_grad=False)))
    for slot, reason in program.left.items():
        slot.leave_float(reason)
    Reloader.of(program.recipes).install(model, always=True)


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
        Reloader.remove(module)
    return twin


def explain(model: nn.Module, example: object = None, **options: Any) -> Report:
    """What `quantize` and the backend would do to a model. Changes nothing."""
    inner = frames.unwrap(model)
    parsed, examples = Options.parse(options), front_ends.calls(inner, example)
    programs = planning.watch(inner, examples, parsed)
    before = list(map(listing, programs))
    passes.run_all(*programs)
    with front_ends.on_aliases(programs[0].inventory):
        breaks = [frames.first_graph_break(inner, *call) for call in examples]
    notes = [
        f"graph break ({reason}): the backend alone sees less of this model, and may leave more of it float; "
        "after qcompile.quantize every weight listed here is quantized on every path"
        for reason in dict.fromkeys(breaks)
        if reason
    ]
    return build_report(programs, before, notes)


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
