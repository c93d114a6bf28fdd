"""The rules that an execution plan must pass before anything runs. Each yields a sentence for every breach."""

from collections.abc import Iterator
from dataclasses import fields

import networkx as nx

from qcompile.formats.format import Format
from qcompile.formats.packed import part_faults, part_specs, resident_layout
from qcompile.kernels.fusion import COLUMNS_DIFFER, fusion_fault
from qcompile.plan.execution import ExecutionPlan, Operand, Part, PlannedOp, PlannedWeight

NEED_A_WEIGHT = {f"qcompile.{op}" for op in ("linear", "fused_linear", "stacked_linear", "embedding", "dequantize")}


class InvalidExecutionPlan(RuntimeError):
    """An op is paired with a weight that it cannot execute, or the plan cannot be ordered."""


def _pairs(plan: ExecutionPlan) -> Iterator[tuple[str, PlannedOp, Operand, PlannedWeight]]:
    """Each op's operands with their weights, and the words that name the two."""
    weights = plan.weights
    for name, op in plan.ops.items():
        for operand in op.operands:
            first = operand.parts[0] if operand.parts else None
            if first and first.weight in weights:
                yield f"node {name} ({op.kind}), {first.weight}", op, operand, weights[first.weight]


def ops_have_weights(plan: ExecutionPlan) -> Iterator[str]:
    weights = plan.weights
    for name, op in plan.ops.items():
        missing = any(
            not operand.parts or any(part is None or part.weight not in weights for part in operand.parts)
            for operand in op.operands
        )
        if missing or (op.kind in NEED_A_WEIGHT and not op.operands):
            yield f"node {name} ({op.kind}): expected a packed weight, found none"


def weights_have_ops(plan: ExecutionPlan) -> Iterator[str]:
    for name in plan.weights:
        if not plan.out_degree(name):
            yield f"{name}: expected an op that reads it, found none"


def formats_agree(plan: ExecutionPlan) -> Iterator[str]:
    for where, op, operand, weight in _pairs(plan):
        wanted, found = operand.format, weight.format
        if wanted != found:
            differing = [field.name for field in fields(Format) if vars(wanted)[field.name] != vars(found)[field.name]]
            expected, given = (", ".join(f"{key}={vars(fmt)[key]}" for key in differing) for fmt in (wanted, found))
            yield f"{where}: expected the format {wanted.label} ({expected}), found {found.label} ({given})"
        elif op.device and found.layout not in ("canonical", resident_layout(op.device)):
            yield f"{where}: expected the {resident_layout(op.device)} layout on {op.device}, found {found.layout}"


def tables_keep_their_rows_apart(plan: ExecutionPlan) -> Iterator[str]:
    for where, op, _, weight in _pairs(plan):
        if op.kind == "qcompile.embedding" and weight.format.output_rotation:
            yield f"{where}: expected a table whose rows can be read one by one, found an output rotation"


def stacks_meet_their_own_op(plan: ExecutionPlan) -> Iterator[str]:
    for where, op, _, weight in _pairs(plan):
        wants_stack = op.kind == "qcompile.stacked_linear"
        if op.kind != "qcompile.dequantize" and wants_stack != bool(weight.format.matrices):
            wanted = "a stack of matrices" if wants_stack else "one matrix"
            yield f"{where}: expected {wanted}, found the shape {list(weight.format.shape)}"


def fused_weights_suit_one_kernel(plan: ExecutionPlan) -> Iterator[str]:
    weights = plan.weights
    for name, op in plan.ops.items():
        if op.kind == "qcompile.fused_linear":
            names = [operand.parts[0].weight for operand in op.operands if operand.parts and operand.parts[0]]
            agree = len({weights[each].columns_key for each in names if each in weights}) <= 1
            if fault := fusion_fault([each.format for each in op.operands]) or (not agree and COLUMNS_DIFFER):
                where = f"node {name} ({op.kind}), {', '.join(names)}"
                yield f"{where}: expected weights that one kernel can read, but {fault}"


def parts_fit(plan: ExecutionPlan) -> Iterator[str]:
    for where, op, operand, weight in _pairs(plan):
        yield from (f"{where}: {fault}" for fault in part_faults(weight.format, weight.parts))
        device = next(iter(weight.parts.values())).device
        if op.device and device != op.device:
            yield f"{where}: expected the parts on {op.device}, found them on {device}"
        owner = operand.parts[0].weight  # type: ignore[union-attr]
        expected = [Part(owner, name) for name in part_specs(weight.format)]
        if all(operand.parts) and list(operand.parts) != expected:
            wanted, found = ([" ".join(part) for part in parts if part] for parts in (expected, operand.parts))
            yield f"{where}: expected to be handed {wanted}, found {found}"


def only_quantized_ops_read_parts(plan: ExecutionPlan) -> Iterator[str]:
    for name, op in plan.ops.items():
        for part in op.raw_reads:
            yield f"node {name} ({op.kind}), {part.weight}: expected a float tensor, found its packed {part.name}"


def has_no_cycle(plan: ExecutionPlan) -> Iterator[str]:
    if not nx.is_directed_acyclic_graph(plan):
        cycle = [source for source, _ in nx.find_cycle(plan)]
        yield f"node {cycle[0]}: expected an order to run in, found the cycle {' -> '.join([*cycle, cycle[0]])}"


RULES = (
    ops_have_weights,
    weights_have_ops,
    formats_agree,
    tables_keep_their_rows_apart,
    stacks_meet_their_own_op,
    fused_weights_suit_one_kernel,
    parts_fit,
    only_quantized_ops_read_parts,
    has_no_cycle,
)


def validate(plan: ExecutionPlan) -> None:
    if breaches := [breach for rule in RULES for breach in rule(plan)]:
        raise InvalidExecutionPlan("\n".join(breaches))
