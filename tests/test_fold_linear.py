import pytest
import torch
import torch.nn.functional as F

from qcompile.passes import fold_linear
from support import Function, assert_diff, assert_rewrite_matches_twin, formats, quantized, reasons

X = torch.linspace(-1, 1, 2 * 64).view(2, 64).sin()


def test_addmm_on_an_inputs_by_outputs_weight_becomes_a_linear():
    model = Function(lambda m, x: torch.addmm(m.b, x, m.w), w=(64, 96), b=(96,))
    expected = """
        - addmm(b, f32[2,64], w)
        + t(w)
        + linear(f32[2,64], f32[96,64], b)
    """
    assert_diff(model, X, fold_linear, expected)


def test_a_product_with_a_transpose_loses_the_transpose():
    expected = """
        - numpy_T(w)
        - matmul(f32[2,64], f32[64,96])
        + linear(f32[2,64], w)
    """
    assert_diff(Function(lambda m, x: x @ m.w.T, w=(96, 64)), X, fold_linear, expected)


def test_a_bias_for_each_row_is_added_separately():
    expected = """
        - t(w)
        - addmm(b, f32[2,64], f32[64,96])
        + linear(f32[2,64], w)
        + add(f32[2,96], b)
    """
    model = Function(lambda m, x: torch.addmm(m.b, x, m.w.t()), w=(96, 64), b=(2, 1))
    assert_diff(torch.export.export(model, (X,)), None, fold_linear, expected)


SPELLINGS = {
    "linear": lambda m, x: F.linear(x, m.w, m.b),
    "linear of a transpose": lambda m, x: F.linear(x, m.w.T),
    "linear with a scalar bias": lambda m, x: F.linear(x, m.w, m.b[0]),
    "addmm": lambda m, x: torch.addmm(m.b, x, m.w),
    "addmm with a row bias": lambda m, x: torch.addmm(m.b[None], x, m.w.t()),
    "mm": lambda m, x: x.mm(m.w.transpose(-1, -2)),
    "matmul": lambda m, x: x.view(1, 2, 64) @ m.w.permute(1, 0).contiguous(),
    "matmul of a vector": lambda m, x: x[0] @ m.w.mT,
    "weight on the left": lambda m, x: (m.w @ x.T).view(-1),
    "transpose on the left of a batch": lambda m, x: (m.w.T @ x.view(2, 64, 1).expand(2, 64, 3)).view(-1),
    "mv": lambda m, x: m.w.mv(x[0]),
    "einsum": lambda m, x: torch.einsum("bk,nk->bn", x, m.w),
    "einsum with an ellipsis": lambda m, x: torch.einsum("kn,...k->...n", m.w, x),
    "cast": lambda m, x: F.linear(x, m.w.to(x.dtype).detach()),
}


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_is_quantized_and_right_on_a_square_weight(body):
    model = Function(body, w=(64, 64), b=(64,))
    assert formats(quantized(model, X)) == {"w": "int4/g64"}
    assert_rewrite_matches_twin(model, X)


def test_groups_run_along_the_inputs_of_an_inputs_by_outputs_weight():
    weight = quantized(Function(lambda m, x: x @ m.w, w=(64, 96)), X).w
    assert (weight.shape, weight.format.K, weight.format.N) == ((64, 96), 64, 96)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: torch.addmm(m.b, x, m.w, alpha=0.5, beta=0.25).relu(), "scaled (alpha=0.5, beta=0.25)"),
        (lambda m, x: torch.einsum("bk,nk->nb", x, m.w), "not a product over the input's last axis"),
        (
            lambda m, x: torch.einsum("bk,nk->bn", x.mean(1, keepdim=True), m.w),
            "not a product over the input's last axis",
        ),
        (lambda m, x: x @ (m.w @ m.w.T), "multiplied by another parameter"),
        (lambda m, x: x @ (m.w * 2), "read by mul"),
        (lambda m, x: x @ m.w[:, :32], "read by slice"),
    ],
)
def test_near_misses_stay_as_they_are(body, reason):
    model = Function(body, w=(64, 64), b=(64,))
    assert_diff(model, X, None, "")
    assert reason in reasons(model, X)["w"]


def test_a_buffer_is_not_a_weight():
    assert_diff(Function(lambda m, x: x @ m.w, w=torch.randn(64, 64)), X, None, "")
