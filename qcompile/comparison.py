"""How far two modules' outputs differ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from qcompile.backend.capture import calls


class Comparison(NamedTuple):
    """Over every float output. An output that is not finite where the reference's is makes both errors infinite."""

    relative_error: float  # the largest |candidate - reference| / |reference| of any output, in the Euclidean norm
    max_error: float  # the largest difference of any one value
    top1_agreement: float  # the share of the first output's rows whose largest entry is the same one


def float_outputs(output: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def compare_outputs(reference: object, candidate: object) -> Comparison:
    expected, found = float_outputs(reference), float_outputs(candidate)
    shapes = [[tuple(tensor.shape) for tensor in side] for side in (expected, found)]
    if shapes[0] != shapes[1] or not expected:
        raise ValueError(f"expected float outputs of the same shapes; found {shapes[0]} and {shapes[1]}")
    relative = largest = 0.0
    for exact, close in zip(expected, found, strict=True):
        exact, close = exact.detach().double(), close.detach().to(exact.device, torch.float64)
        same = (exact == close) | (exact.isnan() & close.isnan())
        gap = (close - exact).masked_fill(same, 0).abs().nan_to_num(torch.inf, torch.inf)
        if gap.any():
            relative = max(relative, float(gap.norm() / exact.nan_to_num(0, 0, 0).norm()))
            largest = max(largest, float(gap.max()))
    exact, close = expected[0], found[0].to(expected[0].device)
    agreement = float((exact.argmax(-1) == close.argmax(-1)).float().mean()) if exact.numel() else 1.0
    return Comparison(relative, largest, agreement)


def compare(reference: Callable[..., Any], candidate: Callable[..., Any], inputs: object) -> Comparison:
    """Calls both on each example, and gives the worst errors and the mean agreement."""
    results = []
    with torch.no_grad():
        for args, kwargs in calls(reference, inputs):  # type: ignore[arg-type]
            results.append(compare_outputs(reference(*args, **kwargs), candidate(*args, **kwargs)))
    relative, largest, agreement = zip(*results, strict=True)
    return Comparison(max(relative), max(largest), sum(agreement) / len(agreement))
