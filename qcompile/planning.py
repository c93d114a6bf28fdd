"""Plans a model from example calls. Only shapes count, so the model need have no values."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from qcompile import passes
from qcompile.backend import capture
from qcompile.calibration.owners import PRODUCTS
from qcompile.formats.format import FLOAT_DTYPES
from qcompile.options import Options
from qcompile.plan import Program
from qcompile.plan.inventory import Slot, refuse_dtensors, standing_in, take_inventory


def watch(model: nn.Module, examples: list[capture.Call], options: Options) -> list[Program]:
    inventory = take_inventory({"": model})
    refuse_dtensors(inventory)
    return [capture.watch(model, call, inventory, options) for call in examples]


def plan(model: nn.Module, example: object, options: Options) -> Program:
    """The first example's program, with the recipes of all, once every plan has been validated."""
    device = next(model.parameters()).device

    def placed(tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)

    programs = watch(model, tree_map_only(Tensor, placed, capture.calls(model, example)), options)
    passes.run_all(*programs)
    return programs[0]


class _NoProducts(TorchDispatchMode):
    """A product would first spell out its weight of zeros."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._grouped_mm.default and (args[0].ndim, args[1].ndim) == (2, 3):
            return args[0].new_zeros(len(args[0]), args[1].shape[2])
        if func not in PRODUCTS:
            return func(*args, **kwargs or {})
        shape = func(*tree_map_only(Tensor, lambda each: each.to("meta"), args), **kwargs or {})
        return torch.zeros_like(shape, device=args[0].device)


@contextlib.contextmanager
def without_values(
    model: nn.Module, device: torch.device, ties: Mapping[Slot, object] | None = None, dtype: torch.dtype | None = None,
    buffers: Iterable[tuple[nn.Module, str, Tensor]] = (),
) -> Iterator[None]:  # fmt: skip
    """For a while, each parameter is one zero on a real device. A call there, unlike one on meta, may read values.

    Slots stay tied where `ties` gives them one key. Buffers on meta that are not given become zeros.
    """
    inventory, keys = take_inventory({"": model}), {slot.names: key for slot, key in (ties or {}).items()}
    made: dict[object, nn.Parameter] = {}
    stand_ins = {}
    for weight in inventory.values():
        kind = dtype if dtype and weight.tensor.dtype in FLOAT_DTYPES else weight.tensor.dtype
        for slot in weight.slots:
            zero = torch.zeros((), dtype=kind, device=device).expand(weight.tensor.shape)
            stand_ins[slot] = made.setdefault((weight, keys.get(slot.names)), nn.Parameter(zero, requires_grad=False))
    with capture.leaving_no_trace(model), standing_in(inventory, stand_ins), _NoProducts():
        for module, name, buffer in buffers:
            module._buffers[name] = buffer
        for module in model.modules():
            empty = {name: each for name, each in module.named_buffers(recurse=False) if each.is_meta}
            module._buffers.update({name: torch.zeros_like(each, device=device) for name, each in empty.items()})
        yield
