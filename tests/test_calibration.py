"""`calibration` and `bits`."""

import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qcompile
from qcompile.calibration import samples
from qcompile.calibration.budget import spend
from qcompile.formats.format import SCHEMES
from qcompile.plan.report import average_bits
from qcompile.quantizers import moments
from qcompile.testing import assert_matches
from support import DEVICE, Function, compiled, formats, mlp, quantized, randn, relative_error, tiny_llama


def correlated(count, rows=128, width=128):
    """Inputs that lie near a few directions, which is where error feedback gains."""
    basis = randn(12, width)
    return [randn(rows, 12) @ basis + 0.2 * randn(rows, width) for _ in range(count)]


@torch.no_grad()
def weight_error(small, model, x):
    """Of the weights alone: inputs are not rounded."""
    floats = {name: each.dequantize() for name, each in small.named_parameters() if name in formats(small)}
    return relative_error(torch.func.functional_call(model, floats, x), model(x))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_calibration_lowers_the_error_of_every_scheme_on_other_inputs(scheme):
    model, (held_out, *given) = mlp(), correlated(9)
    plain, fitted = quantized(model, held_out, scheme=scheme), quantized(model, calibration=iter(given), scheme=scheme)
    assert weight_error(fitted, model, held_out) < 0.5 * weight_error(plain, model, held_out)
    assert_matches(qcompile.dequantize(fitted), fitted, held_out, layers=2)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: x @ m.w,
        lambda m, x: torch.addmm(x[0], x, m.w),
        lambda m, x: (m.w @ x.T).T,
        lambda m, x: torch.einsum("bk,nk->bn", x, m.w),
        lambda m, x: x.view(4, -1, 128).transpose(0, 1) @ m.w.t(),
        lambda m, x: F.linear(x.bfloat16(), m.w.bfloat16()).float(),
        lambda m, x: F.linear(F.linear(x, m.w) / 2 + x, m.w),
    ],
    ids=["transposed", "addmm", "on the left", "einsum", "batched", "cast", "twice"],
)
def test_calibration_finds_each_spelling(body):
    model, (held_out, *given) = Function(body, w=(128, 128)).to(DEVICE), correlated(9)
    plain, fitted = quantized(model, held_out), quantized(model, calibration=given)
    assert weight_error(fitted, model, held_out) < 0.9 * weight_error(plain, model, held_out)


@pytest.mark.parametrize("scheme", ["int4", "nf4", "w4a8", "sparse4"])
def test_rows_make_up_for_each_other_where_the_output_reads_few_directions(scheme, monkeypatch):
    monkeypatch.setattr(moments, "WIDEST_COUPLING", 128)  # two bands, the second mostly padding
    reads = randn(203, 6)
    model = Function(lambda m, x: m.a(x) @ reads, a=nn.Linear(100, 203, bias=False)).to(DEVICE)
    held_out, *given = (randn(256, 100) for _ in range(9))
    plain, fitted = quantized(model, held_out, scheme=scheme), quantized(model, calibration=given, scheme=scheme)
    assert weight_error(fitted, model, held_out) < 0.7 * weight_error(plain, model, held_out)


def test_rows_of_the_input_that_the_output_ignores_count_for_little():
    model, (held_out, *given) = Function(lambda m, x: m.a(x)[:64], a=nn.Linear(128, 128)).to(DEVICE), correlated(9, 64)
    noisy = [torch.cat([each, 3 * randn(64, 128)]) for each in given]
    fitted = quantized(model, calibration=noisy)
    assert weight_error(fitted, model, held_out) < 0.5 * weight_error(quantized(model, held_out), model, held_out)


@pytest.mark.parametrize("kind", ["one row", "zeros", "dead inputs", "one row repeated"])
def test_poor_samples_less_than_double_the_error_on_other_inputs(kind):
    model, x = mlp(), randn(256, 128)
    sample = {"one row": x[:1], "zeros": x * 0, "dead inputs": x * (x[0] > 0), "one row repeated": x[:1].repeat(999, 1)}
    fitted = quantized(model, calibration=[sample[kind]])
    assert weight_error(fitted, model, x) < 2 * weight_error(quantized(model, x), model, x)


def test_samples_may_take_different_ways_and_leave_some_weights_unreached():
    layers = {name: nn.Linear(128, 128) for name in "abcd"}
    model = Function(lambda m, x: m.d(m.a(x) if len(x) > 99 else m.b(x) if len(x) > 9 else m.c(x)), **layers).to(DEVICE)
    x, *given = correlated(9)
    examples = [x, x[:50], x[:2]]
    plain, fitted = quantized(model, examples), quantized(model, examples, calibration=given + [g[:99] for g in given])
    assert all(weight_error(fitted, model, each) < 0.6 * weight_error(plain, model, each) for each in examples[:2])
    assert torch.equal(fitted.c.weight.dequantize(), plain.c.weight.dequantize())


def test_a_model_that_writes_its_own_samples_is_repeatable_fused_and_otherwise_untouched(monkeypatch):
    monkeypatch.setattr(samples, "OWN_TEXTS", 3)
    monkeypatch.setattr(samples, "WINDOW", 24)
    model = tiny_llama(num_hidden_layers=1, attention_dropout=0.5).train()
    state, threads = torch.get_rng_state(), threading.enumerate()
    first = quantized(model, calibration="self")
    assert torch.equal(state, torch.get_rng_state())
    assert first.training
    assert not [each for each in threading.enumerate() if each not in threads and "_work" in each.name]
    with torch.inference_mode():
        torch.manual_seed(1)
        second = quantized(model, calibration="self")
    torch.testing.assert_close(*(qcompile.dequantize(each).state_dict() for each in (first, second)), rtol=0, atol=0)
    assert "not fused" not in str(qcompile.explain(first.eval()))
    assert_matches(qcompile.dequantize(first), compiled(first), torch.randint(320, (1, 9), device=DEVICE), layers=4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"calibration": []}, ValueError, "empty"),
        ({"calibration": "slef"}, ValueError, 'calibration is "self", or a list'),
        ({"calibration": "self"}, ValueError, "needs a decoder that generates text"),
        ({"calibration": ["some text"]}, ValueError, "Pass example inputs instead"),
        ({"calibration": [3]}, TypeError, "an example is a tensor"),
        ({"calibration": itertools.repeat(torch.ones(1, 128))}, ValueError, "at most 1024"),
        ({"calibration": [torch.ones(2, 128), torch.ones(2, 5)]}, RuntimeError, "shape"),
        ({"calibration": [torch.full((2, 128), torch.nan)]}, ValueError, "NaN or infinite values at 0.weight"),
        ({"bits": "4"}, ValueError, "positive number"),
        ({"bits": torch.nan}, ValueError, "positive number"),
        ({"bits": 4, "scheme": "int8"}, ValueError, "takes no scheme"),
        ({"bits": 2}, ValueError, r"the least for this model is 2\.15"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(arguments, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        qcompile.quantize(model, randn(1, 128), **arguments)
    assert not formats(model)


def test_the_backend_points_to_quantize():
    with pytest.raises(Exception, match=r"bits needs the whole model: pass it to qcompile\.quantize"):
        compiled(mlp(), options={"bits": 4})(randn(1, 128))


def test_bits_go_where_the_output_is_sensitive():
    layers = {name: nn.Linear(128, 128) for name in "ab"}
    model = Function(lambda m, x, y: 100 * m.a(x) + m.b(y), **layers).to(DEVICE)
    example = randn(64, 128), randn(64, 128)
    small = quantized(model, example, bits=5.4)
    assert [label[:4] for label in formats(small).values()] == ["int8", "int2"]
    assert 5 < average_bits(small) <= 5.4
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("bits", [3.0, 4.5])
def test_a_budget_is_met_keeps_merged_layers_together_and_honours_overrides(bits):
    small = quantized(tiny_llama(), bits=bits, overrides={"*.0.self_attn.o_proj": {"scheme": "int8"}})
    assert bits - 0.05 < average_bits(small) <= bits
    assert formats(small)["model.layers.0.self_attn.o_proj.weight"] == "int8/g128"
    assert sum(each.kind == "shared input" and not each.declined for each in qcompile.explain(small).fusions) == 4
    assert_matches(qcompile.dequantize(small), small, torch.randint(320, (1, 9), device=DEVICE), layers=8)


@given(st.lists(st.lists(st.tuples(st.integers(1, 30), st.floats(0, 9)), min_size=1), min_size=1), st.integers(0, 60))
def test_spending_stays_in_budget_and_leaves_no_better_step(groups, spare):
    sizes, costs = ([[choice[i] for choice in group] for group in groups] for i in range(2))
    budget = sum(map(min, sizes)) + spare
    chosen = [group[i] for group, i in zip(groups, spend(sizes, costs, budget), strict=True)]
    left = budget - sum(size for size, _ in chosen)
    assert left >= 0
    for group, (size, cost) in zip(groups, chosen, strict=True):
        assert not any(size < other <= size + left and less < cost for other, less in group)
