"""What a model's output makes of an error in each linear's, from one backward pass of every sample.

The gradient of a random projection of the output, squared, is what an error costs. For logits, the projection is the
likelihood of sampled tokens, which makes that cost the KL divergence.
"""

import contextlib
import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from qcompile.backend.capture import Call, leaving_no_trace
from qcompile.calibration.owners import PRODUCTS, Owners
from qcompile.calibration.samples import draw
from qcompile.calibration.stepping import Op
from qcompile.comparison import float_outputs
from qcompile.plan.inventory import Inventory, Weight, standing_in, take_inventory
from qcompile.plan.jobs import Job
from qcompile.progress import progress
from qcompile.quantizers.moments import OutputMoments

log = logging.getLogger("qcompile")


def projection(output: Any, seeded: torch.Generator) -> Tensor | None:
    """None if no output has a gradient."""
    first = next((each for each in float_outputs(output) if each.requires_grad), None)
    if first is None:
        return None
    if isinstance(logits := getattr(output, "logits", None), Tensor) and logits.shape[-1] > 1:
        logits = logits.float().flatten(0, -2)
        return F.cross_entropy(logits, draw(logits, seeded)[:, 0], reduction="sum")
    return (first.float() * torch.randn(first.shape, generator=seeded, device="cpu").to(first.device)).sum()


@contextlib.contextmanager
def differentiable(
    model: nn.Module, inventory: Inventory, wanted: Callable[[Weight], bool]
) -> Iterator[dict[Weight, Tensor]]:
    """The model in eval mode, on aliases of its parameters, of which the wanted ones get gradients."""
    with torch.inference_mode(False), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        aliases = {}
        for weight in inventory.values():
            values = weight.tensor.clone() if weight.tensor.is_inference() else weight.tensor
            aliases[weight] = nn.Parameter(values.detach(), requires_grad=wanted(weight))
        slots = {slot: alias for weight, alias in aliases.items() for slot in weight.slots}
        with leaving_no_trace(model), standing_in(inventory, slots):
            model.eval()
            yield {weight: alias for weight, alias in aliases.items() if alias.requires_grad}


class Sensitivity(TorchDispatchMode):
    """A backward pass multiplies each weight by the gradient of its output, and is watched doing so."""

    def __init__(self, model: nn.Module, jobs: list[Job], samples: list[Call]) -> None:
        super().__init__()
        self.rows: list[dict[Job, Tensor]] = []  # for each sample, the gradient's squared size in each row
        self.outputs: dict[Job, OutputMoments] = {}
        self.is_backward = False
        seeded, failures = torch.Generator().manual_seed(0), []

        def is_small(weight: Weight) -> bool:
            return weight.tensor.ndim < 2 and weight.tensor.is_floating_point()

        with differentiable(model, take_inventory({"": model}), is_small) as leaves:
            self.owners = Owners(job for job in jobs if job.group is not None)
            for sample in progress(samples, "measuring sensitivity", "sample"):
                self.rows.append({})
                try:
                    self._watch(model, sample, list(leaves.values()), seeded)
                except RuntimeError as error:  # If the sample is at fault, calibration will say so.
                    failures.append(str(error))
        if failures:
            log.warning("%d samples give no gradients, so all their errors count alike: %s", len(failures), failures[0])
        for moments in self.outputs.values():
            moments.square = moments.square.cpu()

    def _watch(self, model: nn.Module, sample: Call, leaves: list[Tensor], seeded: torch.Generator) -> None:
        args, kwargs = copy.deepcopy(sample)
        leaves += [
            x.requires_grad_() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.is_floating_point()
        ]
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # which the model may edit
        with self:
            self.is_backward = False
            if (loss := projection(model(*args, **kwargs), seeded)) is not None:
                self.is_backward = True
                torch.autograd.grad(loss, leaves, allow_unused=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, result = Op(func, args, kwargs or {}), func(*args, **kwargs or {})
        self.owners.follow(op, result)
        if self.is_backward and func in PRODUCTS and (found := self.owners.find(op)):
            job, gradient = found.job, found.rows(op).float().nan_to_num(0, 0, 0)
            self.rows[-1][job] = gradient.square().sum(1)  # The first use is seen last.
            if job.couples_rows and gradient.shape[1] == job.format.N:
                if job not in self.outputs:
                    self.outputs[job] = OutputMoments(job.format.N, gradient.device)
                self.outputs[job].add(gradient)
        return result

    def emphasis(self, jobs: list[Job]) -> list[Tensor | None]:
        """For each sample, the weight of each row of the input that these jobs share. The middle row's is 1."""
        by_sample: list[defaultdict[int, Any]] = [defaultdict(float) for _ in self.rows]
        for squares, seen in zip(by_sample, self.rows, strict=True):
            for each in (seen[job] for job in jobs if job in seen):
                squares[len(each)] += each
        sizes = [next(iter(squares.values())).sqrt() if len(squares) == 1 else None for squares in by_sample]
        every = torch.cat([each[each > 0] for each in sizes if each is not None] or [torch.empty(0)])
        if not len(every):
            return [None] * len(sizes)
        return [None if each is None else (each / every.median()).clamp(0.01, 100) for each in sizes]
