"""The backend on a float model: every way of changing the floats reaches the next call."""

import contextlib
import copy
import functools
import gc
import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qcompile
from qcompile.backend import store, tripwire
from qcompile.testing import assert_matches, twin_of
from support import DEVICE, compiled, mlp, quantized, randn


def optimizer_step(model, **settings):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(model.parameters(), lr=0.1, **settings).step()


def swap_two_rows(model):
    model[0].weight.data[[0, 1]] = model[0].weight.data[[1, 0]]


EDITS = {
    "load_state_dict": lambda model: model.load_state_dict(mlp(128, 128).state_dict()),
    "assign": lambda model: model.load_state_dict(mlp(128, 128).state_dict(), assign=True),
    "new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(randn(128, 128))),
    "data.mul_": lambda model: model[0].weight.data.mul_(-1),
    "data =": lambda model: setattr(model[0].weight, "data", randn(128, 128)),
    "data = its own transpose": lambda model: setattr(model[0].weight, "data", model[0].weight.data.T),
    "one value": lambda model: model[1].weight.data[5, 5].add_(1),
    "two rows swapped": swap_two_rows,
    "fused optimizer": lambda model: optimizer_step(model, fused=True),
    "foreach optimizer": lambda model: optimizer_step(model, foreach=True),
    "foreach on data": lambda model: torch._foreach_neg_([model[0].weight.data]),
}


def assert_follows(model, edit, *others):
    x, calls = randn(2, 128), (compiled(model), *others)
    for _ in range(3):
        with torch.no_grad():
            before = [call(x) for call in calls]
        edit(model)
        with torch.no_grad():
            assert torch.equal(calls[0](x), quantized(model, x)(x))
            assert not any(torch.equal(call(x), old) for call, old in zip(calls, before, strict=True))


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_reaches_the_next_call(edit):
    assert_follows(mlp(128, 128), edit)


def on_lists(op, *given):
    op(*([each] if torch.is_tensor(each) else each for each in given))


@pytest.mark.filterwarnings("ignore")
def test_every_in_place_op_that_changes_a_weight_trips_its_wire():
    tripwire.watch_list_writes()
    other, index = torch.rand(32, 32, device=DEVICE), torch.arange(32, device=DEVICE)
    patterns = [(), (0.5,), (1,), (other,), (other, other), (other, 0.5), (other > 0.5, 0.5), (other > 0.5, other)]
    patterns += [(0, index, other), (0, index, 0.5), (0, index.expand(32, 32), other), (index, other[0]), (2, 0, 0.5)]
    not_writes = ("_", "resize", "as_strided", "set_", "share_memory", "map", "apply", "sparse", "rename")
    methods = [name for name in dir(torch.Tensor) if name.endswith("_") and not name.startswith(not_writes)]
    calls = {name: getattr(torch.Tensor, name) for name in methods}
    for name in (name for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_")):
        calls[name] = functools.partial(on_lists, getattr(torch, name))
    changed = set()
    for (name, call), given in itertools.product(calls.items(), patterns):
        weight = other.T.contiguous()
        tripwire.arm(weight)
        with contextlib.suppress(TypeError, RuntimeError, IndexError, ValueError):
            call(weight.data, *given)
        if not torch.equal(weight, other.T):
            changed.add(name)
            assert not tripwire.is_armed(weight), name
    assert len(changed) > 120


def test_an_edit_reaches_every_graph_that_reads_the_weight():
    model = mlp()
    assert_follows(
        model, EDITS["data.mul_"], compiled(model, options={"scheme": "int8"}), compiled(model, dynamic=True)
    )


@pytest.mark.skipif(DEVICE.type != "cpu", reason="memory that only the CPU shares")
@pytest.mark.parametrize("early", [True, False])
def test_a_write_through_numpy_reaches_the_next_call(early):
    model = mlp()
    arrays = [model[0].weight.detach().numpy()] if early else []

    def edit(model):
        arrays.append(arrays[0] if arrays else model[0].weight.detach().numpy())
        arrays[0] *= -1

    assert_follows(model, edit)


def test_weights_mapped_from_a_checkpoint_are_watched_cheaply(tmp_path):
    model = mlp()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    model.load_state_dict(load_file(tmp_path / "model.safetensors", device=str(DEVICE)), assign=True)
    with torch.no_grad():
        compiled(model)(randn(2, 128))
    assert tripwire.is_armed(model[0].weight)
    assert_follows(model, EDITS["data.mul_"])


def test_weights_made_in_inference_mode_are_watched():
    with torch.inference_mode():
        assert_follows(mlp(), lambda model: model[0].weight.mul_(-1))


def test_merging_and_disabling_an_adapter_take_effect():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(mlp(), peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=False)).eval()
    x, fast = randn(2, 128), compiled(model)
    for change in (lambda: None, model.merge_adapter, model.unmerge_adapter, model.disable_adapter_layers):
        change()
        assert_matches(twin_of(model, x), fast, x, layers=2)


def test_unchanged_weights_are_neither_quantized_nor_checksummed_again(monkeypatch):
    model, x = mlp(), randn(2, 128)
    fast = compiled(model)
    with torch.no_grad():
        expected = fast(x)
        monkeypatch.setattr(store, "pack", None)
        model[0].weight.data_ptr()  # a false alarm
        assert torch.equal(fast(x), expected)
        monkeypatch.setattr(tripwire, "checksum", None)
        assert torch.equal(fast(x), expected)


def test_packed_copies_die_with_their_model_and_a_copy_lives_on():
    gc.collect()
    held, model, x = len(store.STORE.copies), mlp(), randn(2, 128)
    with torch.no_grad():
        expected = compiled(model)(x)
        assert len(store.STORE.copies) == held + 2
        clone = copy.deepcopy(model)
        del model
        gc.collect()
        assert len(store.STORE.copies) == held
        assert torch.equal(compiled(clone)(x), expected)


@torch.no_grad()
def test_a_compiled_model_follows_a_weight_of_another_format_and_checks_no_part(monkeypatch):
    floats, x = mlp(), randn(3, 128)
    model = quantized(floats, x)
    fast = compiled(model)
    fast(x)
    for options in ({"group_size": 32}, {"scheme": "int8"}):
        model[0].weight = quantized(floats, x, **options)[0].weight
        assert_matches(qcompile.dequantize(model), fast, x, layers=2)
    monkeypatch.setattr(model[0].weight, "codes", None)  # which a guard would see
    with torch.compiler.set_stance("fail_on_recompile"):
        fast(x)
