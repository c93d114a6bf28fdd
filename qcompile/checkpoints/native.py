"""qcompile's own format, which `docs/checkpoints.md` describes: a model as tensors and a manifest, and back."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.checkpoints.files import blaming
from qcompile.checkpoints.readers.layer import StoredLayer
from qcompile.formats.bits import unpack_bits
from qcompile.formats.format import FLOAT_DTYPES, Format, dtype_name
from qcompile.formats.packed import PackedWeight, part_specs
from qcompile.plan.inventory import SHARDED, take_inventory
from qcompile.weight import QuantizedWeight

METHOD, VERSION = "qcompile", 1
DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}


def check_version(settings: Mapping[str, Any]) -> None:
    if type(version := settings.get("version")) is not int or not 1 <= version <= VERSION:
        raise ValueError(
            f"its format version is {version!r}, and this qcompile reads up to {VERSION}. Upgrade qcompile"
        )


def state_of(model: nn.Module) -> dict[str, Tensor]:
    if hasattr(model, SHARDED):
        raise ValueError("the model holds only this rank's share of its weights; save it before qcompile.shard")
    state = model.state_dict(keep_vars=True)
    held = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    for name, tensor in state.items():
        if name not in held or held[name] is not tensor:
            raise ValueError(f"{name} is neither a parameter nor a buffer, and only those are saved")
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values to save")
    return state


def manifest_of(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Any]:
    def entry(weight: QuantizedWeight) -> dict[str, Any]:
        coding = {key: each for key, each in json.loads(weight.format.text).items() if key != "layout"}
        return {"format": coding, "dtype": dtype_name(weight.dtype), "transposed": weight.transposed}

    first = {id(tensor): name for name, tensor in reversed(state.items())}  # type: ignore[call-overload]
    slots = [slot for weight in take_inventory({"": model}).values() for slot in weight.slots]
    return {
        "weights": {name: entry(state[name]) for name in first.values() if isinstance(state[name], QuantizedWeight)},  # type: ignore[arg-type]
        "ties": {name: first[id(tensor)] for name, tensor in state.items() if first[id(tensor)] != name},
        "left_float": {name: slot.left_float for slot in slots if slot.left_float for name in slot.names},
    }


def tensors_of(state: Mapping[str, Tensor], manifest: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Codes are flat and take the weight's own name, so that a loader that knows nothing of them fails."""
    for name, tensor in state.items():
        if name in manifest["ties"]:
            continue
        if isinstance(tensor, QuantizedWeight):
            parts = tensor.packed.to(tensor.device, "canonical").parts
            yield from (
                (name, each.flatten()) if part == "codes" else (f"{name}.{part}", each) for part, each in parts.items()
            )
        else:
            yield name, tensor.detach()


def _format(given: Mapping[str, Any]) -> Format:
    dtypes = DTYPES | {"uint8": torch.uint8}
    coding: dict[str, Any] = {key: dtypes[each] if key.endswith("_dtype") else each for key, each in given.items()}
    fmt, plain = Format(**coding), Format(4, 1, 1, -1)
    for name in (each.name for each in fields(Format)):
        value = getattr(fmt, name)
        is_size = type(value) is int and name != "group_size"
        if type(value) is not type(getattr(plain, name)) or (is_size and value < 0) or value != value:
            raise ValueError(f"its format cannot have {name}={value!r}")
    return replace(fmt, layout="canonical")


def _check_values(layer: StoredLayer, packed: PackedWeight) -> None:
    """What kernels take on trust."""
    fmt, parts = packed.format, packed.parts
    if "permutation" in parts and not torch.equal(
        parts["permutation"].sort().values.long(), torch.arange(fmt.K, device=layer.device)
    ):
        raise layer.fault(".permutation", "it is not an order of the columns")
    if (zero := parts.get("zero_point")) is not None and not zero.is_floating_point():
        fixed = 0 if fmt.is_e4m3 else 128 if fmt.is_plain_bytes else None
        if int(zero.amax()) >= 2**fmt.bits or (fixed is not None and (zero != fixed).any()):
            raise layer.fault(".zero_point", f"it holds values that {fmt.scheme} cannot have")
    if (
        fmt.grid == "sparse"
        and unpack_bits(parts["codes"].view(-1, 12)[:, :4], 1).sum(1, dtype=torch.uint8).amax() > 16
    ):
        raise layer.fault("", "a run keeps more than 16 of its 32 columns")


def read_weight(
    layer: StoredLayer, entry: Mapping[str, Any], wanted: list[int], dtype: torch.dtype | None
) -> QuantizedWeight:
    """The layer's prefix is the weight's whole name. `wanted` is the parameter's shape."""
    with blaming(layer.where("")):
        fmt, transposed = _format(entry["format"]), entry["transposed"] is True
        if (saved := [*fmt.shape[:-2], fmt.K, fmt.N] if transposed else [*fmt.shape]) != wanted:
            raise ValueError(f"the model's weight is {wanted}, and the saved one {saved}")
        (_, codes), *others = part_specs(fmt).items()
        parts = {"codes": layer.take("", [codes.dtype], (prod(codes.shape),)).view(codes.shape)}
        for name, (shape, kind, _) in others:
            part = layer.floats(f".{name}", shape, dtypes=[kind])
            parts[name] = part.clone(memory_format=torch.contiguous_format)
        packed = PackedWeight(fmt, parts)
        _check_values(layer, packed)
        return QuantizedWeight(packed.to(layer.device), dtype or DTYPES[entry["dtype"]], transposed)
