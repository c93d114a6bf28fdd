"""Lets `load_state_dict` give a quantized model the codes that `quantize` would give the floats that it loads.

Column scales come from several tensors, which a weight's own `copy_` cannot see. So a hook on the model works them out
first, and attaches them to the floats.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qcompile.plan.inventory import Slot, take_inventory
from qcompile.plan.program import Recipe
from qcompile.quantizers.columns import Estimate
from qcompile.weight import COLUMNS, QuantizedWeight


class Group(NamedTuple):
    estimate: Estimate
    operands: tuple[str, ...]


@dataclass
class Reloader:
    groups: dict[Group, list[str]]  # the names of the weights that share each set of scales

    @staticmethod
    def of(recipes: Mapping[Slot, Recipe]) -> "Reloader":
        groups: dict[Group, list[str]] = {}
        for slot, recipe in recipes.items():
            if recipe.estimate:
                group = Group(recipe.estimate, tuple(weight.names[0] for weight in recipe.operands))
                groups.setdefault(group, []).extend(slot.names)
        return Reloader(groups)

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        """A group that is not all there, as floats of the right shapes, keeps the scales that it has."""
        held = dict(model.named_parameters(remove_duplicate=False))

        def is_given(name: str) -> bool:
            given = state.get(prefix + name)
            is_float = isinstance(given, Tensor) and not isinstance(given, QuantizedWeight) and not given.is_meta
            return is_float and name in held and given.shape == held[name].shape  # type: ignore[union-attr]

        for (estimate, operands), names in self.groups.items():
            if all(map(is_given, (*operands, *names))):
                device = (state[prefix + names[0]] if held[names[0]].is_meta else held[names[0]]).device
                floats = [state[prefix + name].to(device, held[name].dtype) for name in operands]
                columns = estimate.columns(floats)
                for name in names:
                    state[prefix + name] = state[prefix + name].detach()
                    setattr(state[prefix + name], COLUMNS, columns)
        self._fill_placeholders(model, state, prefix)

    @staticmethod
    def _fill_placeholders(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
        """Gives each one that is loaded its memory, where its values come from. Assigning floats would undo it."""
        for weight in take_inventory({"": model}).values():
            names = [prefix + name for name in weight.names if prefix + name in state]
            if isinstance(weight.tensor, QuantizedWeight) and weight.tensor.is_meta and names:
                given = state[names[0]]
                if isinstance(given, Tensor) and given.shape == weight.tensor.shape and not given.is_meta:
                    with torch.inference_mode(False), torch.no_grad():
                        filled = nn.Parameter(torch.empty_like(weight.tensor, device=given.device).copy_(given), False)
                    state.update(dict.fromkeys((prefix + name for name in weight.names), filled))
                    for slot in weight.slots:
                        slot.fill(filled)

    def install(self, model: nn.Module, always: bool = False) -> None:
        if self.groups or always:
            model.register_load_state_dict_pre_hook(self)

    @staticmethod
    def remove(module: nn.Module) -> None:
        hooks = module._load_state_dict_pre_hooks
        for key in [key for key, wrapped in hooks.items() if isinstance(getattr(wrapped, "hook", None), Reloader)]:
            del hooks[key]
