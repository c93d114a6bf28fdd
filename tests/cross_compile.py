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
from qcompile.kernels import gpu, gpu_attention
from qcompile.kernels.fusion import Attention, Epilogue, Layer, Norm
from qcompile.kernels.launch import Card

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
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
    if launch.kernel is gpu.few_rows_kernel:  # only the final sum over warps goes through shared memory
        tile = launch.arguments[-3]
        return launch.kernel, tile.rows.value, tile.strips.value, tile.warps.value
    return launch.kernel, launch.arguments[-3:], fmt.bits, dtype.itemsize, fmt.group_size


def linears(card):
    shapes = [(64, 96), (4096, 1000), (4096, 2048), (4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)]
    rows = [1, 2, 4, 8, 16, 17, 33, 65, 129, 255]
    distinct = {}
    for dtype, bits, group_size, (N, K), M in itertools.product(DTYPES, [4, 8], [128, 32], shapes, rows):
        fmt, x = Format(bits, N, K, group_size, "tiled"), torch.empty(M, 0, dtype=dtype)
        launch = gpu.linear_launch(card, x, fmt, parts_of(fmt), x, torch.empty(M, N, dtype=dtype))
        if K >= 2048 or launch.kernel is gpu.few_rows_kernel:
            distinct.setdefault(footprint(launch, fmt, dtype), launch)
        distinct.setdefault((launch.kernel, dtype, bits, group_size), launch)
    return distinct.values()


def gathers():
    for bits, index in itertools.product([4, 8], [None, torch.empty(0, dtype=torch.int64)]):
        fmt = Format(bits, 1000, 576, 64, "tiled")
        yield gpu.gather_launch(torch.empty(3, 0).bfloat16(), index, fmt, parts_of(fmt), 2.0)


def fused_linears(card):
    fmt = Format(4, 14336, 4096, 128, "tiled")
    for dtype, M, kind in [
        (torch.bfloat16, 1, "rms"),
        (torch.bfloat16, 4, "rms"),
        (torch.half, 1, "layer"),
        (torch.half, 8, None),
    ]:
        x, y = torch.empty(M, fmt.K, dtype=dtype), torch.empty(M, fmt.N, dtype=dtype)
        layer, norm = Layer(fmt, parts_of(fmt), x), kind and Norm(kind, 1e-5, x, x if kind == "layer" else None)
        yield gpu.few_rows_launch(card, x, [layer] * 2, [y], norm, Epilogue("gelu", 0, y))
        yield gpu.few_rows_launch(card, x, [layer] * 3, [y] * 3, norm, Epilogue())
    yield gpu.norm_launch(card, x, torch.empty(1, 2**15), Norm("layer", 1e-5, x, x), x)
    yield gpu.epilogue_launch([y, y], Epilogue("silu", 0, y))


def attentions(card):
    for dtype, D, L in itertools.product([torch.bfloat16, torch.float32], [64, 128, 256], [256, 8192]):
        heads, cache = torch.empty(1, 8, 1, D, dtype=dtype), torch.empty(1, 2, L, D, dtype=dtype)
        rest = torch.tensor(0), torch.ones(1, 1, 1, L, dtype=torch.bool), 0.1, *[heads[:, :1]] * 2, 1e-6, heads, heads
        yield from gpu_attention.launches(card, heads, Attention(heads, heads, heads, cache, cache, *rest))


def launches(card):
    return itertools.chain(linears(card), gathers(), fused_linears(card), attentions(card))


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
