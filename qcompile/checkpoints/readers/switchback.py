"""SwitchBack's layers: `W = W_int8 * state_W / 127`, with one `state_W` for the weight or one for each row."""

import torch

from qcompile.checkpoints.readers.layer import Settings, StoredLayer, offset_binary
from qcompile.formats.format import PER_ROW
from qcompile.formats.packed import PackedWeight


def check(settings: Settings) -> None:
    """It has no settings."""


def read(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    if "W_int8" not in layer:
        return None
    codes = layer.take("W_int8", [torch.int8], (layer.N, layer.K))
    scale = layer.floats("state_W", (1,), (), (layer.N,)).float().reshape(-1, 1) / 127
    grid = "global" if len(scale) == 1 else "symmetric"
    return layer.build(8, PER_ROW, lambda rows: offset_binary(codes[rows]), scale, 128, grid=grid)
