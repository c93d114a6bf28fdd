"""The foreign formats, one to a file. Each has `check(settings)`, and `read(layer, settings)`, which gives None for a
layer that is not quantized. A format's quirks end there.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.checkpoints.files import blaming, given_tensors
from qcompile.checkpoints.readers import (
    awq,
    bitsandbytes,
    block_fp8,
    compressed_tensors,
    gptq,
    int4matmul,
    mlnet,
    quip,
    switchback,
)
from qcompile.checkpoints.readers.layer import Settings, StoredLayer
from qcompile.formats.packed import PackedWeight
from qcompile.options import suggestion
from qcompile.weight import QuantizedWeight

READERS = {
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "fp8": block_fp8,
    "bitsandbytes": bitsandbytes,
    "quip": quip,
    "quip-sharp": quip,
    "int4matmul": int4matmul,
    "mlnet": mlnet,
    "switchback": switchback,
}


def checked_settings(format: str | Settings) -> dict[str, Any]:
    """From a format's name, or from a `quantization_config`."""
    settings = dict(format) if isinstance(format, Mapping) else {"quant_method": format}
    method = settings["quant_method"] = str(settings.get("quant_method")).lower()
    if method not in READERS:
        raise ValueError(
            f"the format {method!r} is not read.{suggestion(method, READERS)} These are: {', '.join(READERS)}"
        )
    READERS[method].check(settings)
    return settings


def read_layer(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    try:
        return READERS[settings["quant_method"]].read(layer, settings)
    except Exception:  # Finding the layer's file takes a search, so it waits until it is needed.
        with blaming(layer.where("*")):
            raise


def weight_from_tensors(
    tensors: Mapping[str, Tensor], shape: tuple[int, int], format: str | Settings, *,
    dtype: torch.dtype = torch.float16, device: torch.device | str = "cpu",
) -> nn.Parameter:  # fmt: skip
    """The checked weight `[outputs, inputs]` that one layer's tensors stand for. Their names have no prefix."""
    with blaming("format"):
        settings = checked_settings(format)
    layer = StoredLayer(given_tensors(tensors), "", *shape, torch.empty(0, device=device).device)
    with torch.inference_mode(False):
        if (packed := read_layer(layer, settings)) is None:
            raise ValueError(f"{', '.join(tensors)} are not a layer's tensors in {settings['quant_method']}")
        if others := tensors.keys() - layer.taken - {"bias"}:
            raise layer.fault(min(others), f"{settings['quant_method']} has no such tensor")
        return nn.Parameter(QuantizedWeight(packed, dtype), requires_grad=False)
