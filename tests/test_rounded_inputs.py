"""The schemes that round their inputs to 8 bits."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qcompile
from qcompile import ops
from qcompile.kernels import cpu, gpu
from qcompile.quantizers.rounding import round_to_nearest
from qcompile.testing import assert_matches, tolerance, twin_of
from qcompile.weight import SavedWeight
from support import (
    DEVICE,
    Function,
    assert_rewrite_matches_twin,
    compiled,
    formats,
    quantized,
    randn,
    random_weight,
    relative_error,
    scheme_format,
    tiny_llama,
)

ROUNDING = ["w8a8", "w8a8-global", "fp8", "w4a8"]
PLACES = {"tiled": DEVICE, "cpu": torch.device("cpu")}


def test_w8a8_global_is_switchbacks_formula():
    layer, x = nn.Linear(200, 64, device=DEVICE), randn(20, 200) * torch.logspace(-2, 2, 20, device=DEVICE)[:, None]
    m, r = layer.weight.abs().max(), x.abs().amax(1, keepdim=True)
    exact = (127 * x / r).round() @ (127 * layer.weight / m).round().T * r * m / 127**2 + layer.bias
    model = quantized(layer, x, scheme="w8a8-global")
    assert relative_error(model(x), exact) < tolerance(x.dtype, DEVICE) / 2
    assert relative_error(qcompile.dequantize(model)(x), exact) < 1e-6
    assert relative_error(layer(x), exact) > 0.005


@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([torch.float16, torch.bfloat16, torch.float32]))
def test_the_global_quantizers_are_exact(N, K, dtype):
    weight = randn(K, N, dtype=dtype).T
    weight[0, 0] = weight.abs().max() / 2 if N * K > 1 else 1  # a tie
    exact = (127 * weight.float() / weight.abs().max().float()).round().to(torch.int8)
    (codes, absmax), (turned, again) = qcompile.quantize_global(weight), qcompile.quantize_global_transpose(weight)
    assert absmax.tolist() == again.tolist() == [weight.abs().max().item()]
    assert torch.equal(codes, exact)
    assert torch.equal(turned, exact.T)
    assert codes.is_contiguous() and turned.is_contiguous()
    gpu.round_matrix(turned.zero_().T, weight, absmax)  # the kernel, on a CPU too
    assert torch.equal(turned, exact.T)


def test_the_global_quantizers_round_ties_to_even_and_keep_zeros():
    codes, _ = qcompile.quantize_global(torch.tensor([[-254.0, 1, 3, -5, 0]], device=DEVICE))
    assert codes.tolist() == [[-127, 0, 2, -2, 0]]
    codes, absmax = qcompile.quantize_global_transpose(torch.zeros(3, 5, device=DEVICE))
    assert (codes.tolist(), absmax.tolist()) == ([[0] * 3] * 5, [0])


@pytest.mark.parametrize(
    ("weight", "message"),
    [(torch.ones(3), "matrix"), (torch.ones(0, 3), "not empty"), (torch.full((2, 2), torch.nan), "NaN")],
)
def test_the_global_quantizers_refuse_bad_input(weight, message):
    with pytest.raises(ValueError, match=message):
        qcompile.quantize_global(weight)


@pytest.mark.parametrize("layout", PLACES)
@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("scheme", ROUNDING)
def test_zero_rows_give_zeros_and_nan_stays_in_its_row(scheme, rows, layout):
    floats, x = torch.randn(32, 64, device=PLACES[layout]), torch.randn(rows, 64, device=PLACES[layout]).half()
    floats[5], x[0], x[1, 7] = 0, 0, torch.nan
    for each in (floats * 0, floats):
        weight = round_to_nearest(each, scheme_format(scheme, 32, 64, 32, layout))
        y = ops.linear(x, weight.tensors, weight.format.text, None)
        assert not y[0].any() and not y[2:, 5].any()
        assert y[1].isnan().all() and y[2:].isfinite().all()
        assert y[2:].any() == each.any()


@pytest.mark.parametrize(("scheme", "most"), [("w8a8", 0.01), ("w8a8-global", 0.015), ("fp8", 0.03), ("w4a8", 0.11)])
def test_weights_are_as_close_as_their_grid_allows(scheme, most):
    floats = torch.randn(70, 1000)
    assert relative_error(round_to_nearest(floats, scheme_format(scheme, 70, 1000)).dequantize(), floats) < most


@given(st.floats(-30, 30), st.sampled_from([1, 3, 9]), st.sampled_from([0, 1, -3]))
def test_w4a8_weights_are_whole_int8_numbers_of_their_rows_unit(exponent, power, offset):
    weight = round_to_nearest(
        (torch.randn(16, 256) ** power + offset) * 2**exponent, scheme_format("w4a8", 16, 256, 32)
    )
    _, scale, zero_point = weight.affine(slice(None))
    for values in (weight.dequantize(), scale.float(), -scale.float() * zero_point):
        count = values / weight.parts["unit"][:, None]
        assert torch.equal(count, count.round().clamp(-128, 127))


@pytest.mark.parametrize("features", [(), ("avx512_bf16", "avx512_vnni")])
@pytest.mark.parametrize("rows", [1, 20, 70, 600])
@pytest.mark.parametrize("scheme", ["int4", "int8", "nf4", "sparse4", "e8p3", *ROUNDING])
def test_each_cpu_route_matches_the_reference(scheme, rows, features, monkeypatch):
    monkeypatch.setattr(cpu, "_has", lambda *wanted: bool(set(wanted) & set(features)))
    monkeypatch.setattr(cpu, "PANEL", 1)
    weight, x = random_weight(scheme_format(scheme, 300, 200, 64, "cpu"), PLACES["cpu"]), torch.randn(rows, 200)
    x = x.bfloat16() if scheme in ("nf4", "sparse4", "e8p3") else x  # which otherwise have one route
    canonical = weight.to(x.device, "canonical")
    y, exact = (ops.linear(x, each.tensors, each.format.text, None) for each in (weight, canonical))
    assert relative_error(y, exact) < tolerance(x.dtype, "cpu")


@pytest.mark.parametrize("scheme", ROUNDING)
def test_every_layout_and_a_saved_file_hold_the_same_weight(scheme):
    layer = quantized(nn.Linear(100, 70, device=DEVICE), randn(1, 100), scheme=scheme)
    dense, file = layer.weight.dequantize(), io.BytesIO()
    tiled = layer.weight.packed.to(DEVICE, "tiled")
    assert torch.equal(ops.dequantize(tiled.tensors, tiled.format.text, torch.float32), dense)
    torch.save(layer.state_dict(), file)
    with torch.serialization.safe_globals([SavedWeight]):
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["weight"].dequantize(), dense)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: nn.functional.linear(input=x, weight=m.w),
        lambda m, x: x @ m.w.T,
        lambda m, x: torch.addmm(m.b, x, m.w),
        lambda m, x: x.mm(m.w.t()),
    ],
)
def test_the_twin_rounds_inputs_however_the_product_is_spelled(body):
    x = randn(20, 64).requires_grad_()
    model = quantized(Function(body, w=(64, 64), b=(64,)).to(DEVICE), x, scheme="fp8")
    y, exact = model(x), copy.deepcopy(qcompile.dequantize(model))(x)
    assert type(exact) is torch.Tensor
    assert relative_error(y, exact) < tolerance(torch.bfloat16, DEVICE)  # the rounding itself is 2.6%
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, exact)))


@pytest.mark.parametrize("scheme", ROUNDING)
def test_a_model_matches_its_twin_and_keeps_its_tables_in_int8(scheme):
    model, inputs = tiny_llama(), {"input_ids": torch.randint(320, (2, 12), device=DEVICE), "use_cache": False}
    found = formats(quantized(model, scheme=scheme))
    assert found.pop("lm_head.weight") == found.pop("model.embed_tokens.weight") == "int8/g128"
    assert set(found.values()) == {"w4a8/g128" if scheme == "w4a8" else scheme}
    assert_rewrite_matches_twin(model, inputs, layers=2, scheme=scheme)


def test_the_backend_takes_a_scheme_that_rounds():
    model, x = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 64), nn.GELU()).to(DEVICE), randn(40, 128)
    assert_matches(twin_of(model, x, scheme="w8a8"), compiled(model, options={"scheme": "w8a8"}), x)


@pytest.mark.parametrize(
    "options", [{"scheme": "fp8", "group_size": 64}, {"scheme": "w8a8", "overrides": {"weight": {"group_size": 64}}}]
)
def test_a_scheme_with_one_scale_to_a_row_refuses_a_group_size(options):
    with pytest.raises(ValueError, match="has one scale to a row"):
        qcompile.quantize(nn.Linear(128, 64), torch.randn(1, 128), **options)
