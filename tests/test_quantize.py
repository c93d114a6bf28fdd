"""`quantize`, `dequantize`, the options, and the weight that stands in the model."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qcompile
from qcompile.plan import jobs
from qcompile.plan.report import held_bytes
from qcompile.testing import assert_matches
from qcompile.weight import SavedWeight
from support import DEVICE, Function, formats, mlp, quantized, randn, reasons, relative_error, tiny_llama


def test_defaults_give_int8_to_the_embedding_and_the_head():
    found = formats(quantized(tiny_llama(intermediate_size=192)))
    assert found.pop("model.embed_tokens.weight") == found.pop("lm_head.weight") == "int8/g128"
    assert (
        found.pop("model.layers.0.mlp.down_proj.weight")
        == found.pop("model.layers.1.mlp.down_proj.weight")
        == "int4/g64"
    )
    assert list(found.values()) == ["int4/g128"] * 12


def test_a_tied_head_is_stored_once_unless_it_is_asked_to_differ():
    model = tiny_llama(tie_word_embeddings=True)
    tied = quantized(model)
    assert tied.lm_head.weight is tied.model.embed_tokens.weight
    twin = qcompile.dequantize(tied)
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    split = formats(quantized(model, overrides={"lm_head": {"scheme": "int4"}}))
    assert (split["lm_head.weight"], split["model.embed_tokens.weight"]) == ("int4/g128", "int8/g128")
    assert "lm_head.weight" not in formats(quantized(model, exclude="lm_head"))


def test_patterns_reach_into_the_modules_that_they_name():
    options = {
        "exclude": ["model.layers.0", "*.self_attn"],
        "overrides": {"*.up_proj": {"scheme": "int8", "group_size": -1}},
    }
    found = formats(quantized(tiny_llama(), group_size=32, **options))
    assert {name: label for name, label in found.items() if "layers" in name} == {
        "model.layers.1.mlp.gate_proj.weight": "int4/g32",
        "model.layers.1.mlp.up_proj.weight": "int8/row",
        "model.layers.1.mlp.down_proj.weight": "int4/g32",
    }


def test_routers_adapters_and_small_matrices_stay_float_unless_overridden():
    def body(m, x):
        return m.gate(x).softmax(-1).topk(2).values, m.lora_A(x), m.small(x)

    layers = {
        "gate": nn.Linear(128, 64),
        "lora_A": nn.Linear(128, 64),
        "small": nn.Linear(128, 4),
        "idle": nn.Linear(64, 64),
    }
    model, x = Function(body, **layers), torch.randn(2, 128)
    assert reasons(model, x) == {
        "gate.weight": "it is a router",
        "lora_A.weight": "it is an adapter",
        "small.weight": "it is too small to gain",
        "idle.weight": "it was not used by the example",
    }
    assert list(formats(quantized(model, x, overrides={"*": {}}))) == ["gate.weight", "lora_A.weight", "small.weight"]


@pytest.mark.parametrize("group_size", [None, 128, 256])
def test_a_width_that_no_group_divides_is_right_and_smaller(group_size):
    x = randn(3, 288, dtype=torch.float16)
    model = quantized(nn.Linear(288, 288).to(x), x, group_size=group_size)
    assert_matches(qcompile.dequantize(model), model, x)
    assert held_bytes(model.weight) < 288 * 288 * 2 / 2.5


def test_branches_and_breaks_are_survived_and_a_list_of_examples_covers_both_sides():
    model = Function(lambda m, x: m.a(x) if x.sum().item() > 0 else m.b(x), a=nn.Linear(64, 64), b=nn.Linear(64, 64))
    x = torch.ones(1, 64)
    assert list(formats(quantized(model, x))) == ["a.weight"]
    assert list(formats(quantized(model, [x, (-x,)]))) == ["a.weight", "b.weight"]


def test_floats_are_freed_one_weight_at_a_time(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    storages, alive = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []
    pack = jobs.pack
    monkeypatch.setattr(
        jobs, "pack", lambda *job: alive.append(sum(ref() is not None for ref in storages)) or pack(*job)
    )
    gc.disable()
    try:
        assert qcompile.quantize(model, torch.randn(1, 64)) is model
    finally:
        gc.enable()
    assert alive == [4, 3, 2, 1]
    assert all(ref() is None for ref in storages)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupsize": 64}, "unknown option 'groupsize'. Did you mean 'group_size'"),
        ({"scheme": "int44"}, "unknown scheme 'int44'. Did you mean 'int4'"),
        ({"group_size": 100}, "group_size must be a positive multiple of 32"),
        ({"group_size": 0}, "group_size must be"),
        ({"group_size": "64"}, "group_size must be"),
        ({"exclude": ["q_proj"]}, r"'q_proj' matches no module that has weights. Did you mean '\*.q_proj'"),
        ({"exclude": ["lm_haed"]}, "Did you mean 'lm_head'"),
        ({"exclude": 3}, "exclude must be a list of glob patterns"),
        ({"overrides": {"lm_head": "int8"}}, "overrides must map patterns to options"),
        ({"overrides": {"lm_head": {"schema": "int8"}}}, "Did you mean 'scheme'"),
        ({"overrides": {"nothing": {"scheme": "int8"}}}, "'nothing' matches no module"),
        ({"cudagraphs": "yes"}, "cudagraphs must be True or False"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(options, message):
    model = tiny_llama()
    with pytest.raises(ValueError, match=message):
        qcompile.quantize(model, **options)
    assert not formats(model)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_named_and_changes_nothing(bad):
    model = mlp()
    model[1].weight.data[7, 9] = bad
    with pytest.raises(ValueError, match=r"1\.weight holds NaN or infinite values"):
        qcompile.quantize(model, randn(1, 128))
    assert not formats(model)


def test_a_missing_or_failing_example_changes_nothing():
    model = mlp()
    parameters = list(model.parameters())
    with pytest.raises(ValueError, match="an example input is needed"):
        qcompile.quantize(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        qcompile.quantize(model, randn(1, 7))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


def test_quantizing_twice_is_refused():
    with pytest.raises(ValueError, match="already quantized"):
        qcompile.quantize(quantized(mlp(), randn(1, 128)), randn(1, 128))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_quantized_model_runs_eagerly_in_every_mode_without_decoding(mode):
    x = randn(2, 3, 128)
    model = Function(
        lambda m, x: torch.addmm(m.b, m.fc(x)[0], m.w) @ m.v.T, fc=mlp()[0], w=(256, 64), b=(64,), v=(96, 64)
    )
    with mode():
        model = quantized(model.to(DEVICE), x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = model(x)
    assert relative_error(y, qcompile.dequantize(model)(x)) < 1e-2
    assert {event.name for event in profile.events() if event.name.startswith("qcompile")} == {"qcompile::linear"}


def test_eager_gradients_and_autocast_match_the_twin():
    x = randn(3, 128).requires_grad_()
    model = quantized(mlp(), x)
    twin = qcompile.dequantize(model)
    found, expected = (torch.autograd.grad(m(x).square().sum(), [x, m[0].bias]) for m in (model, twin))
    assert max(map(relative_error, found, expected)) < 1e-2
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert model(x).dtype == torch.bfloat16
        assert relative_error(model(x), twin(x)) < 1e-2


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w.mul_(2),
        lambda w: w.data.zero_(),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w[3].zero_(),
        lambda w: w.data.view(-1)[:4].fill_(1),
        lambda w: torch.add(w, 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
    ],
)
def test_an_edit_that_would_be_lost_is_refused(edit):
    weight = quantized(mlp(), randn(1, 128))[0].weight
    with pytest.raises(RuntimeError, match="cannot be edited in place"):
        edit(weight)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_other_reads_see_the_decoded_values(mode):
    weight = quantized(mlp(), randn(1, 128))[0].weight
    dense = weight.dequantize()
    with mode():
        assert torch.equal(weight[3, :5] + 0, dense[3, :5])
        assert torch.equal(weight.detach().transpose(0, 1), dense.T)
        assert weight[0].tolist() == dense[0].tolist()
        assert torch.equal(F.normalize(weight), F.normalize(dense))


def test_copies_saved_states_and_float_states_all_load():
    x, floats = randn(2, 128), mlp()
    model, other = quantized(floats, x), quantized(mlp(), x)
    expected, clone = model(x), copy.deepcopy(model)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(x), other(x))
    assert torch.equal(clone(x), expected)
    with torch.serialization.safe_globals([SavedWeight]):
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    other.load_state_dict(floats.state_dict())
    assert torch.equal(model(x), expected)
    assert torch.equal(other(x), expected)


def test_casts_and_moves_keep_the_codes():
    x = torch.randn(2, 128)
    model = quantized(mlp().cpu(), x)
    values = model[0].weight.dequantize()
    model.half().to(DEVICE)
    assert_matches(qcompile.dequantize(model), model, x.half().to(DEVICE), layers=2)
    assert torch.equal(model.cpu().float()[0].weight.dequantize(), values)


@pytest.mark.gpu
def test_the_cpu_and_the_gpu_choose_the_same_codes():
    model, x = mlp(), randn(1, 128)
    on_gpu, on_cpu = quantized(model, x), quantized(model.cpu(), x.cpu())
    assert torch.equal(on_gpu[0].weight.dequantize().cpu(), on_cpu[0].weight.dequantize())
