"""Recognizes an RMS norm or a layer norm over the last axis, by the node that gives its result.

    core * gain + shift          both optional; `gain` may be `1 + weight`
    core:  rms_norm(x), layer_norm(x), h * rsqrt(v + eps), h * (v + eps) ** -0.5, h / sqrt(v + eps)
    h, v:  x and mean(x ** 2), or x - mean(x) and mean(h ** 2) or var(x)

Casts to float32 and back may stand anywhere.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from qcompile.passes.matching import either_order, first, is_cast, is_last_axis, is_number, is_tensor, uncast
from qcompile.plan.program import arguments, aten, same_shape, value
from qcompile.plan.views import packet


@dataclass(frozen=True)
class FoundNorm:
    x: Node  # maybe a cast of the true input
    kind: str
    eps: Any  # a number; or a node or None, where it is dynamic or left to torch
    gain: Node | None = None
    shift: Node | None = None
    plus_one: bool = False

    @property
    def vectors(self) -> list[Node]:
        return [vector for vector in (self.gain, self.shift) if vector]

    @property
    def settings(self) -> dict[str, Any]:
        """As an op's keyword arguments."""
        given = {"gain": self.gain, "shift": self.shift, "plus_one": self.plus_one}
        return {"norm": self.kind, "eps": float(self.eps)} | {key: item for key, item in given.items() if item}


def _mean_of(node: Any, dtype: torch.dtype) -> Node | None:
    node = uncast(node, dtype)
    given = arguments(node) if packet(node) is aten.mean else {}
    over_rows = given.get("keepdim") and given["dtype"] is None and is_last_axis(node, given["dim"])
    return uncast(first(node), dtype) if over_rows else None


def _base(node: Any, exponent: float, dtype: torch.dtype) -> Node | None:
    """What a node is this power of."""
    node, named = uncast(node, dtype), {2: aten.square, 0.5: aten.sqrt, -0.5: aten.rsqrt}
    op = packet(node)
    is_power = op is named[exponent] or (op is aten.pow and node.args[1] == exponent)
    is_product = exponent == 2 and op is aten.mul and uncast(node.args[0], dtype) is uncast(node.args[1], dtype)
    return uncast(first(node), dtype) if is_power or is_product else None


def _centered(h: Node, dtype: torch.dtype) -> Node | None:
    """The `x` of `x - mean(x)`."""
    h = uncast(h, dtype)
    is_centered = either_order(h, aten.sub) and _mean_of(h.args[1], dtype) is uncast(first(h), dtype)
    return first(h) if is_centered else None


def _is_variance(node: Any, x: Node, dtype: torch.dtype) -> bool:
    if packet(node) is not aten.var or uncast(first(node), dtype) is not uncast(x, dtype):
        return False
    given = arguments(node)
    is_biased = given.get("correction") == 0 or given.get("unbiased") is False
    return bool(is_biased and given.get("keepdim") and is_last_axis(node, given["dim"]))


def _cores(node: Node, dtype: torch.dtype) -> Iterator[FoundNorm]:
    if packet(node) in (aten.rms_norm, aten.layer_norm):
        given = arguments(node)
        if len(given["normalized_shape"]) == 1:
            kind = "rms" if packet(node) is aten.rms_norm else "layer"
            yield FoundNorm(first(node), kind, given["eps"], given["weight"], given.get("bias"))
    quotients = [(h, _base(factor, -0.5, dtype)) for h, factor in either_order(node, aten.mul)]
    if node.target is aten.div.Tensor:
        quotients.append((first(node), _base(node.args[1], 0.5, dtype)))
    for h, total in quotients:
        for spread, eps in either_order(total, aten.add):
            if is_tensor(eps) or not is_tensor(h):
                continue
            x, squared = _centered(h, dtype), _base(_mean_of(spread, dtype), 2, dtype)
            if x and (_is_variance(spread, x, dtype) or (squared and _is_same_centering(squared, x, dtype))):
                yield FoundNorm(x, "layer", eps)
            elif squared is uncast(h, dtype):
                yield FoundNorm(h, "rms", eps)


def _is_same_centering(h: Node, x: Node, dtype: torch.dtype) -> bool:
    return uncast(_centered(h, dtype), dtype) is uncast(x, dtype)


def _vector(node: Any, result: Node) -> Node | None:
    """A node with one value for each of the result's columns, before any widening."""
    if not is_tensor(node) or not same_shape(value(node).shape, value(result).shape[-1:]):
        return None
    widens = value(node).dtype == torch.float32 and any(is_cast(node, half) for half in (torch.half, torch.bfloat16))
    return first(node) if widens else node


def _scaled(node: Node, dtype: torch.dtype) -> Iterator[FoundNorm]:
    yield from _cores(node, dtype)
    for core, factor in either_order(node, aten.mul):
        if is_tensor(core) and (gain := _vector(factor, core)):
            weights = [
                _vector(weight, core) for weight, one in either_order(gain, aten.add) if is_number(one) and one == 1
            ]
            for found in _cores(uncast(core, dtype), dtype):
                if found.gain is None and found.shift is None:
                    yield replace(found, gain=weights[0] if weights else gain, plus_one=bool(weights))


def find_any_norm(result: Node) -> FoundNorm | None:
    dtype = value(result).dtype
    node = uncast(result, dtype)
    for scaled, term in either_order(node, aten.add):
        if is_tensor(scaled) and (shift := _vector(term, scaled)):
            for found in _scaled(uncast(scaled, dtype), dtype):
                if found.shift is None:
                    return replace(found, shift=shift)
    return next(_scaled(node, dtype), None)


def find_norm(result: Node) -> FoundNorm | None:
    """One whose eps is a constant, as a kernel needs."""
    found = find_any_norm(result)
    return found if found and is_number(found.eps) else None
