"""The default's column scales: where they are found, what they gain, and that one kernel never mixes two sets."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qcompile
from qcompile import passes
from qcompile.backend import store, tripwire
from qcompile.formats.format import Format
from qcompile.kernels import fusion
from qcompile.passes import merge_linears
from qcompile.quantizers.rounding import round_to_nearest
from qcompile.testing import assert_matches, twin_of
from support import DEVICE, Function, compiled, quantized, randn, relative_error, tiny_llama


def gated():
    def body(m, x):
        h = m.norm(x)
        return m.down(F.silu(m.gate(h)) * m.up(h))

    linears = {name: nn.Linear(128, 128, bias=False) for name in ("gate", "up", "down")}
    model = Function(body, norm=nn.RMSNorm(128, 1e-5), **linears).to(DEVICE)
    model.norm.weight.data.uniform_(0.5, 2)
    return model


def scales(model):
    packed = {name: each for name, each in model.named_parameters() if isinstance(each, qcompile.QuantizedWeight)}
    return {name.split(".")[-2]: each.column_scale for name, each in packed.items() if each.format.column_scaled}


def min_max(weight, group):
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    step = ((high - low) / 15).bfloat16().float()
    zero = (-low / step).round()
    return (((groups / step).round() + zero).clamp(0, 15).sub(zero) * step).flatten(1)


@pytest.mark.parametrize(
    ("family", "groups"),
    [
        ("Llama", [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"], ["down_proj"]]),
        ("Gemma2", [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"], ["down_proj"]]),
        ("Phi3", [["qkv_proj"], ["gate_up_proj"], ["down_proj"]]),
        ("GPT2", [["c_attn"], ["c_fc"], ["c_proj"]]),
    ],
)
def test_linears_after_a_norm_or_an_activation_share_scales_by_input(family, groups):
    found = scales(quantized(tiny_llama(family=family, num_hidden_layers=1)))
    assert sorted(found) == sorted(name for group in groups for name in group)
    assert all(torch.equal(found[name], found[group[0]]) for group in groups for name in group)
    assert all(0 < each.min() < each.max() == 1 for each in found.values())


def test_an_unknown_input_and_formats_that_gain_nothing_get_none():
    model, x = gated(), randn(2, 128)
    assert not scales(quantized(model, x, scheme="int8")) | scales(quantized(model, x, scheme="w8a8-global"))
    mixed = Function(lambda m, x: m.b(m.a(x).softmax(-1)), a=nn.Linear(128, 128), b=nn.Linear(128, 128)).to(DEVICE)
    assert not scales(quantized(mixed, x))


@pytest.mark.parametrize("sign", ["small weights", "a large gain", "large producers"])
@torch.no_grad()
def test_each_sign_of_a_large_input_lowers_the_error(sign):
    model, x = gated(), randn(256, 128)
    if sign == "small weights":
        x[:, ::32] *= 30
        model.up.weight[:, ::32] /= 15
    elif sign == "a large gain":
        model.norm.weight[::32] *= 30
    else:
        model.up.weight[0] *= 30
        model.down.weight.normal_(std=0.05)
    names = ["down"] if sign == "large producers" else ["up"]
    ours, plain, twin = copy.deepcopy(model), copy.deepcopy(model), twin_of(model, x)
    for name in names:
        getattr(ours, name).weight.copy_(getattr(twin, name).weight)
        getattr(plain, name).weight.copy_(min_max(getattr(model, name).weight, 128))
    assert relative_error(ours(x), model(x)) < 0.75 * relative_error(plain(x), model(x))


@given(st.sampled_from([32, 64, 128]), st.floats(0.5, 3), st.floats(-20, 20), st.floats(-2, 2))
def test_the_search_is_never_worse_than_rounding(group, power, exponent, offset):
    weight = (torch.randn(32, 256).abs() ** power * torch.randn(32, 256).sign() + offset) * 10**exponent
    searched = round_to_nearest(weight, Format(4, 32, 256, group)).dequantize()
    assert relative_error(searched, weight) <= relative_error(min_max(weight, group), weight)


@pytest.mark.parametrize("flaw", [0.0, 1e30, torch.nan])
@torch.no_grad()
def test_odd_gains_and_dead_rows_give_usable_scales(flaw):
    model = gated()
    model.norm.weight[3], model.up.weight[5], model.down.weight[:, 7] = flaw, 0, 0
    small = quantized(model, randn(1, 128))
    for name in ("gate", "up", "down"):
        assert relative_error(getattr(small, name).weight.dequantize(), getattr(model, name).weight) < 0.5


EDITS = {
    "the gain": lambda model: model.norm.weight.data[::3].mul_(4),
    "a new gain": lambda model: setattr(model.norm, "weight", nn.Parameter(randn(128))),
    "a sibling or producer": lambda model: model.up.weight.data[::5, ::3].mul_(6),
}


@pytest.mark.parametrize("trains", [False, True])
def test_the_backend_follows_whatever_the_codes_depend_on(trains):
    model, x = gated(), randn(2, 128)
    fast = compiled(model)
    for edit in (lambda model: None, *EDITS.values()):
        edit(model)
        with torch.set_grad_enabled(trains):
            y = fast(x)
        assert_matches(twin_of(model, x), lambda _, y=y: y, x, layers=4)
    if trains:
        y.sum().backward()
        assert model.norm.weight.grad.any()


@torch.no_grad()
def test_reading_a_gain_costs_no_checksum(monkeypatch):
    model, x = gated(), randn(2, 128)
    fast = compiled(model)
    expected = fast(x)
    monkeypatch.setattr(tripwire, "checksum", None)
    monkeypatch.setattr(store, "pack", None)
    assert torch.equal(fast(x), expected)


@torch.no_grad()
def test_weights_from_two_models_are_never_run_with_one_set_of_scales():
    x = randn(2, 128)
    model, other = quantized(gated(), x), quantized(gated(), x)
    fast = compiled(model)
    fast(x)
    model.up.load_state_dict(other.up.state_dict())
    with pytest.raises(RuntimeError, match=r"gate\.weight and up\.weight into one kernel, but their column scales or"):
        fast(x)
    assert "not fused, their column scales differ" in str(qcompile.explain(model, x))
    torch.compiler.reset()
    assert_matches(twin_of(model), compiled(model), x, layers=4)


def test_the_plan_refuses_a_merge_of_different_scales(monkeypatch):
    x = randn(2, 128)
    model = quantized(gated(), x)
    model.up = quantized(gated(), x).up
    program = qcompile.capture(model, x)
    passes.plan_weights(program)
    passes.run(program, passes.REWRITE)
    monkeypatch.setitem(merge_linears.__globals__, "_refusal", lambda *_: None)
    with pytest.raises(qcompile.InvalidExecutionPlan, match=fusion.COLUMNS_DIFFER):
        passes.run(program, [merge_linears])


@torch.no_grad()
def test_loaded_floats_get_the_codes_of_quantize_and_a_part_of_them_keeps_the_scales():
    x, floats = randn(2, 128), gated()
    model = copy.deepcopy(quantized(gated(), x))
    before = copy.deepcopy(scales(model))
    model.load_state_dict({"up.weight": floats.up.weight}, strict=False)
    assert all(torch.equal(before[name], each) for name, each in scales(model).items())
    assert relative_error(model.up.weight.dequantize(), floats.up.weight) < 0.09
    nn.Sequential(model).load_state_dict(nn.Sequential(floats).state_dict())
    assert torch.equal(model(x), quantized(floats, x)(x))
    assert not qcompile.dequantize(model)._load_state_dict_pre_hooks


@torch.no_grad()
def test_w8a8_stays_accurate_beside_an_outlier_that_no_weight_shows():
    model, x = Function(lambda m, x: m.fc(F.rms_norm(x, [256])), fc=nn.Linear(256, 64)).to(DEVICE), randn(64, 256)
    x[:, 7] = 80
    mixed, plain = (quantized(model, x, scheme=scheme) for scheme in ("w8a8", "w8a8-global"))
    assert relative_error(mixed(x), model(x)) < 0.5 * relative_error(plain(x), model(x))
    assert relative_error(copy.deepcopy(qcompile.dequantize(mixed))(x), mixed(x)) < 0.004
    assert_matches(qcompile.dequantize(mixed), compiled(mixed), x)


@pytest.mark.parametrize("N", [257, 300, 513])
def test_a_few_rows_past_the_last_block_leave_the_scales_calm(N):
    model = nn.Sequential(nn.LayerNorm(1024), nn.Linear(1024, N)).to(DEVICE)
    weight = nn.init.normal_(model[1].weight).detach()
    found = twin_of(model, randn(2, 1024))[1].weight
    assert relative_error(found, weight) < relative_error(min_max(weight, 128), weight)


def test_autocast_changes_no_code():
    model, x = gated(), randn(2, 128)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        under = quantized(model, x, scheme="w8a8")
    assert torch.equal(under.up.weight.dequantize(), quantized(model, x, scheme="w8a8").up.weight.dequantize())
