"""Which matrix of a stack a block multiplies. The functions name no layout, so all kernels call them.

`Choice` holds each row's matrix. If `J.grouped`, the rows lie matrix by matrix, and it holds where each one's end.
`i` counts from 0 to at least `J.matrices`.
"""

import triton
import triton.language as tl

from qcompile.formats import format

STACK_ROWS = tl.constexpr(format.STACK_ROWS)


@triton.jit
def first_output(matrix: tl.tensor, N: tl.tensor) -> tl.tensor:
    """The row of the core at which a matrix starts."""
    return matrix * ((N + STACK_ROWS - 1) // STACK_ROWS * STACK_ROWS)


@triton.jit
def matrix_of_row(Choice: tl.tensor, row: tl.tensor, i: tl.tensor, J: tl.constexpr) -> tl.tensor:
    if J.grouped:
        return tl.sum((tl.load(Choice + i, mask=i < J.matrices - 1, other=2**31 - 1) <= row).to(tl.int32), 0)
    else:
        matrix = tl.load(Choice + row)
        matrix = tl.where(matrix < 0, matrix + J.matrices, matrix)
        tl.device_assert((matrix >= 0) & (matrix < J.matrices), "index out of range in a stack of weights")
        return tl.minimum(tl.maximum(matrix, 0), J.matrices - 1).to(tl.int32)


@triton.jit
def rows_of_block(Ends: tl.tensor, block: tl.tensor, M: tl.tensor, i: tl.tensor, HEIGHT: tl.constexpr,
                  J: tl.constexpr) -> tl.tuple:  # fmt: skip
    """A block's matrix, its first row, and the end of that matrix's rows, which may come first.

    The blocks of matrix `i` begin at `start // HEIGHT + i`, which leaves it enough and needs no running sum.
    """
    ends = tl.minimum(tl.maximum(tl.load(Ends + i, mask=i < J.matrices - 1, other=M), 0), M).to(tl.int32)
    passed = (ends // HEIGHT + i < block) & (i < J.matrices - 1)
    matrix, start = tl.sum(passed.to(tl.int32), 0), tl.max(tl.where(passed, ends, 0), 0)
    return matrix, start + (block - start // HEIGHT - matrix) * HEIGHT, tl.min(tl.where(passed, M, ends), 0)
