"""The packed copies of float weights. All graphs share them, and each lives exactly as long as its floats do."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.backend import tripwire
from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight
from qcompile.plan.inventory import view_key
from qcompile.plan.program import pack
from qcompile.quantizers.columns import Estimate
from qcompile.quantizers.rounding import NO_COLUMNS

_next_stamp = itertools.count().__next__


@dataclass(eq=False)
class Watched:
    """One view of a float tensor, and what has been made of it. Copies are refilled where they lie."""

    checksum: Tensor
    stamp: int = field(default_factory=_next_stamp)  # another whenever the values are
    suspect: bool = False
    packed: dict["_Key", tuple[PackedWeight, list[int]]] = field(default_factory=dict)  # with the stamps behind each
    plain: tuple[Tensor, int] | None = None

    def copy_of(self, tensor: Tensor) -> Tensor:
        if self.plain is None or self.plain[1] != self.stamp:
            with torch.inference_mode(False), torch.no_grad():
                copy = self.plain[0] if self.plain else tensor.new_empty_strided(tensor.shape, tensor.stride())
                self.plain = copy.copy_(tensor), self.stamp
        return self.plain[0]


class _Key(NamedTuple):
    format: Format
    transposed: bool
    estimate: Estimate | None
    operands: tuple[weakref.ref[Watched], ...]


@dataclass
class Store:
    copies: dict[int, dict[object, Watched]] = field(default_factory=dict)  # by storage, then by view
    # What binders have looked up. Emptied whenever a tripwire is set again, a storage dies or codes change, since each
    # would let a binder take other values for the ones that it knows.
    bindings: dict[object, list[Tensor]] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)

    def _forget(self, storage: int) -> None:
        self.bindings.clear()
        del self.copies[storage]

    def watch(self, tensor: Tensor) -> Watched:
        """The record of a tensor's present values. The caller arms its tripwire once it has read them."""
        storage = tensor.untyped_storage()
        if storage._cdata not in self.copies:
            tripwire.rehome(tensor)
            storage = tensor.untyped_storage()
            self.copies[storage._cdata] = {}
            weakref.finalize(storage, self._forget, storage._cdata).atexit = False
        views, key = self.copies[storage._cdata], view_key(tensor)
        if views and not tripwire.is_armed(tensor):
            self.bindings.clear()
            for other in views.values():
                other.suspect = True
        if key not in views:
            views[key] = Watched(tripwire.checksum(tensor))
        elif views[key].suspect and not torch.equal(checksum := tripwire.checksum(tensor), views[key].checksum):
            views[key].checksum, views[key].stamp = checksum, _next_stamp()
        views[key].suspect = False
        return views[key]

    def fetch(
        self, weight: Tensor, watched: Watched, fmt: Format, transposed: bool, name: str, estimate: Estimate | None,
        operands: Sequence[tuple[Tensor, Watched]],
    ) -> PackedWeight:  # fmt: skip
        """The packed copy of a weight, as it and the estimate's operands are now."""
        key = _Key(fmt, transposed, estimate, tuple(weakref.ref(each) for _, each in operands))
        stamps = [watched.stamp, *(each.stamp for _, each in operands)]
        watched.packed = {old: made for old, made in watched.packed.items() if all(each() for each in old.operands)}
        packed, made_of = watched.packed.get(key, (None, None))
        if packed is None or made_of != stamps:
            columns = estimate.columns([tensor for tensor, _ in operands]) if estimate else NO_COLUMNS
            fresh = pack(weight, fmt, transposed, name, columns)
            if packed is None:
                packed = fresh
            else:
                self.bindings.clear()
                packed.copy_(fresh)
            watched.packed[key] = packed, stamps
        return packed


STORE = Store()
