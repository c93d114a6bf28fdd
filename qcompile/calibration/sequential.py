"""Quantizes a model's linears in the order in which it runs them, each on the inputs that the quantized model gives it.

Every sample goes through the model twice over, with float weights and with those quantized so far. All stop at the next
linear. Only that linear's moments and the activations at that point are held, whatever the model's structure.
"""

import contextlib
import copy
import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.backend.capture import Call, leaving_no_trace
from qcompile.calibration.stepping import Op, Stepper
from qcompile.formats.packed import PackedWeight
from qcompile.plan.jobs import Job
from qcompile.progress import progress
from qcompile.quantizers import columns
from qcompile.quantizers.feedback import Moments, round_with_feedback

aten = torch.ops.aten
CPU = torch.device("cpu")
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.mv.default, aten.addmv.default}
COPIES = {aten._to_copy.default, aten.clone.default}


class _Walk:
    def __init__(self, jobs: list[Job]) -> None:
        self.done: dict[Job, PackedWeight] = {}  # on the CPU
        self.decoded: dict[Job, Tensor] = {}
        self.owners: weakref.WeakKeyDictionary[Any, dict[int, Job]] = weakref.WeakKeyDictionary()
        for job in jobs:
            self._own(job.floats, job)

    def _own(self, tensor: Tensor, job: Job) -> None:
        self.owners.setdefault(tensor.untyped_storage(), {}).setdefault(int(tensor.storage_offset()), job)

    def _owner(self, tensor: Tensor) -> Job | None:
        views = self.owners.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        return views.get(int(tensor.storage_offset())) if views else None

    def weight_in(self, op: Op) -> tuple[Job, int] | None:
        """The job whose weight an op multiplies or looks up, with its place among the arguments."""
        places = (-1, -2) if op.func in PRODUCTS else (0,) if op.func is aten.embedding.default else ()
        return next(((job, place) for place in places if (job := self._owner(op.args[place]))), None)

    def keep(self, job: Job, packed: PackedWeight) -> None:
        self.done[job] = packed.to(CPU, packed.format.layout)

    def _quantized(self, op: Op, job: Job, place: int) -> Op:
        args, floats = list(op.args), op.args[place]
        if job not in self.decoded:
            self.decoded[job] = self.done[job].to(floats.device, job.format.layout).dequantize(job.floats.dtype)
        args[place] = (self.decoded[job].T if place == -1 else self.decoded[job]).to(floats).expand_as(floats)
        return op._replace(args=tuple(args))

    def advance(self, stepper: Stepper, is_quantized: bool) -> Job | None:
        """Runs a call up to a weight that has no codes yet."""
        while (op := stepper.op) is not None:
            if found := self.weight_in(op):
                if found[0] not in self.done:
                    return found[0]
                op = self._quantized(op, *found) if is_quantized else op
            result = op.run()
            if op.func in COPIES and (job := self._owner(op.args[0])):
                self._own(result, job)
            stepper.answer(result)
        return None

    def rows(self, stepper: Stepper, group: object) -> Tensor | None:
        """The input that a call is about to multiply, if it waits at this group."""
        found = stepper.op and self.weight_in(stepper.op)
        if not found or not stepper.op or found[0].group is not group:
            return None
        job, place = found
        x = stepper.op.args[-2 if place == -1 else -1]
        return (x.mT if place == -2 and x.ndim > 1 else x).reshape(-1, job.format.K)


def _quantize_group(jobs: list[Job], moments: Moments) -> Iterator[tuple[Job, PackedWeight]]:
    if not moments.square.isfinite().all():
        raise ValueError(f"the calibration inputs give NaN or infinite values at {jobs[0].name}")
    for scaled, mixed in ((False, False), (True, False), (True, True)):
        if alike := [job for job in jobs if (job.format.column_scaled, job.format.mixed) == (scaled, mixed)]:
            chosen = columns.from_inputs([job.matrix for job in jobs], moments.sizes(), scaled)
            weights = [(job.matrix, job.format) for job in alike]
            yield from zip(alike, round_with_feedback(weights, chosen, moments), strict=True)


def calibrate(model: nn.Module, jobs: list[Job], samples: list[Call]) -> dict[Job, PackedWeight]:
    """Codes for the jobs that the samples reach, held on the CPU. The model is left as it was."""
    walk, groups = _Walk(jobs), defaultdict(list)
    for job in jobs:
        groups[job.group].append(job)
    with contextlib.ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast()):
            stack.enter_context(context)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(leaving_no_trace(model))
        model.eval()

        def start(sample: Call) -> Stepper:
            args, kwargs = copy.deepcopy(sample)
            return stack.enter_context(contextlib.closing(Stepper(functools.partial(model, *args, **kwargs))))

        for table in groups.pop(None, ()):
            walk.keep(table, table.pack())
        pairs = [(start(sample), start(sample)) for sample in samples]
        for _ in progress(range(len(groups)), "calibrating", "layer"):
            waited_at = {walk.advance(pair[i], i == 1) for pair in pairs for i in range(2)}
            walk.decoded.clear()
            if (first := next((job for job in jobs if job in waited_at), None)) is None:
                break
            moments = Moments(first.format.K, first.floats.device)
            for exact, close in ([walk.rows(stepper, first.group) for stepper in pair] for pair in pairs):
                moments.add(close, exact)
            for job, packed in _quantize_group(groups[first.group], moments):
                walk.keep(job, packed)
    return walk.done
