"""Makes ONNX Runtime's grouped-query attention of a causal decoder's, with its rotary embedding as one op before it.

    keys = cat([past_keys[:, :, :length], rotary(k)], 2); the same of the values
    scaled_dot_product_attention(rotary(q), repeat(keys), repeat(values), mask)
        ->  GroupQueryAttention(RotaryEmbedding(q), RotaryEmbedding(k), v, past_keys, past_values, attention_bias=mask)

Left alone, that operator takes all padding to be on the right. So it is told that there is none, and gets the mask.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.passes.fuse_attention import unrepeated
from qcompile.passes.matching import CASTS, first, is_last_axis, is_number, is_tensor, swaps_heads
from qcompile.passes.rotary import find_rotary
from qcompile.plan.program import Fusion, Program, arguments, aten, same_shape, value
from qcompile.plan.views import packet

RESHAPES = (aten.view, aten.reshape, aten.contiguous, aten.clone)


def _side_by_side(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _half(table: Tensor, like: Tensor) -> Tensor:
    return table[..., : table.shape[-1] // 2].flatten(1, -2).expand(like.shape[0], -1, -1)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    sizes: dict[str, Any] = {"num_heads": heads, "rotary_embedding_dim": 2 * cos.shape[-1]}
    return torch.onnx.ops.symbolic("RotaryEmbedding", [x, cos, sin], sizes, dtype=x.dtype, shape=x.shape)


def _mask_inputs(mask: Tensor, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    total = torch.full((), mask.shape[3], dtype=torch.int32)
    bias = torch.where(mask, 0.0, torch.finfo(like.dtype).min).to(like.dtype)
    return (total - 1).expand(like.shape[0]), total, bias


def _attend(given: list[Tensor], masks: tuple[Tensor, ...], heads: int, scale: float) -> Any:
    (q, _, _, keys, _), (lengths, total, bias) = given, masks
    sizes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": keys.shape[1], "scale": scale}
    present = (*keys.shape[:2], bias.shape[3], keys.shape[3])
    return torch.onnx.ops.symbolic_multi_out(
        "com.microsoft::GroupQueryAttention", [*given, lengths, total, None, None, None, bias], sizes,  # type: ignore[list-item]
        dtypes=[q.dtype] * 3, shapes=[q.shape, present, present], version=1,
    )  # fmt: skip


def _has_equal_halves(node: Any) -> bool:
    while (
        packet(node) in (*CASTS, aten.cos, aten.sin)
        or (packet(node) is aten.mul and is_number(node.args[1]))
        or (packet(node) is aten.unsqueeze and node.args[1] == 1)
    ):
        node = first(node)
    is_join = packet(node) is aten.cat and is_last_axis(node, arguments(node)["dim"])
    return is_join and len(first(node)) == 2 and first(node)[0] is first(node)[1]


def _grown(read: Node) -> tuple[Node, Node, Node] | None:
    """A cache with its new entries; the input that holds the old ones; and the new ones."""
    cache = unrepeated(read)
    if packet(cache) is not aten.cat or arguments(cache)["dim"] not in (2, -2) or len(first(cache)) != 2:
        return None
    old, new = first(cache)
    is_start = packet(old) is aten.narrow and old.args[1:3] == (2, 0) and first(old).op == "placeholder"
    return (cache, first(old), new) if is_start and any(user.op == "output" for user in cache.users) else None


class _Builder:
    def __init__(self, program: Program, opset: int) -> None:
        self.program, self.opset = program, opset
        self.shared: dict[tuple[object, ...], Node] = {}

    def call(self, at: Node, function: Any, *args: Any) -> Node:
        return self.program.insert(at, function, *args)

    def once(self, at: Node, function: Any, source: Node, like: Node) -> Node:
        if (function, source) not in self.shared:
            self.shared[function, source] = self.call(at, function, source, like)
        return self.shared[function, source]

    def flat(self, at: Node, x: Node) -> Node:
        """`[B, heads, S, D]` as `[B, S, heads * D]`, which it mostly was before."""
        B, heads, S, D = value(x).shape
        rotary = find_rotary(x) if self.opset >= 23 else None
        tables: tuple[Node, ...] = (rotary.cos, rotary.sin) if rotary else ()
        if rotary and all(_has_equal_halves(each) and same_shape(value(each).shape[1:3], (1, S)) for each in tables):
            source = self.flat(at, rotary.x)
            # From before their head axis, where the layers share them.
            tables = tuple(first(each) if packet(each) is aten.unsqueeze else each for each in tables)
            return self.call(at, _rotary, source, *(self.once(at, _half, each, source) for each in tables), heads)
        if (
            swaps_heads(x)
            and packet(first(x)) in RESHAPES
            and same_shape(value(first(first(x))).shape, (B, S, heads * D))
        ):
            return first(first(x))
        return self.call(at, _side_by_side, x)


def _flat_result(node: Node) -> Node | None:
    """The node that puts an attention's heads side by side, if nothing else reads it on the way."""
    (B, heads, S, D), swaps = value(node).shape, 0
    while len(node.users) == 1:
        before, node = value(node).shape, next(iter(node.users))
        if swaps_heads(node):
            swaps += 1
        elif packet(node) not in RESHAPES:
            return None
        elif swaps == 1 and same_shape(value(node).shape, (B, S, heads * D)):
            return node
        elif not same_shape(value(node).shape, before):
            return None
    return None


def _refusal(given: dict[str, Any], keys: Any, values: Any) -> str | None:
    mask, query = given["attn_mask"], value(given["query"])
    if not keys or not values:
        return "its keys and values are not its own cache's"
    if (
        not is_tensor(mask)
        or value(mask).dtype != torch.bool
        or not same_shape(value(mask).shape[1:3], (1, query.shape[2]))
    ):
        return "it has no boolean mask for each position"
    if given["dropout_p"] or given["is_causal"] or not (given["scale"] is None or is_number(given["scale"])):
        return "it has dropout, the causal flag, or a scale that varies"
    return (
        None
        if query.shape[3] % 8 == 0 and query.shape[3] == value(values[0]).shape[3]
        else "its heads have an odd width"
    )


def fuse_grouped_attention(program: Program, opset: int) -> None:
    build = _Builder(program, opset)
    for node in program.calls(aten.scaled_dot_product_attention.default):
        given = arguments(node)
        keys, values = _grown(given["key"]), _grown(given["value"])
        refusal = _refusal(given, keys, values)
        readers = (user for each in (keys, values) if each for user in each[0].users)
        if not refusal and any(user < node and user.op != "output" and not _feeds(user, node) for user in readers):
            refusal = "its cache has a second reader"
        program.fusions.append(Fusion("grouped attention", node.name, refusal))
        if refusal or not keys or not values:
            continue
        _, heads, _, D = value(node).shape
        flat = [build.flat(node, each) for each in (given["query"], keys[2], values[2])]
        masks = build.once(node, _mask_inputs, given["attn_mask"], flat[0])
        fused = build.call(node, _attend, [*flat, keys[1], values[1]], masks, heads, float(given["scale"] or D**-0.5))
        y, *presents = (build.call(node, operator.getitem, fused, i) for i in range(3))
        result = _flat_result(node)
        program.replace(result or node, y if result else build.call(node, _by_head, y, heads))
        if not node._erased:  # since it could have dropout, it does not count as pure
            program.erase(node)
        for (cache, _, _), present in zip((keys, values), presents, strict=True):
            present.meta["val"] = value(cache)
            program.replace(cache, present)


def _feeds(user: Node, attention: Node) -> bool:
    """Whether a node serves only that attention."""
    return user is attention or (bool(user.users) and all(_feeds(each, attention) for each in user.users))
