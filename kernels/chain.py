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
def prefetch(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)
