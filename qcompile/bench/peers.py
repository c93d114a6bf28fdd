"""What qcompile is timed beside. Each peer changes a float model where it is, head included."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def torchao_int4(model: Any) -> None:
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    quantize_(model.bfloat16(), Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d"))


def nf4_linear(linear: nn.Linear) -> nn.Module:
    from bitsandbytes.nn import LinearNF4, Params4bit

    floats = linear.weight.detach()
    layer = LinearNF4(linear.in_features, linear.out_features, False, floats.dtype, device="meta")
    layer.weight = Params4bit(floats, compress_statistics=False, quant_type="nf4").to(floats.device)
    layer.bias = linear.bias
    return layer


def bitsandbytes_nf4(model: Any) -> None:
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
        model.set_submodule(name, nf4_linear(model.get_submodule(name)))


def floats(device: torch.device) -> dict[str, Callable[[Any], object]]:
    """Which is faster on a CPU depends on the processor, and on the number of rows."""
    if device.type == "cpu":
        return {"float32": nn.Module.float, "bfloat16": nn.Module.bfloat16}
    return {"float": lambda model: model}


def installed(device: torch.device) -> dict[str, Callable[[Any], object]]:
    """Other libraries' 4-bit linears. torchao's run only on a GPU."""
    peers = {"bitsandbytes nf4": bitsandbytes_nf4} | ({"torchao int4": torchao_int4} if device.type == "cuda" else {})
    return {name: peer for name, peer in peers.items() if importlib.util.find_spec(name.split()[0])}
