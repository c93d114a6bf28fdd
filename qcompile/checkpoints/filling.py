"""Matches a checkpoint's tensors to a model's parameters and buffers. The model changes only once all are read."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qcompile.checkpoints import experts, native, skeleton
from qcompile.checkpoints.files import CheckpointError, Entry, blaming
from qcompile.checkpoints.readers import read_layer
from qcompile.checkpoints.readers.layer import Settings, StoredLayer
from qcompile.checkpoints.sources import Checkpoint
from qcompile.formats.format import FLOAT_DTYPES, dtype_name
from qcompile.formats.packed import PackedWeight
from qcompile.plan.inventory import Inventory, Slot, Weight
from qcompile.progress import progress
from qcompile.weight import QuantizedWeight

log = logging.getLogger("qcompile")
OLD_BUFFERS = (r"\.(attn\.bias|masked_bias|inv_freq|position_ids)$",)  # which transformers once saved
STORED_AS_FLOATS = "the checkpoint stores it as floats"


def _ignore_zero_bias(layer: StoredLayer) -> None:
    """auto-gptq writes one for every layer."""
    if "bias" in layer and not layer.peek("bias").any():
        layer.ignore("bias")


@dataclass
class Filling:
    model: nn.Module
    inventory: Inventory
    source: Checkpoint
    device_of: Callable[[Tensor], torch.device]
    dtype: torch.dtype | None  # for every float tensor; None leaves each as the model has it
    as_saved: bool  # or else as our own file has it
    parameters: dict[Slot, nn.Parameter] = field(default_factory=dict)
    buffers: list[tuple[nn.Module, str, Tensor]] = field(default_factory=list)
    left: dict[Slot, str] = field(default_factory=dict)
    by_name: dict[str, nn.Parameter] = field(default_factory=dict)  # so that what was saved as one is one again
    taken: set[str] = field(default_factory=set)

    def _name(self, slot: Slot) -> str | None:
        ties = self.source.manifest.get("ties", {})
        return next((found for name in slot.names if (found := str(ties.get(name, name))) in self.source.tensors), None)

    def _missing(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self.source.name}, {name}: it is missing")

    def checked(self, entry: Entry, like: Tensor) -> Tensor:
        """Where it lies, which may be its file."""
        tensor, floats = entry.read(), (*FLOAT_DTYPES, torch.float64)
        if isinstance(tensor, QuantizedWeight):
            raise CheckpointError(f"{entry}: it is quantized already; pass such a state dict to load_state_dict")
        if tensor.shape != like.shape or (
            tensor.dtype != like.dtype and not (tensor.dtype in floats and like.dtype in floats)
        ):
            found = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
            raise CheckpointError(f"{entry}: expected {dtype_name(like.dtype)} {list(like.shape)}, found {found}")
        return tensor

    def plain(self, name: str, like: Tensor, copy: bool = True) -> Tensor:
        self.taken.add(name)
        tensor = self.checked(self.source.tensors[name], like)
        dtype = self.dtype or (tensor.dtype if self.as_saved else like.dtype)
        return tensor.to(self.device_of(like), dtype if like.dtype in FLOAT_DTYPES else like.dtype, copy=copy)

    def stored_names(self, weight: Weight) -> dict[Slot, str]:
        """A tied weight is mostly stored once. Where its copies differ, they are untied."""
        names = {slot: self._name(slot) for slot in weight.slots}
        first = next(filter(None, names.values()), None)
        if first is None:
            raise self._missing(weight.names[0])

        def is_own(name: str | None) -> bool:
            pair = (self.checked(self.source.tensors[each], weight.tensor) for each in (first, name) if each)
            return name not in (None, first) and (bool(self.source.manifest) or not torch.equal(*pair))

        self.taken |= set(filter(None, names.values()))
        return {slot: name if name and is_own(name) else first for slot, name in names.items()}

    def _foreign_stack(self, name: str, like: Tensor, settings: Settings) -> QuantizedWeight | None:
        def read(layer: StoredLayer) -> PackedWeight | None:
            _ignore_zero_bias(layer)
            return read_layer(layer, settings)

        whole = StoredLayer(
            self.source.tensors, "", like.shape[1], like.shape[2], self.device_of(like), taken=self.taken
        )
        if (packed := experts.read_stack(whole, self.source.pieces[name], read)) is None:
            experts.join_floats(self.source.tensors, name, self.source.pieces[name])
            return None
        return QuantizedWeight(packed, self.dtype or like.dtype)

    def _foreign(self, slot: Slot, like: Tensor) -> QuantizedWeight | None:
        if self.source.settings and slot.names[0] in self.source.pieces:
            return self._foreign_stack(slot.names[0], like, self.source.settings)
        if not self.source.settings or like.ndim != 2 or slot.attribute != "weight":
            return None
        transposed, prefix = hasattr(slot.module, "nf"), slot.names[0].removesuffix("weight")  # transformers' Conv1D
        N, K = like.shape[::-1] if transposed else like.shape
        parent = self.model.get_submodule(prefix[:-1].rpartition(".")[0])
        layer = StoredLayer(self.source.tensors, prefix, N, K, self.device_of(like), slot.module, parent, self.taken)
        if (packed := read_layer(layer, self.source.settings)) is None:
            return None
        if getattr(slot.module, "bias", None) is None:
            _ignore_zero_bias(layer)
        return QuantizedWeight(packed, self.dtype or like.dtype, transposed)

    def _stored(self, name: str, like: Tensor) -> Tensor:
        if name not in self.source.manifest.get("weights", {}):
            return self.plain(name, like)
        layer = StoredLayer(self.source.tensors, name, 0, 0, self.device_of(like), taken=self.taken)
        dtype = None if self.as_saved else self.dtype or like.dtype
        return native.read_weight(layer, self.source.manifest["weights"][name], list(like.shape), dtype)

    def read_weight(self, weight: Weight) -> None:
        def parameter(tensor: Tensor) -> nn.Parameter:
            return nn.Parameter(tensor, weight.tensor.requires_grad and not isinstance(tensor, QuantizedWeight))

        foreign = {
            slot: parameter(found) for slot in weight.slots if (found := self._foreign(slot, weight.tensor)) is not None
        }
        others = Weight(weight.tensor, tuple(slot for slot in weight.slots if slot not in foreign))
        self.parameters |= foreign
        if foreign and not any(map(self._name, others.slots)):
            self.parameters |= dict.fromkeys(others.slots, next(iter(foreign.values())))
            return
        for slot, name in self.stored_names(others).items():
            if name not in self.by_name:
                self.by_name[name] = parameter(self._stored(name, weight.tensor))
            self.parameters[slot] = self.by_name[name]
            reason = self.source.manifest["left_float"].get(slot.names[0]) if self.source.manifest else None
            if reason or (self.source.settings and weight.tensor.ndim > 1):
                self.left[slot] = str(reason or STORED_AS_FLOATS)

    def read_buffers(self) -> None:
        read: dict[str, Tensor] = {}
        for path, module in self.model.named_modules():
            held = dict(module.named_buffers(recurse=False, remove_duplicate=False))
            found = (
                skeleton.computed_buffers(self.model, path, self.device_of(next(iter(held.values())))) if held else {}
            )
            for attribute, like in held.items():
                wanted = Slot((f"{path}.{attribute}".lstrip("."),))
                self.taken.add(wanted.names[0])
                if attribute not in found:
                    if (name := self._name(wanted)) is None:
                        raise self._missing(wanted.names[0])
                    if name not in read:
                        read[name] = self.plain(name, like)
                    found[attribute] = read[name]
            self.buffers += [(module, attribute, buffer) for attribute, buffer in found.items()]

    def read_all(self) -> None:
        with blaming(self.source.name):
            for weight in progress(self.inventory.values(), "loading", "weight"):
                self.read_weight(weight)
            self.read_buffers()

    def check_leftovers(self) -> None:
        """A stray tensor inside a quantized model may change what a layer means. Float files often have spare heads."""
        known = [*OLD_BUFFERS, *(getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        left = [
            name
            for name in sorted(self.source.tensors.keys() - self.taken)
            if not any(re.search(each, name) for each in known)
        ]
        for name in left:
            is_inside = "." not in name or hasattr(self.model, name.partition(".")[0])
            if self.source.manifest or (self.source.settings and is_inside):
                raise CheckpointError(f"{self.source.tensors[name]}: the model has no place for it")
        if left:
            log.warning("%s: the model has no place for %d tensors, such as %s", self.source.name, len(left), left[0])

    def apply(self) -> None:
        self.check_leftovers()
        for slot, parameter in self.parameters.items():
            slot.fill(parameter)
            slot.leave_float(self.left.get(slot))
        for module, attribute, buffer in self.buffers:
            module._buffers[attribute] = buffer

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Applies it, and undoes that if what follows fails."""
        marks = {slot: slot.left_float for slot in self.parameters}
        buffers = [(module, attribute, getattr(module, attribute)) for module, attribute, _ in self.buffers]
        self.apply()
        self.parameters, self.by_name = {}, {}  # so that floats can be freed as they are quantized
        try:
            yield
        except BaseException:
            self.parameters = {slot: weight.tensor for weight in self.inventory.values() for slot in weight.slots}
            self.buffers, self.left = buffers, {slot: mark for slot, mark in marks.items() if mark}
            self.apply()
            raise
