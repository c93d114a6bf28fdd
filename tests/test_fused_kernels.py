"""The fused kernels against the separate ops in float32: on the GPU, or else the portable ones in the interpreter."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._inductor import metrics

from qcompile import ops
from qcompile.formats.format import Format
from qcompile.kernels import dispatch
from qcompile.kernels.fusion import ACTIVATIONS, Attention, Norm
from qcompile.testing import tolerance
from support import DEVICE, KERNEL_DTYPES, check_fused, randn, random_weight, relative_error


def check_int(x, widths, bits=4, group_size=128, *arguments, **named):
    check_fused(x, [Format(bits, N, x.shape[-1], group_size, "tiled") for N in widths], *arguments, **named)


@settings(max_examples=60)
@given(data=st.data())
def test_fused_linear_matches_the_separate_ops_at_awkward_sizes(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    K, dtype, N = pick(40, 100, 256, 577), pick(*KERNEL_DTYPES), pick(32, 47, 96)
    x = randn(pick(1, 1, 2, 3, 7, 12, 20), K, dtype=dtype) + 0.5
    gain, shift = randn(K, dtype=dtype) / 4, randn(K, dtype=dtype) / 4
    norms = (
        Norm("rms", 0.1, gain),
        Norm("rms", 1e-6, gain, None, True),
        Norm("rms", 0.5),
        Norm("layer", 0.1, gain, shift),
    )
    activation = pick("silu", "gelu")
    widths, epilogue = pick(
        ([N, 33, 70], {}),
        ([N, N], {"activation": activation, "gate": pick(0, 1)}),
        ([2 * N], {"activation": activation, "gate": pick(0, 1), "adds": True}),
        ([N], {"activation": pick(None, activation), "adds": pick(True, False)}),
    )
    check_int(x, widths, pick(4, 8), pick(32, 64, 128, -1), pick(True, False), pick(None, *norms), **epilogue)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("rows", [1, 17])
def test_each_activation_is_the_function_of_its_name(activation, rows):
    check_int(randn(rows, 64), [256], activation=activation)  # float32 tells the two GELUs apart


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 16, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_linear_matches_the_separate_ops_at_real_sizes(rows, dtype):
    x, norm = randn(rows, 3584, dtype=dtype), Norm("rms", 1e-5, randn(3584, dtype=dtype) / 8)
    check_int(x, [3584, 512, 512], with_bias=True, norm=norm)
    check_int(x, [18944, 18944], norm=norm, activation="silu", gate=0)
    check_int(randn(rows, 18944, dtype=dtype), [3584], adds=True)
    check_int(x, [3584], adds=True)
    check_fused(x, [Format(4, 8192, 3584, 128, "tiled", column_scaled=True)], norm=norm)


@pytest.mark.parametrize(("size", "gain"), [(2e4, 8.0), (1e-4, 1e-2), (0.0, 1.0)])
def test_a_float16_norm_is_right_where_input_times_gain_is_out_of_range(size, gain):
    x = (randn(1, 256).clamp(-3, 3) * size).half()
    check_int(x, [64], with_bias=not size, norm=Norm("rms", 1e-12, torch.full_like(x[0], gain)))


def test_a_layer_norm_of_a_row_far_from_zero_keeps_its_precision():
    check_int((randn(1, 256) + 300).half(), [64], norm=Norm("layer", 1e-5))


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_add_norm_matches_the_separate_ops(dtype):
    x, residual = randn(2, 3, 333, dtype=dtype), randn(3, 2, 333, dtype=dtype).transpose(0, 1)
    norm = Norm("rms", 0.1, randn(333, dtype=dtype), None, True)
    assert relative_error(dispatch.add_norm(x, residual, norm), residual + norm.apply(x.float())) < tolerance(
        dtype, "cuda"
    )


def test_a_fused_op_that_needs_a_gradient_runs_as_the_separate_ops():
    weight, x = random_weight(Format(4, 64, 64, 32, "tiled")), randn(2, 64).requires_grad_()
    (y,) = ops.fused_linear(x, weight.tensors, [weight.format.text], [], norm="rms", eps=0.1, activation="silu")
    exact = F.silu(F.rms_norm(x, (64,), eps=0.1) @ weight.dequantize().T)
    assert relative_error(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, exact))) < 1e-4


def random_step(B, key_heads, group, L, D, dtype, rotated=0, normed=False, position=None):
    heads = randn(B, 1, (group + 2) * key_heads, D, dtype=dtype).transpose(1, 2)  # as a merged projection leaves them
    inputs = heads.split([group * key_heads, key_heads, key_heads], dim=1)
    caches = [randn(B, key_heads, L, D, dtype=dtype) for _ in range(2)]
    position = torch.randint(L, (1,), device=DEVICE) if position is None else torch.tensor(position, device=DEVICE)
    slot, starts = torch.arange(L, device=DEVICE), (torch.rand(B, 1, device=DEVICE) * position).long()
    mask = (slot >= starts) & (slot <= position) & (torch.rand(B, L, device=DEVICE) < 0.9)
    angles = randn(B, 1, 1, rotated)
    extra = {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)} if rotated else {}
    if normed:
        extra |= {"eps": 0.1, "query_gain": randn(D, dtype=dtype) / 4, "key_gain": randn(D, dtype=dtype) / 4}
    return Attention(*inputs, *caches, position, mask[:, None, None], 1.5 * D**-0.5, **extra, plus_one=normed)


def check_attention(step):
    exact = Attention(*(t.float().clone() if torch.is_tensor(t) and t.is_floating_point() else t for t in step))
    expected, allowed = exact.apply(), tolerance(step.query.dtype, "cuda", layers=4)
    hidden = ~step.mask.mT & (torch.arange(step.keys.shape[2], device=DEVICE) != step.position)[:, None]
    for cache in (step.keys, step.values):
        cache.masked_fill_(hidden, torch.nan)  # what the mask hides is never read
    y = dispatch.attention(step)
    assert relative_error(y, expected) < allowed if expected.any() else not y.any()
    assert torch.equal(y, dispatch.attention(step))
    for cache, wanted in ((step.keys, exact.keys), (step.values, exact.values)):
        assert torch.equal(cache.isnan(), hidden.expand_as(cache))
        torch.testing.assert_close(cache.float().where(~hidden, wanted), wanted, atol=allowed, rtol=allowed)


@settings(max_examples=30)
@given(data=st.data())
def test_attention_matches_the_separate_ops_at_awkward_sizes(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    D = pick(24, 64, 96, 128, 256)
    sizes = pick(1, 3), pick(1, 2), pick(1, 4, 7, 19), pick(1, 50, 64, 333), D
    check_attention(random_step(*sizes, pick(*KERNEL_DTYPES), pick(0, D, D // 2), pick(False, True)))


def test_attention_finds_a_window_deep_in_a_long_cache():
    step = random_step(2, 1, 2, 20_000, 32, torch.float16, position=19_000)
    step.mask[..., :18_700] = False
    step.mask[1] = False  # a sequence that sees nothing gives zeros, as in torch
    check_attention(step)


@pytest.mark.parametrize("swapped", [(3, 4), (3,), (0, 1, 2, 6)])
def test_the_attention_kernels_op_takes_any_strides_that_inductor_may_choose(swapped):
    step = random_step(3, 2, 4, 50, 64, torch.float32)
    exact, given = copy.deepcopy(step), list(step[:8])
    for i in swapped:
        given[i] = given[i].transpose(0, 3).contiguous().transpose(0, 3)
    assert relative_error(torch.ops.qcompile._attention(*given), exact.apply()) < 1e-3
    torch.testing.assert_close(given[3:5], list(exact[3:5]))


def test_inductor_computes_a_mask_once_for_all_layers():
    def layers(steps, position):
        mask, y = (torch.arange(50, device=DEVICE) <= position)[None, None, None], steps[0].query
        for step in steps:
            y = torch.ops.qcompile._attention(y, *step[1:5], position, mask, 0.1)
        return y

    steps, position = [random_step(1, 1, 2, 50, 64, torch.float32) for _ in range(3)], torch.tensor(9, device=DEVICE)
    metrics.reset()
    torch.testing.assert_close(torch.compile(layers)(steps, position), layers(steps, position))
    assert metrics.generated_kernel_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("B", "L"), [(1, 512), (1, 8500), (1, 70_000), (40, 1100)])
def test_attention_matches_the_separate_ops_at_real_sizes(B, L):
    check_attention(random_step(B, 8, 4, L, 128, torch.bfloat16, 128, position=L - 1))


@pytest.mark.gpu
def test_a_position_past_the_cache_fails_as_in_torch():
    program = (
        "import torch, qcompile; x, k, v = (torch.ones(1, 1, L, 64).half().cuda() for L in (1, 8, 8));"
        "rest = torch.tensor(8).cuda(), torch.ones(1, 1, 1, 8).bool().cuda(), 1.0;"
        "print(torch.ops.qcompile.attention(x, x, x, k, v, *rest).sum().item())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "device-side assert" in result.stderr
