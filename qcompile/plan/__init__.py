"""What will run: a captured program, a recipe for each weight, the execution plan that pairs them, and reports."""

from qcompile.plan.execution import ExecutionPlan, build_plan
from qcompile.plan.program import Program
from qcompile.plan.recipes import choose_recipes
from qcompile.plan.validation import InvalidExecutionPlan, validate

__all__ = ["ExecutionPlan", "InvalidExecutionPlan", "Program", "build_plan", "choose_recipes", "validate"]
