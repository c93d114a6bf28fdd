"""One tiny bad plan for each rule."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import qcompile
from qcompile import InvalidExecutionPlan, ops, passes
from qcompile.formats.format import Format
from qcompile.formats.packed import part_specs
from qcompile.plan import ExecutionPlan, build_plan, choose_recipes, validate
from qcompile.plan.execution import Operand, Part, PlannedOp, PlannedWeight
from support import random_weight

CPU = torch.device("cpu")
INT4 = Format(4, 16, 64, 32)


def operand(fmt):
    return Operand(fmt, tuple(Part("weight w", name) for name in part_specs(fmt)))


def plan_of(op, stored=INT4, **parts):
    plan = ExecutionPlan()
    plan.add_weight("weight w", PlannedWeight(stored, random_weight(stored, CPU).parts | parts))
    plan.add_op("fc", op)
    return plan


def linear(fmt=INT4, device=CPU):
    return PlannedOp("qcompile.linear", device, (operand(fmt),))


def breach(plan):
    with pytest.raises(InvalidExecutionPlan) as caught:
        validate(plan)
    return str(caught.value)


def test_a_sound_plan_passes():
    plan = plan_of(linear())
    validate(plan)
    assert list(plan.edges) == [("weight w", "fc")]


def test_an_op_paired_with_another_format():
    assert breach(plan_of(linear(replace(INT4, bits=8)))) == (
        "node fc (qcompile.linear), weight w: expected the format int8/g32 (bits=8), found int4/g32 (bits=4)"
    )


def test_a_layout_that_the_device_cannot_execute():
    tiled = replace(INT4, layout="tiled")
    assert breach(plan_of(linear(tiled), tiled)) == (
        "node fc (qcompile.linear), weight w: expected the cpu layout on cpu, found tiled"
    )


def test_a_table_whose_rows_are_mixed():
    rotated = replace(INT4, output_rotation=1)
    assert breach(plan_of(PlannedOp("qcompile.embedding", CPU, (operand(rotated),)), rotated)) == (
        "node fc (qcompile.embedding), weight w: "
        "expected a table whose rows can be read one by one, found an output rotation"
    )


@pytest.mark.parametrize(
    ("scale", "fault"),
    [
        (torch.ones(16, 1).bfloat16(), "expected shape [16, 2], found [16, 1]"),
        (torch.ones(16, 2), "expected bfloat16, found float32"),
        (torch.ones(16, 2, device="meta").bfloat16(), "expected on cpu with the codes, found on meta"),
    ],
)
def test_a_part_of_the_wrong_kind(scale, fault):
    assert breach(plan_of(linear(), scale=scale)) == f"node fc (qcompile.linear), weight w: scale: {fault}"


def test_a_weight_on_another_device_than_its_op():
    assert breach(plan_of(linear(device=torch.device("cuda", 1)))) == (
        "node fc (qcompile.linear), weight w: expected the parts on cuda:1, found them on cpu"
    )


def test_parts_in_the_wrong_order():
    op = PlannedOp("qcompile.linear", CPU, (Operand(INT4, operand(INT4).parts[::-1]),))
    assert "expected to be handed ['weight w codes', 'weight w scale'," in breach(plan_of(op))


def test_a_fused_op_on_a_weight_that_its_kernel_cannot_read():
    rotated = replace(INT4, output_rotation=1)
    assert breach(plan_of(PlannedOp("qcompile.fused_linear", CPU, (operand(rotated),)), rotated)) == (
        "node fc (qcompile.fused_linear), weight w: "
        "expected weights that one kernel can read, but a weight has transforms"
    )


def test_an_op_with_no_weight():
    plan = ExecutionPlan()
    plan.add_op("fc", linear())
    assert breach(plan) == "node fc (qcompile.linear): expected a packed weight, found none"


def test_a_weight_with_no_op():
    assert breach(plan_of(PlannedOp("relu"))) == "weight w: expected an op that reads it, found none"


def test_a_float_op_that_reads_packed_bytes():
    assert breach(plan_of(PlannedOp("mm", raw_reads=(Part("weight w", "codes"),)))) == (
        "node fc (mm), weight w: expected a float tensor, found its packed codes"
    )


def test_a_cycle():
    plan = plan_of(linear())
    plan.add_op("relu", PlannedOp("relu"), ["fc"])
    plan.add_edge("relu", "fc")
    assert breach(plan) == "node fc: expected an order to run in, found the cycle fc -> relu -> fc"


def test_each_step_can_be_called_alone():
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    program = qcompile.capture(model, x)
    passes.fold_linear(program)
    choose_recipes(program)
    passes.quantize_linear(program)
    plan = build_plan(program)
    validate(plan)
    assert [plan.ops[name].kind for name in plan.successors("weight weight")] == ["qcompile.linear"]
    assert torch.equal(program.bind()(x), qcompile.rewrite(model, x)(x))


def test_a_pass_that_breaks_the_pairing_is_named():
    def claim_int8(program):
        for node in program.calls(ops.linear):
            node.update_arg(2, replace(Format.parse(node.args[2]), bits=8).text)

    with pytest.raises(InvalidExecutionPlan, match="expected the format int8/g64") as caught:
        qcompile.rewrite(nn.Linear(64, 64), torch.randn(2, 64), passes=[claim_int8])
    assert "claim_int8" in caught.value.__notes__[0]
