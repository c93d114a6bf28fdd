"""The packed copies of float weights. All graphs share them, and each lives exactly as long as its floats do."""

import threading
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qcompile.backend import tripwire
from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight
from qcompile.plan.inventory import view_key
from qcompile.plan.program import pack


@dataclass
class _Copy:
    packed: PackedWeight
    checksum: Tensor
    suspect: bool = False


@dataclass
class Store:
    copies: dict[int, dict[object, _Copy]] = field(default_factory=dict)  # by storage, then by view and recipe
    # What binders have looked up. Emptied whenever a tripwire is set again or a storage dies, since either would let
    # a binder take changed floats for the ones that it knows.
    bindings: dict[object, list[Tensor]] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)

    def _forget(self, storage: int) -> None:
        self.bindings.clear()
        del self.copies[storage]

    def fetch(self, weight: Tensor, fmt: Format, transposed: bool, name: str) -> PackedWeight:
        """The packed copy of a weight's present values."""
        storage = weight.untyped_storage()
        if storage._cdata not in self.copies:
            tripwire.rehome(weight)
            storage = weight.untyped_storage()
            self.copies[storage._cdata] = {}
            weakref.finalize(storage, self._forget, storage._cdata).atexit = False
        copies = self.copies[storage._cdata]
        if copies and not tripwire.is_armed(weight):
            self.bindings.clear()
            for other in copies.values():
                other.suspect = True
        key = view_key(weight), fmt, transposed
        if key not in copies:
            copies[key] = _Copy(pack(weight, fmt, transposed, name), tripwire.checksum(weight))
        copy = copies[key]
        if copy.suspect and not torch.equal(checksum := tripwire.checksum(weight), copy.checksum):
            copy.packed.copy_(pack(weight, fmt, transposed, name))
            copy.checksum = checksum
        copy.suspect = False
        tripwire.arm(weight)
        return copy.packed


STORE = Store()
