"""A quantized model as compressed-tensors, which vLLM serves. What that cannot express exactly is refused."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.formats import transforms
from qcompile.formats.bits import pack_bits, pad_to, round_up
from qcompile.formats.format import PER_ROW, Format
from qcompile.formats.packed import row_runs
from qcompile.options import EXPORTED_SCHEMES
from qcompile.weight import QuantizedWeight


def _obstacle(name: str, weight: QuantizedWeight, module: nn.Module, is_tied: bool) -> str | None:
    fmt = weight.format
    if fmt.scheme not in EXPORTED_SCHEMES:
        return f"it is {fmt.scheme}"
    if transforms.specs(fmt):
        return f"it has a {next(iter(transforms.specs(fmt))).replace('_', ' ')}"
    if weight.transposed or not name.endswith(".weight") or not isinstance(module, nn.Linear | nn.Embedding):
        return "it is not the weight of an nn.Linear or nn.Embedding"
    if is_tied or (fmt.input_dtype and isinstance(module, nn.Embedding)):
        return "it is tied, or a table in a scheme that rounds inputs"
    if fmt.zero_dtype != torch.uint8 or (fmt.group_size != PER_ROW and fmt.K % fmt.group_size):
        return "it has float zero points, or a short last group"
    if not fmt.input_dtype and fmt.scale_dtype != weight.dtype:
        scale = weight.packed.to(weight.device, "canonical").parts["scale"]
        return None if torch.equal(scale.to(weight.dtype).float(), scale.float()) else "its scales do not fit its dtype"
    return None


def _group(fmt: Format) -> dict[str, Any]:
    kind = {"num_bits": fmt.bits, "type": "float" if fmt.is_e4m3 else "int", "symmetric": fmt.is_plain_bytes}
    grouping = (
        {"strategy": "channel"} if fmt.group_size == PER_ROW else {"strategy": "group", "group_size": fmt.group_size}
    )
    return {
        "format": f"{kind['type'] if fmt.is_plain_bytes else 'pack'}-quantized",
        "weights": kind | grouping | {"dynamic": False},
        "input_activations": kind | {"strategy": "token", "dynamic": True} if fmt.is_plain_bytes else None,
    }


def settings_of(model: nn.Module, state: Mapping[str, Tensor], ties: Mapping[str, str]) -> dict[str, Any]:
    groups, names = {}, defaultdict(list)
    for name, weight in state.items():
        if isinstance(weight, QuantizedWeight):
            owner = name.rpartition(".")[0]
            if obstacle := _obstacle(name, weight, model.get_submodule(owner), name in ties or name in ties.values()):
                raise ValueError(
                    f"compressed-tensors cannot express {name}: {obstacle}. "
                    "Quantize the float model with saved_as='compressed-tensors'"
                )
            groups[weight.format.label] = _group(weight.format)
            names[weight.format.label].append(owner)
    if not groups:
        raise ValueError("the model has no quantized weight")
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    layouts, targets = {group["format"] for group in groups.values()}, dict(names)
    if len(groups) == 1:  # With several, names leave no doubt.
        targets = {label: ["Linear", *sorted(set(each) - set(linears))] for label, each in names.items()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": {"targets": targets[label]} | groups[label] for i, label in enumerate(groups)},
        "ignore": sorted(set(linears).difference(*names.values())),
    }


def _words(codes: Tensor, bits: int) -> Tensor:
    return pack_bits(pad_to(codes, len(codes), round_up(codes.shape[1], 32 // bits)), bits).view(torch.int32)


def _layer(weight: QuantizedWeight) -> dict[str, Tensor]:
    fmt = weight.format
    codes, scale, zero = map(torch.cat, zip(*map(weight.packed.affine, row_runs(fmt)), strict=True))
    if fmt.is_plain_bytes:
        return {"": (codes - zero).view(fmt.input_dtype), "_scale": scale}  # type: ignore[arg-type]
    return {
        "_packed": _words(codes, fmt.bits),
        "_shape": torch.tensor([fmt.N, fmt.K]),
        "_scale": scale.to(weight.dtype),
        "_zero_point": _words(zero.T, fmt.bits).T,
    }


def tensors_of(state: Mapping[str, Tensor], ties: Mapping[str, str]) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in state.items():
        if isinstance(tensor, QuantizedWeight):
            yield from ((name + suffix, part) for suffix, part in _layer(tensor).items())
        elif name not in ties:
            yield name, tensor.detach()
