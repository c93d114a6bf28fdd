"""AWQ's GEMM layout: `W[n, k] = scales[k // group_size, n] * (q[k, n] - z[k // group_size, n])`.

`qweight[K, N / 8]` and `qzeros[groups, N / 8]` run along N. A word's nibbles are outputs 0 2 4 6 1 3 5 7.
"""

import torch
from torch import Tensor

from qcompile.checkpoints.readers.layer import Settings, StoredLayer, fields, require, words_for
from qcompile.formats.packed import PackedWeight


def check(settings: Settings) -> None:
    for key in ("version", "format"):
        require(settings, key, "gemm", default="gemm")
    require(settings, "bits", 4, default=settings.get("w_bit", 4))
    require(settings, "zero_point", True, default=True)


def _rows(words: Tensor, rows: slice) -> Tensor:
    words = words[:, rows.start // 8 : words_for(rows.stop, 4)]
    nibbles = fields(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 2, 4))
    return nibbles.permute(1, 3, 2, 0).flatten(0, 2)[: rows.stop - rows.start]


def read(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    if "qweight" not in layer:
        return None
    group_size = settings.get("q_group_size") or settings["group_size"]
    groups, width = layer.groups(group_size), words_for(layer.N, 4)
    words = layer.take("qweight", [torch.int32], (layer.K, width))
    zeros = _rows(layer.take("qzeros", [torch.int32], (groups, width)), slice(0, layer.N))
    return layer.build(
        4, group_size, lambda rows: _rows(words, rows), layer.floats("scales", (groups, layer.N)).T, zeros
    )
