"""Quantizes a model's linears in the order in which it runs them, each on the inputs that the quantized model gives it.

A backward pass tells which errors matter. Then every sample goes through the model twice over, with float weights and
with those quantized so far. All stop at the next linear. Only that linear's input moments and the activations at that
point are held, whatever the model's structure.
"""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from qcompile.backend.capture import Call, leaving_no_trace
from qcompile.calibration.gradients import Sensitivity
from qcompile.calibration.owners import Owners
from qcompile.calibration.stepping import Op, Stepper
from qcompile.formats.packed import PackedWeight
from qcompile.plan.jobs import Job
from qcompile.progress import progress
from qcompile.quantizers import columns
from qcompile.quantizers.feedback import round_with_feedback
from qcompile.quantizers.moments import Moments, OutputMoments

CPU = torch.device("cpu")


class _Walk:
    def __init__(self, jobs: list[Job]) -> None:
        self.done: dict[Job, PackedWeight] = {}  # on the CPU
        self.decoded: dict[Job, Tensor] = {}
        self.owners = Owners(jobs)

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
            if found := self.owners.find(op):
                if found.job not in self.done:
                    return found.job
                op = self._quantized(op, *found) if is_quantized else op
            result = op.run()
            self.owners.follow(op, result)
            stepper.answer(result)
        return None

    def rows(self, stepper: Stepper, group: object) -> Tensor | None:
        """The input that a call is about to multiply, if it waits at this group."""
        found = stepper.op and self.owners.find(stepper.op)
        if not stepper.op or not found or found.job.group is not group:
            return None
        x = found.rows(stepper.op)
        return x if x.shape[1] == found.job.format.K else None  # in which case the op itself will raise


def _quantize_group(
    jobs: list[Job], moments: Moments, outputs: dict[Job, OutputMoments]
) -> Iterator[tuple[Job, PackedWeight]]:
    if not moments.square.isfinite().all():
        raise ValueError(f"the calibration inputs give NaN or infinite values at {jobs[0].name}")
    by_coding = defaultdict(list)
    for job in jobs:
        by_coding[replace(job.format, N=1, output_rotation=0)].append(job)
    for coding, alike in by_coding.items():
        chosen = columns.from_inputs([job.matrix for job in jobs], moments.sizes(), coding.column_scaled)
        weights = [(job.matrix, job.format, outputs.pop(job, None)) for job in alike]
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

        sensitivity = Sensitivity(model, jobs, samples)
        for table in groups.pop(None, ()):
            walk.keep(table, table.pack())
        pairs = [(start(sample), start(sample)) for sample in samples]
        for _ in progress(range(len(groups)), "calibrating", "layer"):
            waited_at = {walk.advance(pair[i], i == 1) for pair in pairs for i in range(2)}
            walk.decoded.clear()
            if (first := next((job for job in jobs if job in waited_at), None)) is None:
                break
            moments = Moments(first.format.K, first.floats.device)
            for pair, emphasis in zip(pairs, sensitivity.emphasis(groups[first.group]), strict=True):
                moments.add(walk.rows(pair[1], first.group), walk.rows(pair[0], first.group), emphasis)
            for job, packed in _quantize_group(groups[first.group], moments, sensitivity.outputs):
                walk.keep(job, packed)
    return walk.done
