import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile.formats.format import Format
from qcompile.kernels.tiles import Shape, few_rows_tile


@pytest.mark.parametrize("capability", [80, 89, 90, 120])
def test_every_kernel_compiles_and_fits_shared_memory(capability):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment |= {"TRITON_DISABLE_LINE_INFO": "1", "TRITON_STORE_BINARY_ONLY": "1"}
    command = [sys.executable, str(Path(__file__).with_name("cross_compile.py")), str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    compiled = {line.split()[0] for line in result.stdout.splitlines()}
    source = "".join(path.read_text() for path in (Path(__file__).parent.parent / "kernels").glob("*.py"))
    assert compiled == set(re.findall(r"^def (\w+_kernel)\(", source, re.MULTILINE))


@settings(max_examples=500)
@given(st.integers(1, 16), st.integers(1, 200_000), st.integers(1, 100_000), st.sampled_from([4, 8]), st.integers(0, 9))
def test_a_few_rows_tile_meets_the_kernels_preconditions(M, N, K, bits, multiple):
    shape = Shape.of(Format(bits, N, K, 32 * multiple or -1, "tiled"))
    tile = few_rows_tile(M, N, shape, 2)
    assert tile.rows * tile.spans == 8
    assert shape.group % tile.span == 0
    assert tile.spans * tile.span % shape.tile == 0
    assert (max(tile.depth, 1) - 1) * tile.warps * tile.spans * tile.span < K
