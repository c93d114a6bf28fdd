"""GPTQ: `W[n, k] = scales[g_idx[k], n] * (q[k, n] - z[g_idx[k], n])`.

qweight   int32 [K * bits / 32, N]        a stream of bits down each column
qzeros    int32 [groups, N * bits / 32]   a stream along each row; version 1 stores `z - 1`
"""

import warnings

import torch
from torch import Tensor

from qcompile.checkpoints.readers.layer import Settings, StoredLayer, fields, require, words_for
from qcompile.formats.packed import PackedWeight


def check(settings: Settings) -> None:
    for key in ("checkpoint_format", "format"):
        require(settings, key, "gptq", "gptq_v2", default="gptq")
    require(settings, "is_marlin_format", False, default=False)
    require(settings, "pack_dtype", "int32", default="int32")


def _own_settings(layer: StoredLayer, settings: Settings) -> Settings:
    for pattern, changes in (settings.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and layer.matches(pattern.removeprefix("+:")):
            return {**settings, **changes}
    return settings


def _version_1_zeros(words: Tensor, bits: int, layer: StoredLayer, settings: Settings) -> Tensor:
    """A zero point of 0 underflows. gptqmodel then borrows from the next field, and auto-gptq loses the word's rest."""
    stored, top = fields(words, bits, layer.N), 2**bits - 1
    if (stored == top).any() and "gptqmodel" not in str((settings.get("meta") or {}).get("quantizer")):
        message = "the checkpoint's writer may have lost zero points, since version 1 of GPTQ cannot hold a 0"
        warnings.warn(f"qcompile: {message}", stacklevel=1)
    return (stored + 1) & top if bits == 3 else fields(words + (2**32 - 1) // top, bits, layer.N)


def read(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    if "qweight" not in layer:
        return None
    settings = _own_settings(layer, settings)
    bits, group_size = require(settings, "bits", 2, 3, 4, 8), settings["group_size"]
    groups = layer.groups(group_size)
    words = layer.take("qweight", [torch.int32], (words_for(layer.K, bits), layer.N)).T
    zeros = layer.take("qzeros", [torch.int32], (groups, words_for(layer.N, bits)))
    if "gptq_v2" in (str(settings.get(key)).lower() for key in ("checkpoint_format", "format")):
        zeros = fields(zeros, bits, layer.N)
    else:
        zeros = _version_1_zeros(zeros, bits, layer, settings)
    scale, order = layer.floats("scales", (groups, layer.N)).T, layer.order("g_idx", group_size)
    return layer.build(bits, group_size, lambda rows: fields(words[rows], bits, layer.K), scale, zeros.T, order)
