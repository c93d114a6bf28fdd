"""compressed-tensors: `W = (q - weight_zero_point) * weight_scale`, with signed codes.

pack-quantized   weight_packed int32 [N, K * bits / 32]   a stream of `q + 2 ** (bits - 1)`; zero points run down N
mxfp4, nvfp4     weight_packed uint8 [N, K / 2]           E2M1 codes
the others       weight int8 or e4m3 [N, K]
"""

import torch
from torch import Tensor

from qcompile.checkpoints.readers.block_fp8 import read_blocks
from qcompile.checkpoints.readers.layer import Settings, StoredLayer, fields, offset_binary, require, words_for
from qcompile.formats.bits import ceil_div, unpack_bits
from qcompile.formats.format import PER_ROW
from qcompile.formats.packed import PackedWeight

LAYOUTS = ("pack", "int", "float", "naive", "mxfp4-pack", "nvfp4-pack")


def check(settings: Settings) -> None:
    for key in ("sparsity_config", "transform_config", "kv_cache_scheme"):
        if settings.get(key) and (key, settings[key].get("format")) != ("sparsity_config", "dense"):
            raise ValueError(f"a {key} is not read")
    require(settings, "quantization_status", "compressed", "frozen", default="compressed")
    for group in settings["config_groups"].values():
        require(group, "format", *(f"{each}-quantized" for each in LAYOUTS), default=settings.get("format"))
        if group.get("output_activations"):
            raise ValueError("output_activations are not read")


def _group_of(layer: StoredLayer, settings: Settings) -> Settings:
    """An exact name wins over a pattern, and that over a class. A layer that stands alone is taken for a Linear."""
    classes = ["Linear"] if layer.module is None else [each.__name__ for each in type(layer.module).__mro__]
    classes += ["Linear"] * ("Conv1D" in classes)
    targets = [(target, group) for group in settings["config_groups"].values() for target in group["targets"]]
    for matches in (
        layer.name.__eq__,
        lambda t: t.startswith("re:") and layer.matches(t[3:]),
        classes.__contains__,
    ):
        if group := next((group for target, group in targets if matches(target)), None):
            return {"format": settings.get("format")} | {key: each for key, each in group.items() if each is not None}
    raise layer.fault("weight_scale", "no group of the config names this layer")


def _read_e2m1(layer: StoredLayer, is_nvfp4: bool) -> PackedWeight:
    stream = layer.take("weight_packed", [torch.uint8], (layer.N, ceil_div(layer.K, 2)))
    group_size = 16 if is_nvfp4 else 32
    shape = (layer.N, layer.groups(group_size))
    if is_nvfp4:
        scale = layer.floats("weight_scale", shape, dtypes=[torch.float8_e4m3fn]).float()
        scale = scale / layer.floats("weight_global_scale", (1,), ()).float()
    else:
        scale = layer.take("weight_scale", [torch.uint8], shape).view(torch.float8_e8m0fnu).bfloat16()
    return layer.build(4, group_size, lambda rows: unpack_bits(stream[rows], 4)[:, : layer.K], scale, grid="e2m1")


def _zero_points(layer: StoredLayer, bits: int, shapes: list[tuple[int, ...]]) -> Tensor | int:
    if "weight_zero_point" not in layer:
        return 2 ** (bits - 1)
    if layer.peek("weight_zero_point").dtype == torch.int32:
        words = layer.take("weight_zero_point", [torch.int32], (words_for(layer.N, bits), shapes[0][1]))
        return fields(words.T, bits, layer.N).T
    return _unsigned(layer, "weight_zero_point", bits, *shapes)


def _unsigned(layer: StoredLayer, name: str, bits: int, *shapes: tuple[int, ...]) -> Tensor:
    codes = offset_binary(layer.take(name, [torch.int8], *shapes), bits)
    if int(codes.amax()) >= 2**bits:
        raise layer.fault(name, f"it holds values of more than {bits} bits")
    return codes


def read(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    if "weight_scale" not in layer and "weight_packed" not in layer:
        return None
    group = _group_of(layer, settings)
    weights, inputs = group["weights"], group.get("input_activations") or {}
    layer.ignore("input_scale", "input_zero_point", "input_global_scale")
    if "weight_shape" in layer and layer.take("weight_shape", [torch.int64, torch.int32], (2,)).tolist() != [
        layer.N,
        layer.K,
    ]:
        raise layer.fault("weight_shape", f"expected it to say {[layer.N, layer.K]}")
    if "fp4" in group["format"]:
        return _read_e2m1(layer, group["format"].startswith("nv"))
    is_float = require(weights, "type", "int", "float", default="int") == "float"
    bits = require(weights, "num_bits", *([8] if is_float else [2, 3, 4, 8]))
    strategy = require(weights, "strategy", "tensor", "channel", "group", *["block"] * is_float)
    if strategy == "block":
        return read_blocks(layer, "weight_scale", *weights["block_structure"])
    group_size = weights["group_size"] if strategy == "group" else PER_ROW
    shapes: list[tuple[int, ...]] = [(1,), ()] if strategy == "tensor" else [(layer.N, layer.groups(group_size))]
    scale, order = layer.floats("weight_scale", *shapes), layer.order("weight_g_idx", group_size)
    is_symmetric = require(weights, "symmetric", True, *[False] * (not is_float), default=True)
    rounds = (inputs.get("num_bits"), inputs.get("type"), bits, group_size) == (8, weights.get("type"), 8, PER_ROW)
    if is_float:
        codes = layer.e4m3_codes("weight")
        return layer.build(
            8, group_size, codes.__getitem__, scale.float(), 0, order, grid="e4m3" if rounds else "float8"
        )
    if not is_symmetric:
        layer.peek("weight_zero_point")
    zero = _zero_points(layer, bits, shapes)
    coding = {"grid": "symmetric"} if rounds and isinstance(zero, int) else {}
    scale = scale.float() if coding else scale
    if group["format"] == "pack-quantized":
        words = layer.take("weight_packed", [torch.int32], (layer.N, words_for(layer.K, bits)))
        return layer.build(
            bits, group_size, lambda rows: fields(words[rows], bits, layer.K), scale, zero, order, **coding
        )
    codes = _unsigned(layer, "weight", bits, (layer.N, layer.K))
    return layer.build(bits, group_size, codes.__getitem__, scale, zero, order, **coding)
