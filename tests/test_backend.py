"""`torch.compile(model, backend="qcompile")`."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import qcompile
from qcompile import ops
from qcompile.backend import entry
from qcompile.testing import assert_matches, twin_of
from support import DEVICE, Function, compiled, formats, mlp, quantized, randn, relative_error, tiny_llama


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"scheme": "int8", "group_size": -1}, {"exclude": ["0"]}])
def test_the_backend_and_quantize_give_one_answer(dtype, options):
    model, x = mlp().to(dtype), randn(3, 128, dtype=dtype)
    before, packed = model(x), quantized(model, x, **options)
    with torch.no_grad():
        assert torch.equal(compiled(model, options=options)(x), packed(x))
        assert torch.equal(compiled(packed)(x), packed(x))
    assert_matches(qcompile.dequantize(packed), packed, x, layers=2)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("options", [{}, {"overrides": {"lm_head": {"scheme": "int4"}}}])
def test_a_tied_llama_matches_its_twin(options):
    model, ids = tiny_llama(tie_word_embeddings=True), torch.randint(320, (2, 5), device=DEVICE)
    assert_matches(twin_of(model, **options), compiled(model, options=options, fullgraph=True), ids, layers=4)


@pytest.mark.parametrize("dynamic", [None, True])
def test_forty_row_counts_take_a_few_compilations(dynamic):
    model, graphs = mlp(), []
    fast, twin = compiled(model, dynamic=dynamic, options={"passes": [graphs.append]}), twin_of(model, randn(1, 128))
    for rows in range(1, 41):
        assert_matches(twin, fast, randn(rows, 128), layers=2)
    assert len(graphs) == 2


@pytest.mark.parametrize("how", [{"mode": "reduce-overhead"}, {"options": {"cudagraphs": True}}])
def test_cuda_graphs_follow_new_inputs_and_new_weights(how):
    model = mlp()
    fast = compiled(model, **how)
    for turn in range(6):
        if turn == 4:
            model[0].weight.data.normal_()
        x = randn(1, 128)
        assert_matches(twin_of(model, x), fast, x, layers=2)


def test_inductor_is_told_that_the_parts_stay_put_and_gets_no_float_matrix(monkeypatch):
    seen = {}

    def spy(graph, inputs, **settings):
        seen.update(static=list(settings["static_input_idxs"]), inputs=inputs)
        return compile_fx_inner(graph, inputs, **settings)

    monkeypatch.setattr(entry, "compile_fx", functools.partial(compile_fx, inner_compile=spy))
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        compiled(mlp())(randn(3, 128))
    moving = [tensor.shape for i, tensor in enumerate(seen["inputs"]) if i not in seen["static"]]
    assert moving == [(3, 128)]
    assert [tensor.shape for tensor in seen["inputs"] if tensor.dtype == torch.float32 and tensor.ndim == 2] == moving


@pytest.mark.parametrize("packed_first", [False, True])
def test_gradients_match_the_twins(packed_first):
    model = Function(lambda m, x, ids: m.net(x + m.table(ids)), net=mlp(), table=nn.Embedding(50, 128, padding_idx=1))
    inputs = randn(3, 128).requires_grad_(), torch.tensor([1, 7, 7], device=DEVICE)
    model = quantized(model.to(DEVICE), inputs) if packed_first else model.to(DEVICE)
    twin = twin_of(model, inputs).requires_grad_()
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    found, expected = (
        torch.autograd.grad(call(*inputs).square().sum(), [inputs[0], *map(owner.get_parameter, names)])
        for call, owner in ((compiled(model), model), (twin, twin))
    )
    assert len(names) == (2 if packed_first else 5)
    assert max(map(relative_error, found, expected)) < 1e-2


def test_calls_whose_meaning_tracing_would_lose_are_kept():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def body(m, x):
        with torch.no_grad():
            constant = m.a(x)
        return checkpoint(m.b, Reverse.apply(m.a(x)) + constant, use_reentrant=False)

    model, x = Function(body, a=mlp()[0], b=mlp()[1]), randn(2, 128).requires_grad_()
    model = quantized(model, x)
    found, expected = (
        torch.autograd.grad(call(x).sum(), x)[0]
        for call in (compiled(model, fullgraph=True), qcompile.dequantize(model))
    )
    assert relative_error(found, expected) < 1e-2


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_is_honoured(inside):
    autocast = functools.partial(torch.autocast, DEVICE.type, torch.bfloat16)

    def body(m, x):
        with autocast(enabled=inside or torch.is_autocast_enabled(DEVICE.type)):
            return m.net(x)

    model, x = Function(body, net=mlp()), randn(3, 128)
    twin = twin_of(model, x)
    with torch.no_grad(), autocast(enabled=not inside):
        y = compiled(model)(x)
        assert y.dtype == torch.bfloat16
        assert relative_error(y, twin(x)) < 1e-2


def test_sizes_that_depend_on_data_are_survived():
    model, x = Function(lambda m, x: m.net(x[x[:, 0] > 0]), net=mlp()), randn(9, 128)
    assert_matches(twin_of(model, x), compiled(model, fullgraph=True), x, layers=2)


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_own_transformer_layer_is_quantized(norm_first):
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=norm_first).to(DEVICE).eval()
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=DEVICE)
    inputs = {"src": randn(2, 5, 64), "src_key_padding_mask": padding}
    assert len(formats(quantized(model, inputs))) == 4
    assert_matches(twin_of(model, inputs), compiled(model), inputs, layers=1)


def test_torchs_own_attention_is_quantized():
    model, x = nn.MultiheadAttention(64, 4, batch_first=True).to(DEVICE).eval(), randn(2, 5, 64)
    inputs = (x, x, x, None, True, torch.ones(5, 5, dtype=torch.bool, device=DEVICE).triu(1))
    assert_matches(twin_of(model, inputs), compiled(model), inputs, layers=2)


@torch.no_grad()
def test_an_input_that_inductor_would_lay_out_transposed_is_right():
    model = Function(lambda m, x: m.fc((x * x.sigmoid()).mT), fc=mlp()[0])
    x = randn(1, 128, 6)
    assert_matches(twin_of(model, x), compiled(model), x)


def test_a_function_of_modules_is_quantized():
    first, second, x = mlp(), mlp(), randn(2, 128)
    twin = twin_of(nn.Sequential(first, second), x)
    assert_matches(twin, compiled(lambda x: second(first(x))), x, layers=4)


def test_a_users_pass_runs_on_the_rewritten_graph():
    def drop_biases(program):
        for node in program.calls(ops.linear):
            node.update_arg(3, None)

    with torch.no_grad():
        assert not compiled(mlp(), options={"passes": [drop_biases]})(randn(1, 128) * 0).any()


def test_a_graph_with_nothing_to_rewrite_runs():
    x = randn(2, 8)
    assert torch.equal(compiled(Function(lambda m, x: x.T))(x), x.T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schem": "int8"}, "Did you mean 'scheme'"),
        ({"group_size": 7}, "multiple of 32"),
        ({"exclude": ["9"]}, "no module"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        compiled(mlp(), options=options)(randn(1, 128))


def test_a_weight_that_is_not_finite_is_named():
    model = mlp()
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"1\.weight holds NaN"):
        compiled(model)(randn(1, 128))


def broken_stack():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = mlp()

        def forward(self, x):
            x = self.a(x)
            torch._dynamo.graph_break()
            return self.b(x)

    def body(m, x):
        for block in m.blocks:
            x = block(x)
        return x

    return Function(body, blocks=nn.ModuleList(Block() for _ in range(12)))


@pytest.mark.parametrize("options", [{}, {"exclude": ["blocks.*.a"]}])
def test_blocks_that_share_a_graph_each_use_their_own_weights(options):
    model, x = broken_stack(), randn(2, 128)
    with torch.no_grad():
        assert torch.equal(compiled(model, options=options)(x), quantized(model, x, **options)(x))


@pytest.mark.parametrize("pattern", ["blocks.0", "blocks.5.b"])
def test_a_pattern_that_a_shared_graph_cannot_honour_is_refused_and_quantize_honours_it(pattern):
    model, x = broken_stack(), randn(2, 128)
    with torch.no_grad():
        with pytest.raises(ValueError, match="shares a compiled graph"):
            compiled(model, options={"exclude": [pattern]})(x)
        packed = quantized(model, x, exclude=[pattern])
        assert torch.equal(compiled(packed)(x), packed(x))


def test_the_recompile_limit_never_means_float_in_any_thread(monkeypatch):
    def in_a_new_thread(work, *given):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.no_grad()(work), *given).result()

    model = mlp()
    twin, fast = twin_of(model, randn(1, 128)), compiled(model, dynamic=False)
    limits = {"recompile_limit": 2, "accumulated_recompile_limit": 5, "fail_on_recompile_limit_hit": False}
    for name, limit in limits.items():
        monkeypatch.setattr(torch._dynamo.config._config[name], "default", limit)
    with torch._dynamo.config.patch(limits):
        with pytest.warns(UserWarning, match="does not fall back to the float weights"):
            for rows in range(1, 5):
                in_a_new_thread(assert_matches, twin, fast, randn(rows, 128), 2)
        for rows in (5, 6):
            with pytest.raises(Exception, match=r"would run this code in float|recompile_limit"):
                in_a_new_thread(fast, randn(rows, 128))


def test_running_out_of_memory_points_to_quantize(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("qcompile.backend.store.pack", exhausted)
    with pytest.raises(torch.OutOfMemoryError, match=r"Call qcompile\.quantize"):
        compiled(mlp())(randn(1, 128))


def test_a_parameter_that_no_module_holds_is_quantized():
    layer, x = mlp()[0], randn(2, 128)
    with torch.no_grad():
        y = compiled(lambda x, w, b: F.linear(x, w, b))(x, layer.weight, layer.bias)
        assert torch.equal(y, quantized(layer, x)(x))


@pytest.mark.parametrize(("rows", "calls"), [(600, 1), (2, 0)])
@torch.no_grad()
def test_a_cpu_graph_calls_torchs_kernel_itself_at_a_few_rows(rows, calls):
    model, x = nn.Sequential(nn.Linear(100, 50), nn.ReLU()), torch.randn(rows, 100)
    fast = compiled(model)
    assert_matches(twin_of(model, x), fast, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    assert sum(event.name.startswith("qcompile::") for event in profile.events()) == calls


@torch.no_grad()
def test_a_bfloat16_graph_calls_the_cpus_packed_kernel_itself_and_rounds_as_eager_does():
    model = nn.Sequential(nn.Linear(128, 256, bias=False), nn.Linear(256, 128)).bfloat16()
    x = torch.randn(2, 128).bfloat16()
    small = quantized(model, x, scheme="int8")
    y, (code,) = run_and_get_code(compiled(small), x)
    assert torch.equal(y, small(x))
    assert code.count("= torch.ops.qcompile.") == 1  # the one with a bias
