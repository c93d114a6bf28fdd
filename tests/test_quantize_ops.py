import pytest
import torch
from torch import nn

import qcompile
from qcompile import passes
from qcompile.testing import assert_matches
from support import Function, assert_diff, assert_rewrite_matches_twin, quantized, reasons

X = torch.linspace(-9, 9, 2 * 128).view(2, 128).sin()
IDS = torch.tensor([[0, 5, 99]])


def test_a_linear_takes_its_bias_along():
    expected = """
        - linear(f32[2,128], weight, bias)
        + qcompile.linear(f32[2,128], weight:int4/g128, bias)
    """
    assert_diff(nn.Linear(128, 64), X, passes.quantize_linear, expected)


def test_a_weight_with_a_second_kind_of_reader_stays_float():
    model = Function(lambda m, x: m.fc(x) / m.fc.weight.norm(), fc=nn.Linear(128, 64))
    assert_diff(model, X, passes.quantize_linear, "")
    assert "read by linalg_vector_norm" in reasons(model, X)["fc.weight"]


def test_a_weight_multiplied_along_both_axes_stays_float():
    model = Function(lambda m, x: x @ m.w @ m.w.T, w=(128, 64))
    assert_diff(model, X, passes.quantize_linear, "")
    assert reasons(model, X) == {"w": "it is multiplied along both of its axes"}


def test_an_embedding_gets_int8():
    model = nn.Embedding(100, 64, padding_idx=5)
    expected = """
        - embedding(weight, i64[1,3], 5)
        + qcompile.embedding(i64[1,3], weight:int8/g64, float32)
    """
    assert_diff(model, IDS, passes.quantize_embedding, expected)
    assert_rewrite_matches_twin(model, IDS)


def test_an_embedding_that_renormalizes_its_table_stays_float_and_unedited():
    model = nn.Embedding(100, 64, max_norm=1.0)
    before = model.weight.clone()
    assert "embedding_renorm_" in reasons(model, IDS)["weight"]
    assert torch.equal(model.weight, before)


def test_another_reader_of_a_packed_weight_gets_it_decoded():
    model = quantized(Function(lambda m, x: x @ m.w, w=(128, 64)), X)
    model.body = lambda m, x: x @ m.w + m.w.view(-1)[:64]
    expected = """
        - view(w, [-1])
        + qcompile.dequantize(w:int4/g128, float32)
        + mT(f32[64,128])
        + contiguous(f32[128,64])
        + view(f32[128,64], [-1])
    """
    assert_diff(model, X, passes.decode_other_readers, expected)
    assert_matches(qcompile.dequantize(model), qcompile.rewrite(model, X), X)


def test_a_packed_weight_with_no_other_reader_is_not_decoded():
    assert_diff(quantized(nn.Linear(128, 64), X), X, passes.decode_other_readers, "")


def scaled(body):
    return Function(body, table=nn.Embedding(100, 64), factor=torch.tensor(2.5), gains=torch.rand(64))


@pytest.mark.parametrize(
    ("body", "factor", "arguments"),
    [
        (lambda m, i: m.table(i) * 8**0.5, "2.8284271247461903", ""),
        (lambda m, i: m.table(i) * m.factor, "f32[]", "1.0, "),
    ],
)
def test_a_constant_factor_moves_into_the_embedding(body, factor, arguments):
    expected = f"""
        - qcompile.embedding(i64[1,3], table.weight:int8/g64, float32)
        - mul(f32[1,3,64], {factor})
        + qcompile.embedding(i64[1,3], table.weight:int8/g64, float32, {arguments}{factor})
    """
    assert_diff(scaled(body), IDS, passes.fold_embedding_scale, expected)
    assert_rewrite_matches_twin(scaled(body), IDS)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, i: m.table(i) * m.gains, "the factor is not a single constant"),
        (lambda m, i: (rows := m.table(i)) * 2 + rows, "the unscaled rows have a second reader"),
        (lambda m, i: (m.table(j := i.clone()), j.zero_())[0] * 2, "an op between the two may change the indices"),
    ],
)
def test_other_factors_stay_outside(body, reason):
    assert_diff(scaled(body), IDS, passes.fold_embedding_scale, "")
    assert [fusion.declined for fusion in qcompile.explain(scaled(body), IDS).fusions] == [reason]
