"""`qcompile.shard`: tensor parallelism. A rank's modules hold its pieces, and DTensor joins what they give."""

import functools
import inspect
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from qcompile.formats.cutting import cut, cut_fault
from qcompile.plan.inventory import SHARDED, Slot, Weight, take_inventory
from qcompile.reloading import Reloader
from qcompile.weight import QuantizedWeight, is_quantized

Model = TypeVar("Model", bound=nn.Module)


class Style(NamedTuple):
    axis: int  # of the weights as `[matrices, N, K]`, counted from the last
    given: str = "whole"  # how the ranks hold the input as it comes
    made: str | None = None  # and the output, if they are to join it


STYLES = {
    "colwise": Style(-2),
    "colwise_gather_output": Style(-2, made="pieces"),
    "rowwise": Style(-1, "pieces", "terms"),
    "rowwise_split_input": Style(-1, "whole", "terms"),
}
TABLE, EXPERTS = Style(-1, made="pieces"), Style(-3, made="terms")
_MESHES: list[DeviceMesh] = []  # A graph can hold a mesh's place here, but not the mesh.


@torch.compiler.allow_in_graph
def _redistributed(x: Tensor, mesh: int, source: str, target: str, gradient: str) -> Tensor:
    placements = {"whole": Replicate(), "pieces": Shard(x.ndim - 1), "terms": Partial()}
    spread = DTensor.from_local(x, _MESHES[mesh], [placements[source]], run_check=False)
    y = spread.redistribute(placements=[placements[target]]).to_local(grad_placements=[placements[gradient]])
    return y.contiguous()


def _before_linear(mesh: int, style: Style, module: nn.Module, args: tuple[Any, ...]) -> Any:
    if style.given == "whole" and style.axis == -1:
        return _redistributed(args[0], mesh, "whole", "pieces", "pieces")
    return (
        _redistributed(args[0], mesh, "whole", "whole", "terms") if style.axis == -2 and args[0].requires_grad else None
    )


def _before_experts(mesh: int, first: int, module: Any, args: tuple[Any, ...]) -> Any:
    """A token that goes to another rank's expert goes to this rank's first, and counts for nothing."""
    x, choice, shares = args
    if torch.is_grad_enabled():
        x, shares = (_redistributed(each, mesh, "whole", "whole", "terms") for each in (x, shares))
    is_own = (choice >= first) & (choice < first + module.num_experts)
    return x, (choice - first) * is_own, shares * is_own


def _after(mesh: int, made: str, module: nn.Module, args: object, y: Tensor) -> Tensor:
    return _redistributed(y, mesh, made, "whole", "whole")


def _holds_experts(module: nn.Module) -> bool:
    """Whether it takes tokens, their experts and those experts' shares, and each parameter is a stack for those."""
    shapes = [each.shape for each in module.parameters(recurse=False)]
    is_stacked = {shape[:1] for shape in shapes} == {(getattr(module, "num_experts", None),)} and 3 in map(len, shapes)
    return is_stacked and len(inspect.signature(module.forward).parameters) == 3


def _styles(model: Any, plan: Mapping[str, str]) -> dict[nn.Module, Style]:
    def named(path: str) -> str | None:
        name = next((name for pattern, name in plan.items() if fnmatchcase(path, pattern)), None)
        return None if name is None or name.startswith(("replicated", "embedding")) else name

    found = {}
    for path, module in model.named_modules():
        if _holds_experts(module):
            found[module] = EXPERTS
        elif isinstance(module, nn.Linear) and (name := named(path)) in STYLES:
            found[module] = STYLES[name]
        elif part := next(filter(named, [path, *dict(module.named_parameters(path, recurse=False))]), None):
            raise ValueError(f"{part} cannot be {named(part)!r}: only an nn.Linear is cut, as {', '.join(STYLES)}")
    if table := hasattr(model, "get_input_embeddings") and model.get_input_embeddings():
        tied = [each for each in model.modules() if getattr(each, "weight", None) is table.weight]
        found |= {each: STYLES["rowwise_split_input"] if isinstance(each, nn.Linear) else TABLE for each in tied}
    return found


def _axis(slot: Slot, styles: Mapping[nn.Module, Style], tensor: Tensor) -> int | None:
    """Along which a parameter is cut, as it lies."""
    style = styles.get(slot.module)  # type: ignore[arg-type]
    if style is None or (tensor.ndim == 1 and style.axis == -1):
        return None
    return max(style.axis, -tensor.ndim)


def _check(model: Any, weights: list[Weight], styles: Mapping[nn.Module, Style], count: int) -> None:
    config = model.config.get_text_config() if hasattr(model, "config") else None
    for key in ("num_attention_heads", "num_key_value_heads"):
        if (getattr(config, key, None) or count) % count:
            raise ValueError(f"{count} ranks cannot share the model's heads: {key} is {getattr(config, key)}")
    for weight in weights:
        tensor, (axis, *others) = weight.tensor, {_axis(slot, styles, weight.tensor) for slot in weight.slots}
        fault = "its modules would cut it differently" if others else None
        if axis is not None and tensor.shape[axis] % count:
            fault = f"its size {tensor.shape[axis]} is no multiple of {count}"
        elif axis is not None and isinstance(tensor, QuantizedWeight):
            fault = fault or cut_fault(tensor.format, axis, count)
        if fault:
            raise ValueError(f"{weight.names[0]} cannot be shared by {count} ranks: {fault}")


def _piece(tensor: Tensor, axis: int | None, mesh: DeviceMesh, device: torch.device) -> Tensor:
    if axis is None:
        return tensor.detach().to(device)
    if isinstance(tensor, QuantizedWeight):
        packed = cut(tensor.packed, axis, mesh.get_local_rank(), mesh.size(), device)
        return QuantizedWeight(packed, tensor.dtype, tensor.transposed)
    return tensor.detach().chunk(mesh.size(), axis)[mesh.get_local_rank()].to(device, copy=True).contiguous()


def _join(module: Any, style: Style, mesh: DeviceMesh) -> None:
    place = _MESHES.index(mesh)
    if style is EXPERTS:
        module.num_experts //= mesh.size()
        first = mesh.get_local_rank() * module.num_experts
        module.register_forward_pre_hook(functools.partial(_before_experts, place, first))
    elif style is not TABLE:
        module.register_forward_pre_hook(functools.partial(_before_linear, place, style))
        if style.made == "terms" and module.bias is not None and mesh.get_local_rank():
            module.bias = None  # The first rank's term has it.
    if style.made:
        module.register_forward_hook(functools.partial(_after, place, style.made), prepend=True)


def shard(model: Model, mesh: DeviceMesh, tp_plan: Mapping[str, str] | None = None) -> Model:
    """Leaves a quantized model with this rank's share of its weights, on the mesh's device. Returns the model.

    `tp_plan` maps glob patterns on module names to styles. It is the model's own if none is given.
    """
    plan = getattr(model, "tp_plan", None) if tp_plan is None else tp_plan
    if not is_quantized(model) or hasattr(model, SHARDED):
        raise ValueError("shard takes a whole quantized model: call qcompile.quantize or qcompile.load first")
    if not plan or mesh.ndim != 1:
        raise ValueError(f"shard needs a tp_plan and a mesh of one axis; got {plan!r} and {mesh.ndim}")
    styles, weights = _styles(model, plan), list(take_inventory({"": model}).values())
    _check(model, weights, styles, mesh.size())
    device = torch.empty(0, device=mesh.device_type).device
    pieces = [_piece(each.tensor, _axis(each.slots[0], styles, each.tensor), mesh, device) for each in weights]
    for weight, piece in zip(weights, pieces, strict=True):
        parameter = nn.Parameter(piece, requires_grad=False)
        for slot in weight.slots:
            slot.fill(parameter)
    if mesh not in _MESHES:
        _MESHES.append(mesh)
    for module in model.modules():
        module._buffers.update({name: each.to(device) for name, each in module.named_buffers(recurse=False)})
        if module in styles:
            _join(module, styles[module], mesh)
    Reloader.remove(model)
    setattr(model, SHARDED, True)
    return model
