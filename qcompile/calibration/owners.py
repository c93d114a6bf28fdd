"""Tells which weight an ATen op multiplies, by its memory, however the model spells the product."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcompile.calibration.stepping import Op
from qcompile.plan.jobs import Job

aten = torch.ops.aten
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.mv.default, aten.addmv.default}
COPIES = {aten._to_copy.default, aten.clone.default}


class Found(NamedTuple):
    job: Job
    place: int  # of its weight among the op's arguments

    def rows(self, op: Op) -> Tensor:
        """The product's other operand, with the summed axis last."""
        x = op.args[-2 if self.place == -1 else -1]
        x = x.mT if self.place == -2 and x.ndim > 1 else x
        return x.reshape(-1, x.shape[-1])


class Owners:
    def __init__(self, jobs: Iterable[Job]) -> None:
        self.views: weakref.WeakKeyDictionary[Any, dict[int, Job]] = weakref.WeakKeyDictionary()
        for job in jobs:
            self._own(job.floats, job)

    def _own(self, tensor: Tensor, job: Job) -> None:
        self.views.setdefault(tensor.untyped_storage(), {}).setdefault(int(tensor.storage_offset()), job)

    def _owner(self, tensor: Tensor) -> Job | None:
        views = self.views.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        return views.get(int(tensor.storage_offset())) if views else None

    def find(self, op: Op) -> Found | None:
        """The weight that an op multiplies or looks up."""
        places = (-1, -2) if op.func in PRODUCTS else (0,) if op.func is aten.embedding.default else ()
        return next((Found(job, place) for place in places if (job := self._owner(op.args[place]))), None)

    def follow(self, op: Op, result: Any) -> None:
        """A cast or a clone of a weight still counts as that weight."""
        if op.func in COPIES and (job := self._owner(op.args[0])):
            self._own(result, job)
