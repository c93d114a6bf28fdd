"""e4m3 weights with a scale to each block. Despite its name, `weight_scale_inv` is multiplied."""

import torch

from qcompile.checkpoints.readers.layer import Settings, StoredLayer, require
from qcompile.formats.bits import ceil_div
from qcompile.formats.format import FLOAT_DTYPES
from qcompile.formats.packed import PackedWeight


def check(settings: Settings) -> None:
    require(settings, "fmt", "e4m3", default="e4m3")
    if not settings.get("weight_block_size"):
        raise ValueError("fp8 without a weight_block_size is not read")


def read_blocks(layer: StoredLayer, name: str, height: int, width: int) -> PackedWeight:
    codes, shape = layer.e4m3_codes("weight"), (ceil_div(layer.N, height), layer.groups(width))
    scale = layer.floats(name, shape, dtypes=(*FLOAT_DTYPES, torch.float8_e8m0fnu)).float()
    layer.ignore("input_scale", "activation_scale")
    by_row = scale[torch.arange(layer.N, device=layer.device) // height]
    return layer.build(8, width, codes.__getitem__, by_row, grid="float8")


def read(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    return (
        read_blocks(layer, "weight_scale_inv", *settings["weight_block_size"]) if "weight_scale_inv" in layer else None
    )
