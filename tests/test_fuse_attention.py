"""Decode attention as one op, beside its near misses."""

import copy

import pytest
import torch
import torch.nn.functional as F

from qcompile import ops, passes
from qcompile.testing import graph_diff
from support import DEVICE, Function, assert_diff, compiled, randn

B, L, D = 2, 12, 16


def rotate(x, cos, sin, sign=torch.neg):
    return x * cos + torch.cat([sign(x[..., D // 2 :]), x[..., : D // 2]], -1) * sin


def repeat(cache):
    return cache[:, :, None].expand(B, 2, 3, L, D).reshape(B, 6, L, D)


def write(cache, position, new):
    return cache.index_copy_(2, position, new)


def assign(cache, position, new):
    cache[:, :, position] = new
    return cache


def layer(rotate=rotate, repeat=repeat, write=write, masked=lambda mask: mask, between=lambda m: 0, **settings):
    def body(m, q, k, v, cos, sin, mask):
        position = torch.arange(1, device=q.device) + m.length
        m.length.add_(1)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        keys, values = write(m.keys, position, k), write(m.values, position, v)
        extra = between(m)
        return F.scaled_dot_product_attention(q, repeat(keys), repeat(values), masked(mask), **settings), extra

    return Function(body, keys=randn(B, 2, L, D), values=randn(B, 2, L, D), length=torch.tensor(4)).to(DEVICE)


def example():
    mask = (torch.arange(L, device=DEVICE) < 7) & (torch.rand(B, 1, 1, L, device=DEVICE) < 0.8)
    return randn(B, 6, 1, D), randn(B, 2, 1, D), randn(B, 2, 1, D), randn(B, 1, 1, D), randn(B, 1, 1, D), mask


def run_compiled(model):
    """Checks two steps and the state after them, and gives the attention's fate and its keyword arguments."""
    seen, plain = [], copy.deepcopy(model)
    fast = compiled(model, options={"passes": [seen.append]})
    with torch.no_grad():
        for inputs in (example(), example()):
            torch.testing.assert_close(fast(*inputs), plain(*inputs), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    (program,) = seen
    return program.fusions[0].declined, [sorted(node.kwargs) for node in program.calls(ops.attention)]


def test_rotation_cache_write_and_attention_become_one_op():
    lines = graph_diff(torch.export.export(layer(), example()), of=passes.fuse_attention).splitlines()
    assert [line for line in lines if line.startswith("+")] == [
        "+ qcompile.attention(f32[2,6,1,16], f32[2,2,1,16], f32[2,2,1,16], f32[2,2,12,16], f32[2,2,12,16], i64[1],"
        " bool[2,1,1,12], 0.25, cos=f32[2,1,1,16], sin=f32[2,1,1,16])"
    ]
    removed = {line[2:].partition("(")[0] for line in lines if line.startswith("-")}
    assert removed >= {"neg", "cat", "index_copy_", "expand", "scaled_dot_product_attention"}


@pytest.mark.parametrize(
    ("changes", "keywords"),
    [
        ({}, ["cos", "sin"]),
        ({"write": assign, "repeat": lambda cache: cache.repeat_interleave(3, dim=1)}, ["cos", "sin"]),
        ({"repeat": lambda cache: cache, "enable_gqa": True, "scale": 0.7}, ["cos", "sin"]),
        ({"rotate": lambda x, cos, sin: rotate(F.rms_norm(x, (D,), eps=0.5), cos, sin)}, ["cos", "eps", "sin"]),
        ({"rotate": lambda x, cos, sin: rotate(x, cos, sin, sign=torch.abs)}, []),
        ({"rotate": lambda x, cos, sin: rotate(x, cos[..., :1], sin)}, []),
    ],
    ids=["plain", "assigned", "grouped", "normed", "another sign", "a broadcast table"],
)
def test_spellings_are_fused_and_another_rotation_stays_ahead_of_the_op(changes, keywords):
    assert run_compiled(layer(**changes)) == (None, [keywords])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"masked": lambda mask: mask.float()}, "it has no boolean mask"),
        ({"masked": lambda mask: mask.repeat(1, 6, 1, 1)}, "its mask is not one row for each sequence"),
        (
            {"repeat": lambda cache: cache.repeat(1, 3, 1, 1)},
            "its keys and values are not a static cache with one new entry",
        ),
        ({"between": lambda m: m.keys.sum()}, "the cache has a second reader before it"),
    ],
)
def test_what_the_kernel_does_not_cover_stays_with_inductor(changes, reason):
    assert run_compiled(layer(**changes)) == (reason, [])


def test_a_prefill_is_left_alone():
    model = Function(lambda m, q: F.scaled_dot_product_attention(q, q, q, is_causal=True))
    assert_diff(model, randn(B, 2, 5, D), passes.fuse_attention, "")


@pytest.mark.parametrize(("between", "moves"), [(lambda m: 0, True), (lambda m: m.length * 2, False)])
def test_a_counters_increment_moves_to_the_end_unless_it_is_read(between, moves):
    seen, model = [], layer(between=between)
    assert run_compiled(copy.deepcopy(model))[0] is None
    with torch.no_grad():
        compiled(model, options={"passes": [seen.append]})(*example())
    assert any(seen[0].calls(torch.ops.aten._foreach_add_.Scalar)) == moves
