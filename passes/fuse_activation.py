"""Takes an activation, and a gate, into the kernel of the linears before it.

    silu(y)                                                  ->  qcompile.fused_linear(..., activation="silu")
    silu(y0) * y1, of two merged linears or of one's halves  ->  qcompile.fused_linear(..., activation="silu", gate=0)

An activation may be spelled out, as GELU often is. The ops that may spell it are smooth on either side of zero, so
agreeing with a known activation at many points on both sides means being that activation.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from qcompile.kernels.fusion import ACTIVATIONS
from qcompile.passes.linears import Linears, decide, find_linears, rebuild
from qcompile.passes.matching import Piece, between, either_order, first, is_cast, obstacle, piece
from qcompile.plan.program import Program, aten, value
from qcompile.plan.views import packet

SMOOTH = {aten.add, aten.mul, aten.neg, aten.pow, aten.square, aten.tanh, aten.erf, aten.sigmoid, aten.gelu, aten.silu}
IN_PLACE = {aten.relu_, aten.silu_}


class Activation(NamedTuple):
    name: str
    result: Node


def _is_spelling(node: Node, y: Node) -> bool:
    op = packet(node)
    if op is aten.relu or op in IN_PLACE:
        return first(node) is y
    return op in SMOOTH or node.target is aten.div.Tensor or is_cast(node, value(y).dtype)


def _activation(y: Node) -> Activation | None:
    """The furthest function of `y` alone that is a known activation."""
    half = torch.cat([torch.linspace(0.01, 8, 48, device="cpu"), torch.logspace(1, 3, 5, device="cpu")]).double()
    probe = torch.cat([-half, half])
    values: dict[Node, Any] = {y: probe.clone()}
    while ready := [
        user
        for node in values
        for user in node.users
        if user not in values and _is_spelling(user, y) and all(source in values for source in user.all_input_nodes)
    ]:
        node = min(ready)
        given, named = map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = given[0] if is_cast(node, value(y).dtype) else node.target(*given, **named)  # type: ignore[operator]
    for node in sorted(values.keys() - {y}, reverse=True):
        for name, function in ACTIVATIONS.items():
            if value(node).dtype == value(y).dtype and torch.allclose(values[node], function(probe), 1e-6, 1e-6):
                return Activation(name, node)
    return None


def _halves(linears: Linears) -> list[Node]:
    y, N = linears.outputs[0], linears.weights[0][0].N
    if len(linears.outputs) > 1:
        return linears.outputs if [fmt.N for fmt, _ in linears.weights] == [N, N] else []
    pieces = {piece(node): node for user in y.users for node in (user, *user.users)}
    halves = [Piece(y, 0, N // 2), Piece(y, N // 2, N)]
    return [pieces[half] for half in halves] if N % 2 == 0 and all(half in pieces for half in halves) else []


def _matches(linears: Linears) -> Iterator[tuple[str, Node, dict[str, object]]]:
    """The kind of fusion, the node that it would replace, and its settings."""
    halves = _halves(linears)
    for gate, half in enumerate(halves):
        if found := _activation(half):
            for product in found.result.users:
                if (found.result, halves[1 - gate]) in either_order(product, aten.mul):
                    yield "gate", product, {"activation": found.name, "gate": gate}
    if len(linears.outputs) == 1 and (found := _activation(linears.outputs[0])):
        yield "activation", found.result, {"activation": found.name}


def fuse_activation(program: Program) -> None:
    for linears in find_linears(program):
        if linears.has_epilogue or not (match := next(_matches(linears), None)):
            continue
        kind, result, settings = match
        inner = between([result], [linears.node]) | {linears.node}
        shared = any(user not in inner for node in inner - {result} for user in node.users)
        if decide(program, kind, linears, "a value before it has a second reader" if shared else obstacle(inner)):
            rebuild(program, replace(linears, settings=linears.settings | settings), result, [result], inner)
