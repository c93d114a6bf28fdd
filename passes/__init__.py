"""The rewrites, one to a file. Each is a function that edits a `Program`, and can be called alone."""

from collections.abc import Sequence

from qcompile.passes.decode_other_readers import decode_other_readers
from qcompile.passes.fold_embedding_scale import fold_embedding_scale
from qcompile.passes.fold_linear import fold_linear
from qcompile.passes.fold_lookup import fold_lookup
from qcompile.passes.fuse_activation import fuse_activation
from qcompile.passes.fuse_additions import fuse_bias, fuse_residual
from qcompile.passes.fuse_attention import fuse_attention
from qcompile.passes.fuse_norm import fuse_later_norm, fuse_norm
from qcompile.passes.gather_counters import gather_counters
from qcompile.passes.merge_linears import merge_linears
from qcompile.passes.quantize_ops import quantize_embedding, quantize_linear
from qcompile.passes.quantize_stacks import quantize_stacks
from qcompile.passes.tidy import tidy
from qcompile.passes.trace_inputs import trace_inputs
from qcompile.plan import InvalidExecutionPlan, Program, build_plan, choose_recipes, validate
from qcompile.plan.program import Pass

CANONICALIZE: tuple[Pass, ...] = (fold_linear, fold_lookup)
REWRITE: tuple[Pass, ...] = (
    quantize_linear,
    quantize_embedding,
    quantize_stacks,
    decode_other_readers,
    fold_embedding_scale,
)
FUSE: tuple[Pass, ...] = (
    tidy,
    fuse_bias,
    merge_linears,
    fuse_activation,
    fuse_residual,
    fuse_attention,
    gather_counters,
    fuse_later_norm,
    fuse_norm,
)


def run(program: Program, passes: Sequence[Pass]) -> None:
    """Runs passes in order, and validates the plan after each."""
    for each in passes:
        each(program)
        try:
            validate(build_plan(program))
        except InvalidExecutionPlan as error:
            error.add_note(f"The plan was valid until the pass {getattr(each, '__name__', each)} ran.")
            raise
    program.graph.lint()


def plan_weights(*programs: Program) -> None:
    """The steps up to each weight's recipe."""
    for program in programs:
        run(program, CANONICALIZE)
    choose_recipes(*programs)
    trace_inputs(*programs)


def follow_recipes(*programs: Program) -> None:
    """The steps after `plan_weights`, then the user's own passes."""
    for program in programs:
        run(program, (*REWRITE, *FUSE, *program.options.passes))


def run_all(*programs: Program) -> None:
    plan_weights(*programs)
    follow_recipes(*programs)


__all__ = [
    "CANONICALIZE",
    "FUSE",
    "REWRITE",
    "decode_other_readers",
    "fold_embedding_scale",
    "fold_linear",
    "fold_lookup",
    "follow_recipes",
    "fuse_activation",
    "fuse_attention",
    "fuse_bias",
    "fuse_later_norm",
    "fuse_norm",
    "fuse_residual",
    "gather_counters",
    "merge_linears",
    "plan_weights",
    "quantize_embedding",
    "quantize_linear",
    "quantize_stacks",
    "run",
    "run_all",
    "tidy",
    "trace_inputs",
]
