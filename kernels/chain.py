"""Programmatic dependent launch (sm_90 and later): a kernel starts while the one before it still runs.

Before `wait`, a kernel may read packed weights, which no kernel writes. It may also ask L2 for anything else, since L2
sees every later write. All other reads, and every write, come after it.
"""

import triton
import triton.language as tl


@triton.jit
def release(CHAINED: tl.constexpr) -> None:
    """Lets the next kernel start."""
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def wait(CHAINED: tl.constexpr) -> None:
    """Waits until all earlier kernels have ended."""
    if CHAINED:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def prefetch(Start: tl.tensor, count: tl.tensor) -> None:
    """Asks L2 for `count` elements, less any odd bytes at the end. One thread does it."""
    size = (count * (Start.dtype.element_ty.primitive_bitwidth // 8) & -16).to(tl.int32)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
        " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r", [Start.to(tl.int64) & -16, size], tl.int32, False, 1,
    )  # fmt: skip
