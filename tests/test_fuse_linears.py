"""The passes that build `fused_linear`, each beside its near misses."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qcompile
from qcompile import passes
from qcompile.testing import assert_matches, graph_diff, twin_of
from support import DEVICE, Function, assert_diff, assert_rewrite_matches_twin, compiled, randn


def block(body, dtype=torch.float32, bias=False):
    layers = {
        name: nn.Linear(128, width, bias=bias) for name, width in zip("abcde", [64, 64, 96, 128, 64], strict=True)
    }
    return Function(body, **layers, g=(128,), s=(128,), v=(64,)).to(DEVICE, dtype).eval()


def declined(model, example, **options):
    return {
        fusion.kind: fusion.declined
        for fusion in qcompile.explain(model, example, **options).fusions
        if fusion.declined
    }


def fused(model, example):
    """The keyword arguments of the one op that is left."""
    nodes = [node for node in qcompile.rewrite(model, example).graph.nodes if node.op == "call_function"]
    (node,) = (
        node
        for node in nodes
        if getattr(node.target, "namespace", "") and "assert" not in node.name and "sym" not in node.name
    )
    return {key: str(item) if isinstance(item, torch.fx.Node) else item for key, item in node.kwargs.items()}


def test_linears_that_read_one_input_become_one_op():
    model = block(lambda m, x: (m.a(x).cos(), m.b(x), m.c(x)), bias=True)
    expected = """
        - qcompile.linear(f32[2,128], a.weight:int4/g128, a.bias)
        + qcompile.fused_linear(f32[2,128], a.weight:int4/g128, b.weight:int4/g128, c.weight:int4/g128, [a.bias, b.bias, c.bias])
        - qcompile.linear(f32[2,128], b.weight:int4/g128, b.bias)
        - qcompile.linear(f32[2,128], c.weight:int4/g128, c.bias)
    """  # noqa: E501
    assert_diff(model, randn(2, 128), passes.merge_linears, expected)
    assert_rewrite_matches_twin(model, randn(2, 128))


def test_a_fifth_reader_starts_another_op():
    model = block(lambda m, x: [layer(x) for layer in m.children()])
    assert graph_diff(model, randn(2, 128), passes.merge_linears).count("- qcompile.linear") == 4
    assert_rewrite_matches_twin(model, randn(2, 128))


def edits_between(m, x):
    x = x.sin()
    first = m.a(x)
    x[:, :5] = 7
    return first, m.b(x)


@pytest.mark.parametrize(
    ("body", "options", "reason"),
    [
        (
            lambda m, x: (m.a(x), m.b(x)),
            {"overrides": {"b": {"scheme": "int8"}}},
            "their formats differ (int4/g128, int8/g128)",
        ),
        (lambda m, x: (m.a(x), F.linear(x, m.b.weight, m.v)), {}, "only some have a bias"),
        (
            lambda m, x: F.linear(x, m.b.weight, F.linear(x, m.a.weight, m.v)[0]),
            {},
            "a bias is computed after the first linear",
        ),
        (edits_between, {}, "fill_ runs in between, and may change what is read"),
    ],
)
def test_linears_that_one_kernel_cannot_run_stay_apart(body, options, reason):
    model, x = block(body), randn(2, 128)
    assert_diff(model, x, passes.merge_linears, "", **options)
    assert declined(model, x, **options) == {"shared input": reason}
    assert_rewrite_matches_twin(model, x, 2, **options)


def test_a_separate_bias_and_a_residual_become_part_of_the_linear():
    model, x = block(lambda m, x: x + (m.d(x) + m.s)), randn(2, 128)
    bias = """
        - qcompile.linear(f32[2,128], d.weight:int4/g128)
        - add(f32[2,128], s)
        + qcompile.linear(f32[2,128], d.weight:int4/g128, s)
    """
    residual = """
        - qcompile.linear(f32[2,128], d.weight:int4/g128, s)
        - add(f32[2,128], f32[2,128])
        + qcompile.fused_linear(f32[2,128], d.weight:int4/g128, [s], residual=f32[2,128])
    """
    assert_diff(model, x, passes.fuse_bias, bias)
    assert_diff(model, x, passes.fuse_residual, residual)
    assert_rewrite_matches_twin(model, x)


def edits_the_input_before_the_sum(m, x):
    x = x.sin()
    y = m.d(x)
    return y + x.mul_(3)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: ((y := m.d(x)) + x, y), "the linear's output has a second reader"),
        (lambda m, x: m.d(x) + x[:, :1], "what is added is broadcast"),
        (lambda m, x: m.d(x) + x.half(), "what is added has another dtype or device"),
        (lambda m, x: x.T.contiguous().T + m.d(x), "the sum has another memory layout"),
        (edits_the_input_before_the_sum, "mul_ runs in between, and may change what is read"),
        (lambda m, x: torch.add(x, m.d(x), alpha=2), None),
        (lambda m, x: x.sin().add_(m.d(x)), None),
        (lambda m, x: (y := m.d(x)) + y, None),
    ],
)
def test_a_sum_that_is_no_plain_residual_stays(body, reason):
    model, x = block(body), randn(2, 128)
    assert_diff(model, x, passes.fuse_residual, "")
    assert declined(model, x).get("residual") == reason
    assert_rewrite_matches_twin(model, x)


def test_a_gate_becomes_an_epilogue():
    model = block(lambda m, x: m.a(x) * F.silu(m.b(x)))
    expected = """
        - qcompile.fused_linear(f32[2,128], a.weight:int4/g128, b.weight:int4/g128)
        - silu(f32[2,64])
        - mul(f32[2,64], f32[2,64])
        + qcompile.fused_linear(f32[2,128], a.weight:int4/g128, b.weight:int4/g128, activation=silu, gate=1)
    """
    assert_diff(model, randn(2, 128), passes.fuse_activation, expected)
    assert_rewrite_matches_twin(model, randn(2, 128), 4)


def spelled_gelu(y, cubic=0.044715):
    return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + cubic * y**3)))


@pytest.mark.parametrize(
    ("after", "settings"),
    [
        (spelled_gelu, {"activation": "gelu_tanh"}),
        (lambda y: y * 0.5 * (1 + torch.erf(y / math.sqrt(2))), {"activation": "gelu"}),
        (lambda y: (y.float() * y.float().sigmoid()).to(y.dtype), {"activation": "silu"}),
        (lambda y: y * torch.sigmoid(1.702 * y), {"activation": "quick_gelu"}),
        (lambda y: F.relu(y, inplace=True), {"activation": "relu"}),
        (lambda y: F.relu(y).square(), {"activation": "relu_squared"}),
        (lambda y: F.gelu(y[..., 64:]) * y[..., :64], {"activation": "gelu", "gate": 1}),
        (lambda y: F.silu((halves := y.chunk(2, -1))[0]) * halves[1], {"activation": "silu", "gate": 0}),
    ],
)
def test_an_activation_is_known_however_it_is_spelled(after, settings):
    model, x = block(lambda m, x: after(m.d(x)), torch.bfloat16), randn(2, 128, dtype=torch.bfloat16)
    assert fused(model, x) == settings
    assert_rewrite_matches_twin(model, x, 4)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: spelled_gelu(m.a(x), cubic=0.0447), None),
        (lambda m, x: F.relu6(m.a(x)), None),
        (lambda m, x: F.silu((y := m.d(x))[:, :63]) * y[:, 63:126], None),
        (lambda m, x: (F.silu(y := m.a(x)), y), "a value before it has a second reader"),
        (lambda m, x: (F.silu(m.a(x)) * (up := m.b(x)), up), "a value before it has a second reader"),
    ],
)
def test_what_is_nearly_an_activation_or_a_gate_stays(body, reason):
    model, x = block(body), randn(2, 128)
    assert_diff(model, x, passes.fuse_activation, "")
    reasons = declined(model, x)
    assert reasons.get("activation", reasons.get("gate")) == reason
    assert_rewrite_matches_twin(model, x, 4)


def rms(x, eps=0.25):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def test_a_norm_becomes_a_prologue():
    model = block(lambda m, x: m.a(m.g * rms(x)))
    expected = """
        - pow(f32[2,128], 2)
        - mean(f32[2,128], [-1], True)
        - add(f32[2,1], 0.25)
        - rsqrt(f32[2,1])
        - mul(f32[2,128], f32[2,1])
        - mul(g, f32[2,128])
        - qcompile.linear(f32[2,128], a.weight:int4/g128)
        + qcompile.fused_linear(f32[2,128], a.weight:int4/g128, norm=rms, eps=0.25, gain=g)
    """
    assert_diff(model, randn(2, 128), passes.fuse_norm, expected)
    assert_rewrite_matches_twin(model, randn(2, 128))


def spelled_layer_norm(m, x):
    centered = x - x.mean(-1, keepdim=True)
    return m.g * (centered / torch.sqrt((centered * centered).mean(-1, keepdim=True) + 0.25)) + m.s


RMS, LAYER = {"norm": "rms", "eps": 0.25, "gain": "g"}, {"norm": "layer", "eps": 0.25, "gain": "g", "shift": "s"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("norm", "settings"),
    [
        (lambda m, x: m.g * rms(x.float()).to(x.dtype), RMS),
        (lambda m, x: (rms(x.float()) * (1 + m.g.float())).type_as(x), RMS | {"plus_one": True}),
        (lambda m, x: x * (x.square().mean(2, True) + 0.25) ** -0.5 * m.g, RMS),
        (lambda m, x: F.rms_norm(x, (128,), m.g, 0.25), RMS),
        (lambda m, x: F.layer_norm(x, (128,), m.g, m.s, 0.25), LAYER),
        (spelled_layer_norm, LAYER),
        (lambda m, x: (x - x.mean(-1, True)) * (x.var(-1, False, True) + 0.25).rsqrt() * m.g + m.s, LAYER),
    ],
)
def test_a_norm_is_known_however_it_is_spelled(norm, settings, dtype):
    model, x = block(lambda m, x: m.a(norm(m, x)), dtype), randn(2, 3, 128, dtype=dtype) + 1
    assert fused(model, x) == settings
    assert_rewrite_matches_twin(model, x, 4)


def edits_inside_the_norm(m, x):
    factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.25)
    factor[0] = 2
    return m.a(x * factor)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: m.a(x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 0.25)), None),
        (lambda m, x: m.a(x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.25)), None),
        (lambda m, x: m.a(x * torch.rsqrt(x.cos().pow(2).mean(-1, keepdim=True) + 0.25)), None),
        (lambda m, x: m.a(x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.25)), None),
        (lambda m, x: m.a((x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 0.25).rsqrt()), None),
        (lambda m, x: m.a(F.layer_norm(x, (2, 128))), None),
        (lambda m, x: (m.a(normed := rms(x)), normed), "the norm's output has a second reader"),
        (edits_inside_the_norm, "fill_ runs in between, and may change what is read"),
    ],
)
def test_what_is_nearly_a_norm_stays(body, reason):
    model, x = block(body), randn(2, 128)
    assert_diff(model, x, passes.fuse_norm, "")
    assert declined(model, x).get("rms norm") == reason


def test_a_norm_between_a_linear_and_its_residual_becomes_one_op():
    model, x = block(lambda m, x: x + F.rms_norm(m.d(x), (128,), m.g, 0.25)), randn(2, 128)
    expected = """
        - rms_norm(f32[2,128], [128], g, 0.25)
        - add(f32[2,128], f32[2,128])
        + qcompile.add_norm(f32[2,128], f32[2,128], norm=rms, eps=0.25, gain=g)
    """
    assert_diff(model, x, passes.fuse_later_norm, expected)
    assert_rewrite_matches_twin(model, x)
    assert declined(block(lambda m, x: m.s + x[:1] + rms(m.d(x))), x) == {
        "norm and residual": "what is added is broadcast"
    }


def test_a_norm_of_a_wider_input_stays():
    model = block(lambda m, x: m.a(rms(x).bfloat16()), torch.bfloat16)
    assert declined(model, randn(2, 128)) == {"rms norm": "the norm changes the dtype"}


def test_tidy_removes_what_changes_nothing():
    def body(m, x):
        flat = F.dropout(x.float(), training=False).view(-1, x.shape[-1])
        return m.a(flat).view(*x.shape[:-1], 64), F.dropout(x, 0.0, training=True), x.to(x.dtype, copy=True)

    lines = graph_diff(torch.export.export(block(body), (randn(2, 3, 128),)), of=passes.tidy).splitlines()
    assert [line.partition("(")[0] for line in lines if "assert" not in line] == [
        *("- to", "- dropout", "- view", "- qcompile.linear", "- view", "+ qcompile.linear")
    ]


def gated_block(m, x):
    normed = m.g * rms(x)
    return F.silu(m.a(normed)) * m.b(normed) + x[..., :64]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_fused_block_compiles_for_every_row_count(mode):
    model = qcompile.quantize(block(gated_block), randn(2, 128))
    fast = compiled(model)
    with mode():
        for rows in (1, 3, 40, 300):
            assert_matches(twin_of(model), fast, randn(rows, 128), layers=4)


def test_gradients_pass_through_a_fused_block():
    model, x = qcompile.quantize(block(gated_block), randn(2, 128)), randn(5, 128).requires_grad_()
    twin = twin_of(model)
    found, exact = (
        torch.autograd.grad(run(x).square().sum(), [x, m.g]) for run, m in ((compiled(model), model), (twin, twin))
    )
    torch.testing.assert_close(found, exact, rtol=0.02, atol=0.01)
