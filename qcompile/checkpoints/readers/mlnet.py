"""ML.NET's `QuantizedLinear`: `W[n, k] = (q[n, k] - zeroPoint[n]) / scale[n]`.

At 4 bits, the first half of the rows is in the bytes' high nibbles, and the second half in their low ones.
"""

import torch
from torch import Tensor

from qcompile.checkpoints.readers.layer import Settings, StoredLayer, offset_binary
from qcompile.formats.format import PER_ROW
from qcompile.formats.packed import PackedWeight


def check(settings: Settings) -> None:
    """It has no settings."""


def _halves(layer: StoredLayer, name: str, count: int) -> Tensor:
    if layer.N % 2:
        raise layer.fault(name, f"4-bit weights pair their rows, and this one has {layer.N}")
    pairs = layer.take(name, [torch.uint8, torch.int8], (count // 2,)).view(torch.uint8)
    return torch.cat([pairs >> 4, pairs & 15]).view(layer.N, -1)


def read(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    N, K = layer.N, layer.K
    if "4bit_weight" in layer:
        bits, codes, zero = 4, _halves(layer, "4bit_weight", N * K), _halves(layer, "zeroPoint", N)
    elif "8bit_weight" in layer:
        bits, codes = 8, offset_binary(layer.take("8bit_weight", [torch.int8], (N, K)))
        zero = offset_binary(layer.take("zeroPoint", [torch.int8], (N,)))[:, None]
    else:
        return None
    return layer.build(bits, PER_ROW, codes.__getitem__, 1 / layer.floats("scale", (N,)).float()[:, None], zero)
