"""Compiles, for a card that need not be present, each kernel with each tile that it could pick there.

Run as `python cross_compile.py 90`. It is a process of its own, since the other tests put Triton in interpreter mode.
"""

import itertools
import sys
from dataclasses import replace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from qcompile.formats.format import PER_ROW_SCHEMES, Format
from qcompile.formats.packed import part_specs
from qcompile.formats.stacks import Choice
from qcompile.kernels import argmax, gpu, gpu_attention
from qcompile.kernels.few_rows import few_rows_kernel
from qcompile.kernels.fusion import Attention, Epilogue, Layer, Norm
from qcompile.kernels.launch import Card, Launch
from qcompile.kernels.many_rows import many_rows_kernel
from qcompile.kernels.portable import matmul_kernel

NO_EPILOGUE = Epilogue()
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
    specs = part_specs(fmt).items()
    return [torch.empty(spec.shape if name.endswith("rotation") else 0, dtype=spec.dtype) for name, spec in specs]


def launches_of(card, x, layers, norm=None, epilogue=NO_EPILOGUE, op=gpu.fused_linear):
    """What the op would launch on that card."""
    seen = []
    with patch.object(gpu, "card_of", lambda device: card), patch.object(Launch, "run", lambda self: seen.append(self)):
        op(x, layers, norm, epilogue)
    return seen


def stacks(card):
    fmt = Format(4, 520, 1000, 128, "tiled", matrices=8)
    for M, dtype, grouped in [(2, torch.half, False), (99, torch.half, True), (99, torch.float32, True)]:
        choice = Choice(torch.zeros(8 if grouped else M, dtype=torch.int32), grouped)
        x, layer = torch.empty(M, fmt.K, dtype=dtype), Layer(fmt, parts_of(fmt))
        yield from launches_of(card, x, layer, choice, op=lambda *given: gpu.stacked_linear(*given[:3]))


def footprint(launch, fmt, dtype):
    """What a launch's shared memory depends on."""
    if launch.kernel is few_rows_kernel:  # only the final sum over warps goes through shared memory
        tile = launch.arguments[-3]
        return tile.rows.value, tile.strips.value, tile.warps.value, tile.sets.value
    if launch.kernel is many_rows_kernel:  # `ManyRowsTile.of` sizes the ring to fit, whatever the format
        return launch.arguments[-2].rows.value, launch.arguments[-2].tail.value
    if launch.kernel is matmul_kernel:
        return launch.arguments[-3:], fmt.bits, dtype.itemsize
    return ()


def linears(card):
    shapes = [(64, 96), (4096, 1001), (4096, 2048), (4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)]
    rows = [1, 2, 4, 8, 16, 17, 33, 65, 129, 255, 1000]
    codings = [("int8", 32), ("int4", 128), ("w8a8", -1), ("fp8", -1), ("w4a8", 32)]
    distinct = {}
    for dtype, (scheme, group_size), (N, K), M in itertools.product(DTYPES, codings, shapes, rows):
        fmt, x = Format.of(scheme, N, K, group_size, "tiled"), torch.empty(M, K, dtype=dtype)
        if gpu.regime(card, x, fmt, N) != "scratch":
            for launch in launches_of(card, x, [Layer(fmt, parts_of(fmt), x)]):
                distinct.setdefault((launch.kernel, footprint(launch, fmt, dtype)), launch)
                if K == 4096 and (launch.kernel is few_rows_kernel or M == 1000):
                    distinct.setdefault((launch.kernel, (fmt.input_dtype and fmt.scheme) or (dtype, fmt.bits)), launch)
    return distinct.values()


def others(card):
    x, y = torch.empty(1, 2**15), torch.empty(3, 64).bfloat16()
    for scheme, index in itertools.product(["int3", "fp8", "sparse4"], [None, torch.empty(0, dtype=torch.int64)]):
        fmt = Format.of(scheme, 1000, 576, -1, "tiled")
        yield gpu.gather_launch(card, y, index, fmt, parts_of(fmt), 2.0)
    yield gpu.norm_launch(card, y, x, Norm("layer", 1e-5, y, y), y, y)
    yield gpu.norm_launch(card, y, y, None, None, y)
    yield from argmax.launches(card, y.long(), y)
    yield gpu.epilogue_launch([y, y], Epilogue("silu", 0, y))
    yield gpu.round_matrix_launch(y.T.contiguous().T.to(torch.int8), y, y)


def fused_linears(card):
    fmt = Format(4, 14336, 4096, 128, "tiled", column_scaled=True)
    for dtype, M, kind in [(torch.bfloat16, 1, "rms"), (torch.half, 1, "layer"), (torch.half, 500, None)]:
        x, y = torch.empty(M, fmt.K, dtype=dtype), torch.empty(M, fmt.N, dtype=dtype)
        layer, norm = Layer(fmt, parts_of(fmt), x), kind and Norm(kind, 1e-5, x, x if kind == "layer" else None)
        yield from launches_of(card, x, [layer] * 2, norm, Epilogue("gelu", 0, y))
        yield from launches_of(card, x, [layer] * 3, norm)


def families(card):
    """Each decode function in each kernel, and the rotation's largest tiles."""
    for scheme, M, K, dtype in [
        ("int3", 1, 2048, torch.half),
        ("int2", 3, 1000, torch.half),
        ("int3", 33, 4096, torch.half),
        ("w8a8", 33, 4096, torch.half),
        ("nf4", 1, 1000, torch.float32),
        ("nf4", 33, 4096, torch.bfloat16),
        ("sparse4", 8, 512, torch.half),
        ("sparse4", 33, 4096, torch.half),
        ("e8p4", 8, 256, torch.float32),
        ("e8p3", 33, 14336, torch.bfloat16),
    ]:
        fmt = Format.of(scheme, 4096, K, -1 if scheme in PER_ROW_SCHEMES else 128, "tiled")
        fmt = replace(fmt, column_scaled=True, mixed=scheme == "w8a8")
        yield from launches_of(card, torch.empty(M, K, dtype=dtype), [Layer(fmt, parts_of(fmt))])
    if card.has_wgmma:
        fmt, x = Format.of("e8p", 14336, 256, -1, "tiled"), torch.empty(2048, 256).half()
        yield launches_of(card, x, [Layer(fmt, parts_of(fmt))] * 2, None, Epilogue("silu", 0))[-1]
    for x in (torch.empty(1, 2**16).half(), torch.empty(67, 2**16), torch.empty(67, 2**16).half()):
        yield gpu.rotate_launch(card, x, x, None, 1.0, False)


def attentions(card):
    for dtype, D, L in itertools.product([torch.bfloat16, torch.float32], [64, 128, 256], [256, 8192]):
        heads, cache = torch.empty(1, 8, 1, D, dtype=dtype), torch.empty(1, 2, L, D, dtype=dtype)
        rest = torch.tensor(0), torch.ones(1, 1, 1, L, dtype=torch.bool), 0.1, *[heads[:, :1]] * 2, 1e-6, heads, heads
        yield from gpu_attention.launches(card, heads, Attention(heads, heads, heads, cache, cache, *rest))


def launches(card):
    kinds = (linears, others, fused_linears, families, stacks, attentions)
    return itertools.chain.from_iterable(kind(card) for kind in kinds)


def compile_for(launch):
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options, enable_fp_fusion=True)


def main(card):
    triton.runtime.driver.set_active(AbsentDriver(card.capability))
    for launch in launches(card):
        compiled = compile_for(launch).metadata
        shared = compiled.shared
        print(launch.kernel.__name__, shared)
        assert shared <= card.shared_bytes, (launch.kernel.__name__, launch.arguments[6:], shared)
        assert launch.options.get("maxnreg", 0) * compiled.num_warps * 32 <= 65536


if __name__ == "__main__":
    main(CARDS[int(sys.argv[1])])
