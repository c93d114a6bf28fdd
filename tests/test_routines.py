"""A call that repeats an earlier one's sizes skips the choice of kernels, and must give what that choice would."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from qcompile import QuantizedWeight, ops
from qcompile.formats.format import Format
from qcompile.kernels import dispatch, routines
from qcompile.kernels.fusion import Epilogue, Layer, Norm
from support import DEVICE, randn, random_weight, scheme_format

DTYPE = torch.half


class Gated:
    def __init__(self, scheme="int4", count=2):
        self.format, self.count, self.runs = replace(scheme_format(scheme, 32, 64), column_scaled=True), count, 0

    def arguments(self, rows):
        parts = [part for _ in range(self.count) for part in random_weight(self.format).tensors]
        biases = [randn(32, dtype=DTYPE) for _ in range(self.count)]
        return [randn(1, rows, 64, dtype=DTYPE), parts, biases, randn(64, dtype=DTYPE), 1e-5]

    def __call__(self, x, parts, biases, gain, eps):
        self.runs, each = self.runs + 1, len(parts) // self.count
        layers = [Layer(self.format, parts[i * each : (i + 1) * each], biases[i]) for i in range(self.count)]
        return dispatch.fused_linear(x, layers, Norm("rms", eps, gain), Epilogue("silu", 0))

    def check(self, *arguments, **settings):
        """Whether the call followed a routine."""
        before, (found,) = self.runs, routines.follow(self, *arguments, **settings)
        followed = self.runs == before
        assert torch.equal(found, self(*arguments, **settings)[0])
        return followed


@pytest.mark.parametrize("rows", [1, *[pytest.param(rows, marks=pytest.mark.gpu) for rows in (40, 700)]])
@pytest.mark.parametrize("scheme", ["int4", *[pytest.param(each, marks=pytest.mark.gpu) for each in ("fp8", "e8p")]])
def test_a_routine_takes_the_new_calls_tensors_and_keeps_none(scheme, rows):
    gated = Gated(scheme)
    first = gated.arguments(rows)
    assert not gated.check(*first)
    gated.check(*first)
    held, first = [weakref.ref(first[0].untyped_storage()), weakref.ref(first[1][0].untyped_storage())], None
    gc.collect()
    assert [each() for each in held] == [None, None]
    assert gated.check(*gated.arguments(rows))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_sizes_settings_and_layouts_choose_again(mode):
    gated = Gated()
    with mode():
        x, *others, eps = gated.arguments(2)
        assert [gated.check(x, *others, eps) for _ in range(3)][::2] == [False, True]
        assert not gated.check(x[:, :1].clone(), *others, eps)
        assert not gated.check(x, *others, 4.0)
        for odd in (x.mT.contiguous().mT, randn(129, dtype=DTYPE)[1:].view_as(x)):
            assert not any(gated.check(odd.mul_(2), *others, eps) for _ in range(3))


def test_a_call_on_one_tensor_twice_or_on_pieces_leaves_no_routine():
    gated = Gated()
    x, parts, biases, *others = gated.arguments(1)
    assert not gated.check(x, parts, biases[:1] * 2, *others)
    assert [gated.check(x, parts, biases, *others) for _ in range(2)] == [False, True]
    halves = Gated(count=1)
    assert not any(halves.check(*halves.arguments(1)) for _ in range(3))


def test_an_eager_linear_is_the_op_to_whatever_watches():
    packed = random_weight(Format(4, 32, 64, 32, "tiled" if DEVICE.type == "cuda" else "cpu"))
    weight, x, bias = QuantizedWeight(packed, torch.float32), randn(3, 64), randn(32)
    for pre_dispatch in (False, True):
        graph = make_fx(lambda x: F.linear(x, weight), pre_dispatch=pre_dispatch)(x).graph
        assert graph.find_nodes(op="call_function", target=ops.linear)
    assert F.linear(x, weight, bias.requires_grad_()).requires_grad
    assert F.linear(x.clone().requires_grad_(), weight).requires_grad
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert F.linear(x, weight).dtype == torch.bfloat16
    assert torch.equal(F.linear(torch._neg_view(x), weight), F.linear(-x, weight))
