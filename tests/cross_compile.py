"""Compiles, for a card that need not be present, each kernel with each tile that it could pick there.

Run as `python cross_compile.py 90`. It is a process of its own, since the other tests put Triton in interpreter mode.
"""

import itertools
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from qcompile.formats.format import Format
from qcompile.formats.packed import part_specs
from qcompile.kernels import gpu
from qcompile.kernels.launch import Card

CARDS = {
    80: Card(80, 108, 163 * 1024),
    89: Card(89, 128, 99 * 1024),
    90: Card(90, 132, 227 * 1024),
    120: Card(120, 170, 99 * 1024),
}


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def parts_of(fmt):
    return [torch.empty(0, dtype=spec.dtype) for spec in part_specs(fmt).values()]


def footprint(launch, fmt, dtype):
    """What a launch's shared memory depends on."""
    tile = launch.arguments[-2]
    if hasattr(tile, "strips"):  # only the final sum over warps goes through shared memory
        return launch.kernel, tile.rows.value, tile.strips.value, tile.warps.value
    return launch.kernel, launch.arguments[-3:], fmt.bits, dtype.itemsize, fmt.group_size


def launches(card):
    shapes = [(64, 96), (4096, 1000), (4096, 2048), (4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)]
    rows = [1, 2, 4, 8, 16, 17, 33, 65, 129, 255]
    cases = itertools.product([torch.bfloat16, torch.float16, torch.float32], [4, 8], [128, 32], shapes, rows)
    distinct = {}
    for dtype, bits, group_size, (N, K), M in cases:
        fmt, x = Format(bits, N, K, group_size, "tiled"), torch.empty(M, 0, dtype=dtype)
        launch = gpu.linear_launch(card, x, fmt, parts_of(fmt), x, x)
        if K >= 2048 or launch.kernel is gpu.few_rows_kernel:
            distinct.setdefault(footprint(launch, fmt, dtype), launch)
        distinct.setdefault((launch.kernel, dtype, bits, group_size), launch)
    for bits, index in itertools.product([4, 8], [None, torch.empty(0, dtype=torch.int64)]):
        fmt = Format(bits, 1000, 576, 64, "tiled")
        distinct[bits, index] = gpu.gather_launch(torch.empty(3, 0).bfloat16(), index, fmt, parts_of(fmt), 2.0)
    return distinct.values()


def compile_for(launch):
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options, enable_fp_fusion=True)


def main(card):
    triton.runtime.driver.set_active(AbsentDriver(card.capability))
    for launch in launches(card):
        shared = compile_for(launch).metadata.shared
        print(launch.kernel.__name__, shared)
        assert shared <= card.shared_bytes, (launch.kernel.__name__, launch.arguments[6:], shared)
        assert launch.options.get("maxnreg", 0) * launch.options.get("num_warps", 4) * 32 <= 65536


if __name__ == "__main__":
    main(CARDS[int(sys.argv[1])])
