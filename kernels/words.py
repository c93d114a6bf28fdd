"""Every family's cells as the 4-bit words that kernels read. The functions name no layout, so all kernels call them.

A decode function gives one or two *terms* `t`, each the four words of an affine cell. Before its scale, a weight is

    affine    t[0] - zero_point
    table     table[t[0]]
    sparse    t[0] - zero_point * t[1]
    lattice   (t[0] + F.residual * t[1] - F.centre) / 2

`F` holds the fields of a `Decoding`. Without `F.decodes`, a cell's own words are the one term.
"""

import triton
import triton.language as tl

from qcompile.kernels import lattice, narrow, sparse


@triton.jit
def terms_of(cell: tl.tuple, other: tl.tuple, Table: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """`other` is the cell with which this one makes up 32 columns."""
    if F.family == "sparse":
        return sparse.decode(cell, other, F)
    elif F.family == "lattice":
        return lattice.decode(cell, Table, F)
    else:
        return narrow.decode(cell)
