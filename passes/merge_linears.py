"""Makes one op of the linears that read one input. Each weight keeps its own parts, so nothing is copied.

qcompile.linear(x, Q), qcompile.linear(x, K), qcompile.linear(x, V)  ->  qcompile.fused_linear(x, [Q, K, V])
"""

from collections import defaultdict
from dataclasses import replace

from torch.fx import Node

from qcompile import ops
from qcompile.formats.transforms import input_parts
from qcompile.kernels.fusion import COLUMNS_DIFFER
from qcompile.passes.linears import Linears, decide, find_linears, rebuild
from qcompile.passes.matching import first, obstacle
from qcompile.plan.program import Program

KIND = "shared input"
MOST = 4  # each output lives from the first linear on, and each weight is a set of the kernel's arguments


def _together(members: list[Linears]) -> Linears:
    return replace(
        members[0],
        x=first(members[0].node),
        weights=[member.weights[0] for member in members],
        biases=[bias for member in members for bias in member.biases],
        outputs=[member.node for member in members],
    )


def _refusal(program: Program, members: list[Linears]) -> str | None:
    merged = _together(members)
    if 0 < len(merged.biases) < len(members):
        return "only some have a bias"
    if any(bias > merged.node for bias in merged.biases):
        return "a bias is computed after the first linear"
    recipes = program.recipes_by_codes()
    scaled = [parts[0] for fmt, parts in merged.weights if input_parts(fmt)]
    agree = len({recipes[codes].columns_key if codes in recipes else codes for codes in scaled}) <= 1
    return obstacle(merged.outputs) or merged.fault or (None if agree else COLUMNS_DIFFER)


def merge_linears(program: Program) -> None:
    readers: defaultdict[Node, list[Linears]] = defaultdict(list)
    for linear in find_linears(program):
        if linear.node.target is ops.linear:
            readers[linear.x].append(linear)
    for linears in readers.values():
        groups: list[list[Linears]] = []
        for linear in linears:
            open_groups = [group for group in groups if len(group) < MOST]
            if group := next((group for group in open_groups if not _refusal(program, [*group, linear])), None):
                group.append(linear)
                continue
            if open_groups:
                refused = [*open_groups[-1], linear]
                decide(program, KIND, _together(refused), _refusal(program, refused))
            groups.append([linear])
        for merged in (_together(group) for group in groups if len(group) > 1):
            decide(program, KIND, merged, None)
            rebuild(program, merged, merged.node, merged.outputs)
