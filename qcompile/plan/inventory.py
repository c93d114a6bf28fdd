"""A model's parameters, and the places where it holds them."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

# On a module that `quantize` has been through: why each of its float matrices stayed so. Backends leave those alone.
LEFT_FLOAT = "_qcompile_left_float"
SHARDED = "_qcompile_sharded"  # on a model that holds one rank's share of its weights


@dataclass(frozen=True, eq=False)
class Slot:
    """One attribute of one module. It has several names if the module is reachable by several paths."""

    names: tuple[str, ...]
    module: nn.Module | None = None
    attribute: str = ""

    def fill(self, parameter: nn.Parameter) -> None:
        assert self.module is not None
        self.module._parameters[self.attribute] = parameter

    def leave_float(self, reason: str | None) -> None:
        marks = {key: each for key, each in getattr(self.module, LEFT_FLOAT, {}).items() if key != self.attribute}
        if reason or hasattr(self.module, LEFT_FLOAT):
            vars(self.module)[LEFT_FLOAT] = marks | ({self.attribute: reason} if reason else {})

    @property
    def left_float(self) -> str | None:
        return getattr(self.module, LEFT_FLOAT, {}).get(self.attribute)


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter. A tied one has several slots."""

    tensor: nn.Parameter
    slots: tuple[Slot, ...]

    @property
    def names(self) -> list[str]:
        return [name for slot in self.slots for name in slot.names]


Inventory = dict[int, Weight]  # by the `id` of the parameter


def take_inventory(roots: Mapping[str, nn.Module]) -> Inventory:
    """Every parameter under the roots, whose keys are put before the names."""
    paths: dict[int, tuple[nn.Module, list[str]]] = {}
    for prefix, root in roots.items():
        for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            steps = [step for step in path.split(".") if step and step != "_orig_mod"]  # torch.compile's wrapper
            paths.setdefault(id(module), (module, []))[1].append("".join(f"{step}." for step in steps))
    inventory: Inventory = {}
    for module, prefixes in paths.values():
        for attribute, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            slot = Slot(tuple(prefix + attribute for prefix in prefixes), module, attribute)
            earlier = inventory[id(tensor)].slots if id(tensor) in inventory else ()
            inventory[id(tensor)] = Weight(tensor, (*earlier, slot))
    return inventory


def refuse_dtensors(inventory: Inventory) -> None:
    """Such a weight would stay float unseen."""
    for weight in inventory.values():
        if hasattr(weight.tensor, "device_mesh"):
            raise ValueError(f"{weight.names[0]} is a DTensor. Quantize the whole model, and then call qcompile.shard")


def all_names(inventory: Inventory) -> list[str]:
    return [name for weight in inventory.values() for name in weight.names]


def view_key(tensor: Tensor) -> tuple[object, ...]:
    """Equal for tensors that are the same view of the same memory. Reads no data pointer."""
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@contextlib.contextmanager
def standing_in(inventory: Inventory, stand_ins: Mapping[Slot, nn.Parameter]) -> Iterator[None]:
    """Puts other parameters in some slots for a while."""
    try:
        for slot, parameter in stand_ins.items():
            slot.fill(parameter)
        yield
    finally:
        for weight in inventory.values():
            for slot in weight.slots:
                if slot in stand_ins:
                    slot.fill(weight.tensor)
