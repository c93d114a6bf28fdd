"""peft's LoRA on a frozen quantized model."""

import peft
import pytest
import torch
import transformers
from torch import nn

import qcompile
from qcompile.testing import assert_matches
from support import DEVICE, compiled, mlp, quantized, randn, relative_error, tiny_llama

WEIGHT_ONLY = ["int4", "int8", "int3", "int2", "nf4", "fp4", "e2m1", "sparse4", "e8p", "e8p3", "e8p4"]


def with_lora(model, targets="all-linear", random=True, name="default"):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=not random), name)


def gradients(loss, model):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, trained(model))])


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
def test_gradients_match_the_twins_and_no_float_weight_is_kept_for_them(scheme):
    x = randn(5, 128).requires_grad_()
    small = quantized(mlp(), x, scheme=scheme)
    twin, small = with_lora(qcompile.dequantize(small), ["0", "1"]), with_lora(small, ["0", "1"])
    exact = gradients(twin(x).square().sum(), twin)
    for run in [small, *[compiled(small, fullgraph=True)] * (scheme in ("int4", "e8p") or x.is_cuda)]:
        kept, _ = [], run(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):  # noqa: B023
            loss = run(x).square().sum()
        assert max(each.numel() for each in kept if each.is_floating_point()) < 128 * 256 / 4
        assert relative_error(gradients(loss, small), exact) < 0.02


def test_switching_an_adapter_off_or_swapping_it_takes_effect_on_the_next_call():
    x = randn(5, 128)
    small = quantized(mlp(), x)
    twin, small = with_lora(qcompile.dequantize(small), ["0"]), with_lora(small, ["0"])
    fast, outputs = compiled(small), []
    for model in (twin, small):
        torch.manual_seed(2)
        model.add_adapter("other", peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=False))
    for change in (lambda m: None, lambda m: m.set_adapter("other"), lambda m: m.disable_adapter_layers()):
        change(twin), change(small)
        assert_matches(twin, fast, x, layers=2)
        outputs.append(twin(x))
    assert min(relative_error(outputs[i], outputs[i - 1]) for i in range(3)) > 0.05


@pytest.mark.parametrize(
    "train",
    [
        lambda m: m.requires_grad_(),
        lambda m: setattr(m[0].weight, "requires_grad", True),
        lambda m: nn.Parameter(m[0].weight),
    ],
)
def test_training_the_quantized_weight_itself_is_refused(train):
    small = quantized(mlp(), randn(1, 128))
    with pytest.raises(RuntimeError, match=r"cannot be trained.*adapter"):
        train(small)
    assert not small[0].weight.requires_grad


@pytest.mark.parametrize("safely", [False, True])
def test_merging_an_adapter_into_codes_is_refused(safely):
    with pytest.raises(RuntimeError, match="cannot be edited in place"):
        with_lora(quantized(mlp(), randn(1, 128)), ["0"]).merge_and_unload(safe_merge=safely)


def test_checkpointed_blocks_train_as_plain_ones_do():
    small, ids = (
        peft.prepare_model_for_kbit_training(quantized(tiny_llama(torch.bfloat16)), False),
        torch.randint(320, (2, 9), device=DEVICE),
    )
    small = with_lora(small).train()
    exact = gradients(small(ids, labels=ids).loss, small)
    small.gradient_checkpointing_enable({"use_reentrant": False})
    assert relative_error(gradients(small(ids, labels=ids).loss, small), exact) < 1e-3


@pytest.mark.hub
def test_a_lora_on_smollm2_has_the_twins_gradients_and_lowers_its_loss():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "The blue heron of Quillmarsh keeps seven brass keys."
    small = qcompile.load(name, device=DEVICE, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(DEVICE)
    twin, small = (with_lora(each, ["q_proj", "down_proj"], False) for each in (qcompile.dequantize(small), small))
    found, exact = (gradients(each(ids, labels=ids).loss, each) for each in (small, twin))
    assert relative_error(found, exact) < 0.1
    optimizer, losses = torch.optim.Adam(trained(small), 3e-3), []
    for _ in range(4):
        losses.append(small(ids, labels=ids).loss)
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    print(
        f"gradients differ by {relative_error(found, exact):.3f}; losses {[round(each.item(), 2) for each in losses]}"
    )
    assert losses[-1] < 0.7 * losses[0]
