"""Stands between Dynamo and the compiled graph, and on each call swaps the incoming weights for their packed parts.

Weights are inputs and never constants, so one graph serves every instance and every repeated block, with no guard on
their values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcompile.backend import frames, tripwire
from qcompile.backend.store import STORE
from qcompile.formats.format import Format
from qcompile.formats.packed import fingerprint
from qcompile.formats.transforms import input_parts
from qcompile.options import Options
from qcompile.plan.inventory import Weight, take_inventory
from qcompile.quantizers.columns import Estimate

Verdict = tuple[object, ...]


@dataclass(frozen=True)
class Binding:
    position: int  # of the weight among Dynamo's arguments
    format: Format
    transposed: bool
    name: str
    estimate: Estimate | None = None
    operands: tuple[int, ...] = ()  # the estimate's, by position


def verdict(weight: Weight, options: Options) -> Verdict:
    """All that a weight's names and owners, rather than the graph, decide about it."""
    return tuple(
        (options.exclusion(slot.names) is None, options.override(slot.names), slot.left_float is None)
        for slot in weight.slots
    )


@dataclass(eq=False)
class Binder:
    """The compiled graph takes the kept arguments, then the parts of `packed`, then the parts of `floats`."""

    compiled: Callable[..., Any]
    kept: list[int]
    packed: list[Binding]  # weights that `quantize` has packed
    floats: list[Binding]
    options: Options
    verdicts: dict[int, Verdict]  # for each float matrix, by position
    # Vectors that codes depend on, by their place among the kept arguments. The graph gets copies, since its kernels
    # would set off their tripwires on every call.
    copied: list[int]
    merged: list[list[Binding]]  # packed weights that one kernel reads with one set of column scales

    def __post_init__(self) -> None:
        self.token = object()  # keys the store's bindings without keeping the compiled graph alive
        pairs = ((first, other) for first, *others in self.merged for other in others)
        self.shared = [(first, other, name) for first, other in pairs for name in input_parts(first.format)]
        self.armed = sorted({position for each in self.floats for position in (each.position, *each.operands)})
        self.watched = sorted({*self.armed, *self.verdicts})

    def __call__(self, *args: Any) -> Any:
        inputs = [args[position] for position in self.kept]
        for binding in self.packed:
            inputs += args[binding.position].tensors
        for first, second, name in self.shared:
            if fingerprint(getattr(args[first.position], name)) != fingerprint(getattr(args[second.position], name)):
                raise RuntimeError(
                    f"qcompile merged {first.name} and {second.name} into one kernel, but their column scales or "
                    "other input transforms now differ: they come from different quantized models. Call "
                    "torch.compiler.reset() and compile again, and they will run apart."
                )
        try:
            if self.watched:
                tensors = self._tensors(args)
                for place, copy in zip(self.copied, tensors, strict=False):
                    inputs[place] = copy
                inputs += tensors[len(self.copied) :]
            return self.compiled(*inputs)
        except torch.OutOfMemoryError as error:
            if not self.floats:
                raise
            raise torch.OutOfMemoryError(
                f"{error}\nThe qcompile backend holds a float model's weights and their codes together. "
                "Call qcompile.quantize(model, example) first: it frees the floats, one weight at a time."
            ) from error

    def _tensors(self, args: Sequence[Any]) -> list[Tensor]:
        """The copies, and then the parts."""
        tensors = STORE.bindings.get(self._key(args))
        if tensors is not None and all(tripwire.is_armed(args[position]) for position in self.armed):
            return tensors
        self._check_verdicts(args)
        with STORE.lock:
            watched = {position: STORE.watch(args[position]) for position in self.armed}
            tensors = [watched[self.kept[place]].copy_of(args[self.kept[place]]) for place in self.copied]
            for each in self.floats:
                operands = [(args[position], watched[position]) for position in each.operands]
                job = each.format, each.transposed, each.name, each.estimate, operands
                tensors += STORE.fetch(args[each.position], watched[each.position], *job).tensors
            for position in self.armed:
                tripwire.arm(args[position])
            STORE.bindings[self._key(args)] = tensors
        return tensors

    def _key(self, args: Sequence[Any]) -> tuple[object, ...]:
        weights = [args[position] for position in self.watched]
        return self.token, *[(w.untyped_storage()._cdata, w.storage_offset(), w.stride()) for w in weights]

    def _check_verdicts(self, args: Sequence[Any]) -> None:
        """After a graph break, blocks share one graph, though the patterns may tell them apart."""
        model = frames.called_model() if self.verdicts else None
        inventory = take_inventory({"": model}) if model is not None else {}
        for position, compiled_for in self.verdicts.items():
            weight = inventory.get(id(args[position]))
            if weight and set(verdict(weight, self.options)) != set(compiled_for):
                raise ValueError(
                    f"qcompile cannot treat {weight.names[0]} as the options ask: it shares a compiled graph with a "
                    "weight that they treat differently, as repeated blocks do after a graph break. "
                    "Pass the options to qcompile.quantize(model, example) instead, then compile."
                )
