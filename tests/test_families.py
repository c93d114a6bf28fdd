"""The table, sparse and lattice families: their bytes, their codes, and each as a scheme."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qcompile
from qcompile import ops
from qcompile.formats.families import lattice
from qcompile.formats.format import Format
from qcompile.formats.packed import PackedWeight, packed_bytes
from qcompile.quantizers.columns import Columns
from qcompile.quantizers.lattice import nearest_codes
from qcompile.quantizers.rounding import round_to_nearest
from qcompile.testing import assert_matches, tolerance, twin_of
from support import (
    DEVICE,
    KERNEL_DTYPES,
    compiled,
    formats,
    mlp,
    quantized,
    randn,
    random_weight,
    relative_error,
    scheme_format,
    tiny_llama,
)

CPU = torch.device("cpu")
SCHEMES = ["nf4", "fp4", "e2m1", "sparse4", "e8p", "e8p3", "e8p4"]
sizes = {"N": st.integers(1, 70), "K": st.integers(1, 300), "group_size": st.sampled_from([32, 64, 96, -1])}


def from_stream(fmt, stream, zero_point=None):
    parts = {"codes": torch.tensor([stream], dtype=torch.uint8), "scale": torch.full((1, 1), 2.0).bfloat16()}
    return PackedWeight(fmt, parts | ({"zero_point": torch.tensor([[zero_point]]).byte()} if zero_point else {}))


def test_streams_are_those_worked_out_by_hand():
    assert from_stream(Format(4, 1, 3, -1, grid="nf4"), [0x70, 0x0F]).dequantize().tolist() == [[-2, 0, 2]]
    assert from_stream(Format(4, 1, 4, -1, grid="e2m1"), [0x71, 0x5B]).dequantize().tolist() == [[1, 12, -3, 6]]
    sparse = from_stream(Format(4, 1, 10, -1, grid="sparse"), [0b110, 0b10, 0, 0, 0x0F, 0x04, *[0] * 6], 3)
    assert sparse.dequantize().tolist() == [[0, 24, -6, 0, 0, 0, 0, 0, 0, 2]]
    first = [-3, -3, 1, -3, -7, 1, 1, 5]
    assert from_stream(Format(2, 1, 8, -1, grid="e8p"), [0x34, 0x12]).dequantize().mul(2).tolist() == [first]
    both = from_stream(Format(3, 1, 8, -1, grid="e8p", residual=0.25), [0x34, 0x12, 241])
    assert both.dequantize().mul(2).tolist() == [[-1, *first[1:]]]


def test_the_codebook_is_quips_in_both_dialects():
    for order, example in [
        ([0, 4, 1, 5, 2, 6, 3, 7], [-3, -3, 1, -3, -7, 1, 1, 5]),
        ([7, 5, 6, 4, 3, 1, 2, 0], [1, -3, 1, -3, 5, 1, -3, -7]),
    ]:
        book = 4 * qcompile.e8p_codebook(order)
        assert book[[0, 1, 0xFFFF, 0x1234]].tolist() == [[3] * 8, [1] * 8, [-5, -5, -1, -1, -5, -5, -5, 3], example]
        assert len(book.unique(dim=0)) == 2**16
    assert len(lattice.short_points(CPU).unique(dim=0)) == 256


@pytest.mark.parametrize("size", [0.01, 1.0, 1.4, 30.0])
def test_the_search_agrees_with_brute_force(size):
    x, book = randn(1500, 8) * size, qcompile.e8p_codebook(device=DEVICE).double()
    least = torch.cat([torch.cdist(run, book).amin(1) for run in x.double().split(100)])
    torch.testing.assert_close((x - book[nearest_codes(x)]).norm(dim=1), least, rtol=1e-6, atol=1e-6)


def test_each_point_is_its_own_nearest():
    assert torch.equal(nearest_codes(qcompile.e8p_codebook(device=DEVICE)).cpu(), torch.arange(2**16))


@pytest.mark.parametrize(("scheme", "most"), [("e8p", 0.095), ("e8p3", 0.031), ("e8p4", 0.009), ("nf4", 0.0075)])
def test_the_mean_squared_error_on_gaussian_weights(scheme, most):
    floats = randn(256, 1152)
    assert (round_to_nearest(floats, scheme_format(scheme, 256, 1152, 64)).dequantize() - floats).square().mean() < most


def test_sparse4_keeps_the_16_of_32_that_matter_and_the_rest_are_zero():
    floats, importance = randn(40, 128) + 3, torch.rand(128, device=DEVICE)
    found = round_to_nearest(floats, scheme_format("sparse4", 40, 128), Columns(None, importance)).dequantize()
    losses = (floats**2 * importance).view(40, 4, 32)
    kept = (losses > losses.median(-1, keepdim=True).values).flatten(1)
    assert torch.equal(found != 0, kept)
    assert relative_error(found, floats * kept) < 0.04


def test_a_sparse_run_of_17_is_refused():
    with pytest.raises(ValueError, match="at most 16 of each 32"):
        PackedWeight.build(Format(4, 1, 17, -1, grid="sparse"), CPU, lambda _: [torch.ones(1, 17).byte()] * 3)


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=10)
@given(**sizes)
def test_every_layout_holds_the_same_weight_without_loss(scheme, N, K, group_size):
    weight = random_weight(scheme_format(scheme, N, K, group_size, "canonical"), CPU)
    for layout in ("tiled", "cpu"):
        moved = weight.to(CPU, layout)
        assert torch.equal(moved.dequantize(), weight.dequantize())
        assert all(map(torch.equal, moved.to(CPU, "canonical").tensors, weight.tensors))


@pytest.mark.parametrize("layout", ["tiled", "cpu"])
@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=4)
@given(rows=st.sampled_from([1, 5, 40]), dtype=st.sampled_from(KERNEL_DTYPES), **sizes)
def test_every_op_matches_the_reference_at_awkward_sizes(scheme, layout, rows, dtype, N, K, group_size):
    device = DEVICE if layout == "tiled" else CPU
    weight = random_weight(scheme_format(scheme, N + 8, K, group_size, layout), device)
    x, bias, dense = torch.randn(rows, K).to(device, dtype), torch.randn(N + 8).to(device, dtype), weight.dequantize()
    given = weight.tensors, weight.format.text
    assert relative_error(ops.linear(x, *given, bias), x.float() @ dense.T + bias) < tolerance(dtype, "cuda")
    torch.testing.assert_close(ops.dequantize(*given, torch.float32), dense)
    if not weight.format.output_rotation:
        index = torch.randint(N + 8, (7,), device=device)
        assert torch.equal(ops.embedding(index, *given, torch.float32), dense[index])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_zero_rows_stay_zero_and_the_size_of_a_weight_does_not_matter(scheme, size):
    floats, fmt = randn(48, 128), scheme_format(scheme, 48, 128)
    floats[5] = 0
    found, usual = (round_to_nearest(floats * each, fmt).dequantize() for each in (size, 1))
    assert not found[5 if size else slice(None)].any()
    assert not size or relative_error(found / size, floats) < 1.1 * relative_error(usual, floats)


@pytest.mark.parametrize(
    ("scheme", "bits"), [("nf4", 4.125), ("sparse4", 3.1875), ("e8p", 2), ("e8p3", 3), ("e8p4", 4)]
)
@pytest.mark.parametrize(("N", "K"), [(576, 1536), (1001, 4097), (11008, 4096), (3584, 18944)])
def test_the_bytes_held_are_within_a_tenth_of_the_arithmetic(scheme, bits, N, K):
    fmt = replace(scheme_format(scheme, N, K), column_scaled=True)
    assert all(packed_bytes(replace(fmt, layout=each)) < 1.1 * N * K * bits / 8 for each in ("tiled", "cpu"))


@pytest.mark.parametrize("scheme", ["nf4", "sparse4", "e8p3"])
def test_a_llama_is_fused_as_in_int4_and_matches_its_twin(scheme):
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    model, ids = (
        tiny_llama(dtype, num_hidden_layers=1, intermediate_size=200),
        torch.randint(320, (1, 5), device=DEVICE),
    )
    small = quantized(model, scheme=scheme)
    assert {label.split("/")[0] for label in formats(small).values()} == {scheme, "int8"}
    assert qcompile.explain(small).fusions == qcompile.explain(model).fusions
    assert_matches(twin_of(small), small, ids, layers=4)
    assert_matches(twin_of(small), compiled(model, options={"scheme": scheme}), ids, layers=4)


@pytest.mark.parametrize("scheme", ["nf4", "sparse4", "e8p"])
def test_floats_load_into_a_quantized_model_and_gradients_reach_the_input(scheme):
    x, floats = randn(3, 128).requires_grad_(), mlp()
    small = quantized(mlp(), x, scheme=scheme)
    small.load_state_dict(floats.state_dict())
    assert torch.equal(small(x), quantized(floats, x, scheme=scheme)(x))
    found, exact = (torch.autograd.grad(each(x).square().sum(), x)[0] for each in (small, twin_of(small)))
    assert relative_error(found, exact) < tolerance(x.dtype, DEVICE, layers=4)


def test_only_a_family_that_keeps_its_rows_apart_can_be_a_table():
    model, ids = nn.Sequential(nn.Embedding(64, 128)).to(DEVICE), torch.randint(64, (9,), device=DEVICE)
    assert formats(quantized(model, ids, scheme="e8p")) == {"0.weight": "int8/g128"}
    with pytest.raises(qcompile.InvalidExecutionPlan, match=r"0\.weight: expected a table whose rows can be read"):
        qcompile.quantize(model, ids, overrides={"0": {"scheme": "e8p"}})
    assert not formats(model)
    for scheme in ("nf4", "sparse4"):
        small = quantized(model, ids, overrides={"0": {"scheme": scheme}})
        assert formats(small) == {"0.weight": f"{scheme}/g128"}
        assert torch.equal(small(ids), twin_of(small)(ids))
