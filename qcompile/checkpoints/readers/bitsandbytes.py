"""bitsandbytes' 4-bit weights, and those of LLM.int8.

4 bits   `W.flat[i] = quant_map[code[i]] * absmax[i // blocksize]`, with the even code in a byte's high nibble
8 bits   `W[n, k] = weight[n, k] * SCB[n] / 127`
"""

import json
import math

import torch
from torch import Tensor

from qcompile.checkpoints.readers.layer import Settings, StoredLayer, offset_binary
from qcompile.formats.bits import ceil_div, unpack_bits
from qcompile.formats.families.table import TABLES
from qcompile.formats.format import FLOAT_DTYPES, PER_ROW
from qcompile.formats.packed import PackedWeight

STATE = "weight.quant_state.bitsandbytes__"


def check(settings: Settings) -> None:
    """Each layer says all that there is to know of it."""


def _absmax(layer: StoredLayer, state: Settings, blocks: int) -> Tensor:
    if "nested_blocksize" not in state:
        return layer.floats("weight.absmax", (blocks,)).float()
    codes, size = layer.take("weight.absmax", [torch.uint8], (blocks,)), state["nested_blocksize"]
    outer = layer.floats("weight.nested_absmax", (ceil_div(blocks, size),))[
        torch.arange(blocks, device=layer.device) // size
    ]
    return layer.floats("weight.nested_quant_map", (256,))[codes.long()] * outer + state["nested_offset"]


def _read_4_bits(layer: StoredLayer, grid: str) -> PackedWeight:
    N, K, stored = layer.N, layer.K, layer.peek("weight")
    text = layer.take(STATE + grid, [torch.uint8], (min(layer.peek(STATE + grid).numel(), 4096),))
    state = json.loads(bytes(text.tolist()))
    if state["shape"] != [N, K]:
        raise layer.fault(STATE + grid, f"expected the shape {[N, K]}, found {state['shape']}")
    if not torch.allclose(
        layer.floats("weight.quant_map", (16,)).float().cpu(), torch.tensor(TABLES[grid], device="cpu"), 0, 1e-6
    ):
        raise layer.fault("weight.quant_map", f"a table other than {grid}'s is not read")
    group_size = math.gcd(K, block := state["blocksize"])  # Blocks run on from one row into the next.
    if group_size % 32:
        raise layer.fault("weight", f"blocks of {block} in rows of {K} are not read; both must be multiples of 32")
    stream = layer.take("weight", [torch.uint8, torch.int8, *FLOAT_DTYPES], (N * K // 2 // stored.itemsize, 1))
    stream, starts = stream.view(torch.uint8).view(N, -1), torch.arange(0, N * K, group_size, device=layer.device)
    scale = _absmax(layer, state, ceil_div(N * K, block))[starts // block].view(N, -1)
    return layer.build(
        4, group_size, lambda rows: unpack_bits(stream[rows] << 4 | stream[rows] >> 4, 4), scale, grid=grid
    )


def read(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    for grid in ("nf4", "fp4"):
        if STATE + grid in layer:
            return _read_4_bits(layer, grid)
    if "SCB" not in layer:
        return None
    if "weight_format" in layer and layer.take("weight_format", [torch.uint8], ()):
        raise layer.fault("weight_format", "the tilings of old GPUs are not read")
    codes, scale = layer.take("weight", [torch.int8], (layer.N, layer.K)), layer.floats("SCB", (layer.N,)).float() / 127
    return layer.build(8, PER_ROW, lambda rows: offset_binary(codes[rows]), scale[:, None], 128)
