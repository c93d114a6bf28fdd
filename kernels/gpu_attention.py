"""The launcher of decode attention."""

from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.formats.bits import ceil_div
from qcompile.kernels.attention import finish_kernel, split_kernel
from qcompile.kernels.attention_tuned import tuned_split_kernel
from qcompile.kernels.fusion import Attention
from qcompile.kernels.launch import Card, Launch, card_of, constants
from qcompile.kernels.tiles import attention_tile, power_of_two


class Heads(NamedTuple):
    queries: int
    group: int  # query heads to a key head
    width: int
    padded: int
    rotated: int  # leading columns of a head
    normed: bool
    plus_one: bool


def _rows(tensor: Tensor) -> tuple[Tensor, int]:
    """A tensor whose entries along the batch axis are each contiguous, and the stride between them."""
    tensor = tensor if tensor[0].is_contiguous() else tensor.contiguous()
    return tensor, tensor.stride(0) if len(tensor) > 1 else 0


def launches(card: Card, y: Tensor, step: Attention) -> list[Launch]:
    (B, key_heads, L, width), count = step.keys.shape, step.query.shape[1]
    (query, query_stride), (key, key_stride), (value, value_stride), (mask, mask_stride) = map(
        _rows, (step.query, step.key, step.value, step.mask.view(torch.uint8))
    )
    cos, sin, query_gain, key_gain = (
        None if tensor is None else tensor.contiguous()
        for tensor in (step.cos, step.sin, step.query_gain, step.key_gain)
    )
    rotated = 0 if cos is None else cos.shape[-1]
    table_stride = rotated if cos is not None and len(cos) > 1 else 0
    padded = max(power_of_two(width), 64)
    heads = Heads(count, count // key_heads, width, padded, rotated, step.eps is not None, step.plus_one)
    tile = attention_tile(card, B * key_heads, L, width, y.itemsize)
    means, logs = (y.new_empty((B * count * tile.splits, size), dtype=torch.float32) for size in (width, 1))
    tensors = (means, logs, step.keys, step.values, step.position, mask, query, query_gain, cos, sin)
    shared = (*tensors, mask_stride, query_stride, table_stride, step.eps or 0.0, step.scale, L, constants(heads))
    split = Launch(
        tuned_split_kernel if tile.tuned else split_kernel,
        (B, key_heads * ceil_div(heads.group, tile.rows), tile.splits),
        (*shared, tile.block, tile.rows, card.chains),
        {
            "num_warps": tile.block // 16 if tile.tuned else 4,
            "num_stages": 2,
            "maxnreg": 168 if padded <= 128 and tile.tuned else 255,
            "launch_pdl": card.chains,
        },
    )
    most = max(power_of_two(tile.splits), 8)
    finish = Launch(
        finish_kernel,
        (B, count),
        (y, key, value, key_gain, key_stride, value_stride, tile.splits, *shared, most, card.chains),
        # `debug` keeps the check of the position.
        {"num_warps": most // 8, "launch_pdl": card.chains, "debug": True, "sanitize_overflow": False},
    )
    return [split, finish]


def attention(step: Attention) -> Tensor:
    y = step.query.new_empty(step.query.shape)
    for launch in launches(card_of(y.device), y, step):
        launch.run()
    return y
