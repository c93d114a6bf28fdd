"""Experts that are stacked in one parameter: the kernels, each spelling, and whole models."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

import qcompile
from qcompile import ops, passes
from qcompile.generation.step import step_of
from qcompile.kernels import gpu
from qcompile.kernels.launch import card_of
from qcompile.testing import assert_matches, tolerance, twin_of
from support import (
    DEVICE,
    KERNEL_DTYPES,
    Function,
    assert_diff,
    assert_rewrite_matches_twin,
    assert_same,
    compiled,
    formats,
    quantized,
    randn,
    random_weight,
    reasons,
    relative_error,
    scheme_format,
    tiny_llama,
)

SCHEMES = ["int4", "int8", "int3", "nf4", "sparse4"]
E, N, K = 4, 48, 128


def check_stack(scheme, layout, rows, grouped, widths=(33, 80), depths=(100, 264), counts=(3, 5)):
    pick, device = random.Random(f"{scheme} {rows} {grouped}").choice, DEVICE if layout == "tiled" else "cpu"
    fmt = replace(scheme_format(scheme, pick(widths), pick(depths), pick([32, 128]), layout), matrices=pick(counts))
    weight, dtype = random_weight(fmt, torch.device(device)), pick(KERNEL_DTYPES + KERNEL_DTYPES[::2])
    x = torch.randn(rows, fmt.K, device=device).to(dtype)
    indices = (torch.rand(rows, device=device) ** 2 * fmt.matrices).long()  # uneven, and some get no row
    if grouped:
        indices = indices.sort().values
        given = indices.bincount(minlength=fmt.matrices).cumsum(0).int(), "groups"
    else:
        x, given = x[:, None], (indices - fmt.matrices * (indices % 2), "rows")  # some count from the end
    y, *again = (ops.stacked_linear(x, weight.tensors, fmt.text, *given) for _ in range(1 + 10 * x.is_cuda))
    every = x.view(rows, -1).double() @ weight.dequantize().double().mT
    assert (y.shape, y.dtype) == ((*x.shape[:-1], fmt.N), dtype)
    assert relative_error(y.view(rows, -1), every[indices, range(rows)]) < tolerance(dtype, device)
    assert all(torch.equal(y, each) for each in again)


@pytest.mark.parametrize(("rows", "grouped"), [(2, False), (70, True)])
@pytest.mark.parametrize("layout", ["tiled", "cpu"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_row_meets_its_own_matrix(scheme, layout, rows, grouped):
    check_stack(scheme, layout, rows, grouped)


@pytest.mark.gpu
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("rows", [1, 8, 100, 3000])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_regime_matches_the_reference_again_and_again(scheme, rows, grouped):
    check_stack(scheme, "tiled", rows, grouped, (47, 520, 768), (768, 1000, 2048), (8, 33))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_kernel_of_older_cards_matches_the_reference(scheme, monkeypatch):
    older = card_of(DEVICE)._replace(capability=80, shared_bytes=99 * 1024)
    monkeypatch.setattr(gpu, "card_of", lambda device: older)
    check_stack(scheme, "tiled", 300, True, (47, 520), (768, 1000), (8, 33))


def ends_of(choice):
    return (choice[:, None] <= torch.arange(E, device=choice.device)).sum(0).int()


SPELLINGS = {
    "columns": (lambda m, x, i: torch.bmm(m.w[i], x[..., None]), (E, N, K)),
    "rows": (lambda m, x, i: torch.bmm(x[:, None], m.w[i]), (E, K, N)),
    "transposed after": (lambda m, x, i: x[:, None] @ m.w.index_select(0, i).transpose(1, 2), (E, N, K)),
    "two for each": (lambda m, x, i: x[:3, None, None] @ m.w.mT[i.view(3, 2)], (E, N, K)),
    "one by one": (lambda m, x, i: F.linear(x, m.w[1], x[0, :N]) + x @ m.w[-1].T, (E, N, K)),
    "all of them": (lambda m, x, i: x @ m.w, (E, K, N)),
    "a vector": (lambda m, x, i: m.w[i] @ x[0], (E, N, K)),
    "groups": (lambda m, x, i: torch._grouped_mm(x, m.w.mT, offs=ends_of(i)), (E, N, K)),
}


def example(dtype=torch.bfloat16):
    return randn(6, K, dtype=dtype), torch.tensor([3, 0, 0, 1, 3, 1], device=DEVICE)


def experts(body, shape=(E, N, K)):
    return Function(body, w=shape).to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_runs_on_the_codes_and_has_the_twins_gradient(spelling, monkeypatch):
    model, (x, choice) = experts(*SPELLINGS[spelling]), example()
    assert qcompile.explain(model, (x, choice)).coverage == 1
    small, twin = quantized(model, (x, choice)), twin_of(model, (x, choice))
    rewritten = qcompile.rewrite(model, (x, choice))
    for decoder in ("dequantize", "embedding"):
        monkeypatch.setattr(ops, decoder, None)
    found = []
    for each in (twin, small, rewritten):
        y = each(x.requires_grad_(), choice)
        found.append((y, *torch.autograd.grad(y.float().square().sum(), x)))
    for exact, *others in zip(*found, strict=True):
        assert all(relative_error(other, exact) < tolerance(x.dtype, DEVICE, layers=4) for other in others)


def test_the_pass_leaves_one_op():
    expected = """
        - index(w, [i64[6]])
        - bmm(bf16[6,48,128], bf16[6,128,1])
        + clone(i64[6])
        + qcompile.stacked_linear(bf16[6,128,1], w:int4/g128, i64[6], columns)
    """
    model = experts(lambda m, x, i: (lambda column: torch.bmm(m.w[i], column))(x[..., None]))
    assert_diff(model, example(), passes.quantize_stacks, expected)


def test_the_choice_counts_as_it_was_when_the_matrices_were_taken():
    def body(m, x, i):
        i = i.clone()
        matrices = m.w[i]
        return matrices @ (x + i.zero_()[:, None])[..., None]

    assert_rewrite_matches_twin(experts(body), example())


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x, i: x @ m.w[:, i].mT, "read by index"),
        (lambda m, x, i: x @ m.w.transpose(0, 1).mT, "read by transpose"),
        (lambda m, x, i: x[:, None] @ (2 * m.w[i]).mT, "read by mul"),
        (lambda m, x, i: x @ m.w[0].T @ m.w[1], "both of its axes"),
    ],
)
def test_other_readers_leave_a_stack_float_and_decode_one_that_is_not(body, reason):
    assert reason in reasons(experts(body), example())["w"]
    small = quantized(experts(SPELLINGS["columns"][0]), example())
    small.body = body
    for candidate in (small, qcompile.rewrite(small, example())):
        assert_matches(twin_of(small), candidate, example(), layers=2)


def test_no_rows_a_wrong_index_and_a_write():
    small, (x, choice) = quantized(experts(SPELLINGS["columns"][0]), example()), example()
    assert small(x[:0], choice[:0]).shape == (0, N, 1)
    with pytest.raises(IndexError):
        small.cpu()(x.cpu(), choice.cpu() + 1)
    with pytest.raises(RuntimeError, match="cannot be edited in place"):
        small.w[1].zero_()


def test_schemes_that_a_stack_cannot_have_give_way_unless_it_is_named():
    model = experts(SPELLINGS["columns"][0])
    assert formats(quantized(model, example(), scheme="fp8")) == {"w": "int8/g128"}
    with pytest.raises(ValueError, match="stack of matrices, which cannot be e8p; try int4"):
        quantized(model, example(), overrides={"w": {"scheme": "e8p"}})


def test_experts_in_a_list_are_quantized_though_the_example_misses_them():
    model = Function(lambda m, x: m.each[int(x.sum() > 0)](x), each=nn.ModuleList(nn.Linear(K, K) for _ in range(2)))
    assert len(formats(quantized(model, torch.ones(1, K)))) == 2


def moe(dtype=torch.float32, **changes):
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96, "num_hidden_layers": 1}
    return tiny_llama(dtype, "Qwen3Moe", **sizes | changes)  # All are chosen, so no rounding can change the choice.


def tokens():
    return torch.randint(3, 320, (2, 7), device=DEVICE)


@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm", "eager"])
def test_a_model_shrinks_and_matches_its_twin_and_routers_stay_float(way):
    model = moe()
    model.set_experts_implementation(way)
    assert reasons(model) == {"model.layers.0.mlp.gate.weight": "it is a router"}
    small = quantized(model)
    report = qcompile.explain(small)
    assert report.coverage > 0.99
    assert report.model_bytes < qcompile.explain(model).model_bytes / 5
    twin = twin_of(small)
    with torch.inference_mode():
        assert_matches(twin, small, tokens(), layers=4)
    if way == "grouped_mm":  # In float32, transformers compiles it as an op of its own.
        assert_matches(twin_of(small), compiled(model, fullgraph=True), tokens(), layers=4)


def test_a_float_stack_gets_its_gradient_under_the_backend():
    model, (x, choice) = experts(SPELLINGS["columns"][0]), example()
    compiled(model)(x, choice).sum().backward()
    assert relative_error(model.w.grad, torch.autograd.grad(model(x, choice).sum(), model.w)[0]) < 0.01


@pytest.mark.parametrize("options", [{}, {"bits": 4.5}, {"calibration": [torch.arange(16, device=DEVICE)[None]]}])
def test_a_model_is_saved_and_loaded(options, tmp_path):
    small = quantized(moe(), **options)
    assert "model.layers.0.mlp.experts.down_proj" in formats(small)
    qcompile.save(small, tmp_path)
    assert_same(qcompile.load(tmp_path), small)


def test_a_model_exports_to_onnx(tmp_path):
    assert qcompile.export_onnx(moe(), tokens(), tmp_path / "model.onnx").error < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_decode_step_is_one_cuda_graph(way, batch):
    small, prompt = quantized(moe(torch.bfloat16)), tokens()[:batch]
    small.model.layers[0].mlp.gate.weight.data.normal_(0, 0.1)  # so that the experts' shares differ
    small.set_experts_implementation(way)
    settings = {"max_new_tokens": 12, "min_new_tokens": None, "eos_token_id": None, "do_sample": False}
    out = qcompile.generate(small, prompt, **settings, return_dict_in_generate=True, output_logits=True)
    assert step_of(small, {}).is_whole
    exact = twin_of(small)(out.sequences[:, :-1]).logits[:, prompt.shape[1] - 1 :]
    assert relative_error(torch.stack(out.logits, 1), exact) < tolerance(torch.bfloat16, DEVICE, layers=8)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 600])
@pytest.mark.parametrize("spelling", ["columns", "groups"])
def test_a_replay_follows_a_new_choice(spelling, rows):
    small = quantized(experts(*SPELLINGS[spelling]), example())
    x, choice, graph = randn(rows, K, dtype=torch.bfloat16), torch.zeros(rows).to(DEVICE).long(), torch.cuda.CUDAGraph()
    small(x, choice)
    with torch.cuda.graph(graph):
        y = small(x, choice)
    choice.random_(E)
    graph.replay()
    assert relative_error(y, twin_of(small)(x, choice)) < tolerance(x.dtype, DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@torch.no_grad()
def test_small_float_products_beside_a_stack_need_no_cublas(dtype):
    def body(m, x, choice):
        return m.stack(x, choice), m.router(x[:1]), (x[0, :, None] @ x[1:2]).view(-1)

    stack, (x, choice) = quantized(experts(SPELLINGS["columns"][0]), example()), example()
    model, x = Function(body, stack=stack, router=nn.Linear(K, 4)).to(DEVICE, dtype), x.to(dtype)
    found, codes = run_and_get_code(compiled(model), x, choice)
    assert "extern_kernels." not in "".join(codes)
    for each, expected in zip(found, model(x, choice), strict=True):
        assert (each.shape, each.dtype) == (expected.shape, dtype)
        assert relative_error(each, expected) < tolerance(dtype, DEVICE)
