"""Makes one op of a decode step's attention over a static KV cache.

    q, k = rotary(norm(q)), rotary(norm(k))                       the norms and the rotation are optional
    keys[:, :, position] = k; values[:, :, position] = v
    scaled_dot_product_attention(q, repeat(keys), repeat(values), mask)
        ->  qcompile.attention(q, k, v, keys, values, position, mask, scale, cos=cos, sin=sin, ...)

A norm or a rotation of another kind stays in the graph, ahead of the op.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from qcompile import ops
from qcompile.passes.matching import between, first, in_dtype, is_number, is_size, is_tensor, obstacle, swaps_heads
from qcompile.passes.norms import FoundNorm, find_norm
from qcompile.passes.rotary import find_rotary
from qcompile.plan.program import Fusion, Program, arguments, aten, same_shape, value
from qcompile.plan.views import packet

KIND = "attention"


class Write(NamedTuple):
    node: Node
    cache: Node
    position: Node
    new: Node


def unrepeated(node: Node) -> Node:
    """A cache before each of its heads was repeated for a group of queries."""
    if node.target is aten.repeat_interleave.self_int and arguments(node)["dim"] in (1, -3):
        return first(node)
    if packet(node) not in (aten.reshape, aten.view) or packet(wide := first(node)) is not aten.expand:
        return node
    if packet(narrow := first(wide)) is not aten.unsqueeze or narrow.args[1] not in (2, -3) or value(narrow).ndim != 5:
        return node
    B, heads, L, D = value(first(narrow)).shape
    group = value(wide).shape[2]
    fits = same_shape(value(wide).shape, (B, heads, group, L, D)) and same_shape(
        value(node).shape, (B, heads * group, L, D)
    )
    return first(narrow) if fits else node


def _as_write(node: Node) -> Write | None:
    if node.target is aten.index_copy_.default and node.args[1] in (2, -2):
        return Write(node, first(node), *node.args[2:])  # type: ignore[arg-type]
    if node.target is aten.index_put_.default and not arguments(node)["accumulate"]:
        *leading, position = arguments(node)["indices"]
        if leading == [None, None] and value(position).dtype == torch.int64:
            return Write(node, first(node), position, arguments(node)["values"])
    return None


def _write(read: Node, attention: Node) -> Write | str:
    source = unrepeated(read)
    cache = first(source) if _as_write(source) else source
    writes = [write for user in cache.users if (write := _as_write(user)) and write.cache is cache and user < attention]
    if cache.op not in ("placeholder", "get_attr") or len(writes) != 1:
        return "its keys and values are not a static cache with one new entry"
    (write,) = writes
    B, heads, _, D = value(cache).shape
    if not same_shape(value(write.new).shape, (B, heads, 1, D)) or not same_shape(value(write.position).shape, (1,)):
        return "more than one position is written to the cache"
    inner = between([read], [cache]) | {write.node, attention}
    readers = (user for node in inner - {attention} | {cache} for user in node.users if user not in inner)
    if any(user < attention and packet(user) is not aten.sym_size for user in readers):
        return "the cache has a second reader before it"
    if any(user not in inner for node in inner - {attention, write.node, cache} for user in node.users):
        return "the repeated cache has a second reader"
    return write


def _refusal(given: dict[str, Any], keys: Write, values: Write) -> str | None:
    query, mask, cache = value(given["query"]), given["attn_mask"], value(keys.cache)
    if given["dropout_p"] != 0 or given["is_causal"]:
        return "it has dropout, or the causal flag"
    if not is_tensor(mask) or value(mask).dtype != torch.bool:
        return "it has no boolean mask"
    if not any(same_shape(value(mask).shape, (B, 1, 1, cache.shape[2])) for B in (1, cache.shape[0])):
        return "its mask is not one row for each sequence"
    if not (is_number(given["scale"]) or (given["scale"] is None and type(query.shape[3]) is int)):
        return "its scale is not a constant"
    if keys.position is not values.position or keys.cache is values.cache:
        return "its keys and values are not written side by side"
    same_heads = given["enable_gqa"] or same_shape(value(given["key"]).shape[1:2], query.shape[1:2])
    same_shapes = same_shape(cache.shape, value(values.cache).shape) and same_shape(cache.shape[:1], query.shape[:1])
    if not same_heads or not same_shapes or not same_shape(value(given["key"]).shape, value(given["value"]).shape):
        return "its queries, keys and values differ in shape"
    return None if cache.dtype == query.dtype == value(values.cache).dtype else "the cache has another dtype"


def _rotated(pair: list[Node]) -> tuple[list[Node], dict[str, Any]]:
    query, key = map(find_rotary, pair)
    if not query or not key or query[1:] != key[1:]:
        return pair, {}
    if not all(same_shape(value(found.x).shape, value(x).shape) for found, x in zip((query, key), pair, strict=True)):
        return pair, {}
    return [query.x, key.x], {"cos": query.cos, "sin": query.sin}


def _head_norm(x: Node) -> FoundNorm | None:
    norm = find_norm(first(x) if swaps_heads(x) else x)
    if norm is None or norm.kind != "rms" or norm.shift is not None:
        return None
    source = in_dtype(norm.x, value(x).dtype)
    return replace(norm, x=source) if source else None


def _normed(pair: list[Node]) -> tuple[list[Node], dict[str, Any]]:
    query, key = map(_head_norm, pair)
    if not query or not key or (query.eps, query.plus_one) != (key.eps, key.plus_one):
        return pair, {}
    given = {"query_gain": query.gain, "key_gain": key.gain, "plus_one": query.plus_one}
    return [query.x, key.x], {"eps": float(query.eps)} | {name: item for name, item in given.items() if item}


def _fuse(program: Program, node: Node) -> str | None:
    given = arguments(node)
    keys, values = _write(given["key"], node), _write(given["value"], node)
    if isinstance(keys, str) or isinstance(values, str):
        return keys if isinstance(keys, str) else str(values)
    if refusal := _refusal(given, keys, values):
        return refusal
    unrotated, rotation = _rotated([given["query"], keys.new])
    raw, norm = _normed(unrotated)
    sources = [*raw, *(item for item in (rotation | norm).values() if isinstance(item, Node))]
    prepared = between([given["query"], keys.new], sources) - set(sources)
    if refusal := obstacle(prepared | {keys.node, values.node, node}, keys.position):
        return refusal
    for i, x in enumerate(unrotated):
        if norm and swaps_heads(x):
            raw[i] = program.insert(node, aten.transpose.int, raw[i], 1, 2, val=value(raw[i]).transpose(1, 2))
    scale = value(given["query"]).shape[3] ** -0.5 if given["scale"] is None else float(given["scale"])
    tensors = (*raw, values.new, keys.cache, values.cache, keys.position, given["attn_mask"])
    fused = program.insert(node, ops.attention, *tensors, scale)
    fused.kwargs = rotation | norm
    program.replace(node, fused)
    for write in (values, keys):
        program.replace(write.node, write.cache)
    return None


def fuse_attention(program: Program) -> None:
    for node in program.calls(aten.scaled_dot_product_attention.default):
        shapes = [value(tensor).shape for tensor in node.args[:3]]  # type: ignore[arg-type]
        if all(len(shape) == 4 for shape in shapes) and is_size(shapes[0][2], 1):
            stack = list(node.meta.get("nn_module_stack", {}).values())
            where = stack[-1][0] if stack and stack[-1][0] else node.name
            program.fusions.append(Fusion(KIND, where, _fuse(program, node)))
