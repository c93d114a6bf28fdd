"""What a format's codes mean, and how they are stored. Each family has a decode function in `kernels/words.py`."""

import functools

from qcompile.formats.families.affine import Affine
from qcompile.formats.families.lattice import Lattice
from qcompile.formats.families.sparse import Sparse
from qcompile.formats.families.table import TABLES, Table
from qcompile.formats.format import Format

_BY_GRID: dict[str, type[Affine]] = {"sparse": Sparse, "e8p": Lattice, **dict.fromkeys(TABLES, Table)}


@functools.cache
def family_of(fmt: Format) -> Affine:
    return _BY_GRID.get(fmt.grid, Affine)(fmt)
