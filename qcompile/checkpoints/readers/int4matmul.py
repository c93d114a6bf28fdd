"""int4matmul's layers: GPTQ's `qweight` with float zero points, `W[n, k] = (q - zeros) * scales`.

With a mask, each run of 32 columns has 16 codes. In a group whose scale is negative, a code is a sign and an exponent,
and `W = sign * 2 ** e * abs(scales) + zeros`.
"""

import torch
from torch import Tensor

from qcompile.checkpoints.readers.layer import Settings, StoredLayer, fields, require, words_for
from qcompile.formats.bits import unpack_bits
from qcompile.formats.families import family_of
from qcompile.formats.format import PER_ROW, Format
from qcompile.formats.packed import PackedWeight


def check(settings: Settings) -> None:
    require(settings, "zeros", "codes", "scaled", default="codes")


def _read_sparse(layer: StoredLayer, name: str, group_size: int, scale: Tensor, zero: Tensor) -> PackedWeight:
    runs = layer.K // 32
    mask = layer.take("quantized_mask", [torch.int32], (runs, layer.N)).T.contiguous()
    words = layer.take(name, [torch.int32], (2 * runs, layer.N)).T.unflatten(1, (-1, 2))
    if layer.K % 32 or (unpack_bits(mask[..., None].view(torch.uint8), 1).sum(-1, dtype=torch.uint8) != 16).any():
        raise layer.fault("quantized_mask", "expected 16 of each 32 columns to be kept")
    if (scale < 0).any():
        raise layer.fault("scales", "exponent coding together with a sparse mask is not read")
    stream = torch.cat([mask[..., None], words], -1).view(torch.uint8).flatten(1)
    family = family_of(Format(4, layer.N, layer.K, PER_ROW, grid="sparse"))
    return layer.build(4, group_size, lambda rows: family.from_stream(stream[rows]), scale, zero, grid="sparse")


def _read_exponents(
    layer: StoredLayer, words: Tensor, bits: int, group_size: int, scale: Tensor, zero: Tensor
) -> PackedWeight:
    """e4m3 holds every such power of two, and every plain code too."""
    if bits > 4:
        raise layer.fault("scales", f"exponent coding is not read at {bits} bits")
    powers = 2.0 ** torch.arange(2 ** (bits - 1), device=layer.device)
    levels = torch.cat([torch.arange(2**bits, device=layer.device), powers, -powers]).to(torch.float8_e4m3fn)
    group = torch.arange(layer.K, device=layer.device) // (layer.K if group_size == PER_ROW else group_size)
    shifts = (scale < 0).int() << bits

    def codes(rows: slice) -> Tensor:
        return levels.view(torch.uint8)[fields(words[rows], bits, layer.K) + shifts[rows][:, group]]

    zero = zero.float().where(scale >= 0, zero.float() / scale)
    return layer.build(8, group_size, codes, scale.float().abs(), zero, grid="float8")


def read(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    name = next((each for each in ("quantized_weights", "qweight") if each in layer), None)
    if name is None:
        return None
    count = max(layer.peek("scales").numel() // layer.N, 1)
    group_size = settings.get("group_size") or (PER_ROW if count == 1 else layer.K // count)
    groups = layer.groups(group_size)
    shapes = [(groups, layer.N), *[(layer.N,), (layer.N, 1)] * (groups == 1)]
    scale, zero = (layer.floats(each, *shapes).reshape(groups, -1).T for each in ("scales", "zeros"))
    if settings.get("zeros") == "scaled":
        zero = (zero.float() / scale).where(zero != 0, 0).where(scale >= 0, zero)
    if "quantized_mask" in layer:
        return _read_sparse(layer, name, group_size, scale, zero)
    bits = require(settings, "bits", 2, 3, 4, 8, default=32 * len(layer.peek(name)) // layer.K)
    words = layer.take(name, [torch.int32], (words_for(layer.K, bits), layer.N)).T
    if (scale < 0).any():
        return _read_exponents(layer, words, bits, group_size, scale, zero)
    return layer.build(bits, group_size, lambda rows: fields(words[rows], bits, layer.K), scale, zero)
