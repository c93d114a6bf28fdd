"""A quantized model does what any module does."""

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qcompile
from qcompile.testing import assert_matches
from support import DEVICE, compiled, formats, mlp, quantized, randn, tiny_llama

USES = {
    "compile": lambda model, ids: compiled(model)(ids),
    "generate": lambda model, ids: qcompile.generate(model, ids, max_new_tokens=3),
    "explain": lambda model, ids: qcompile.explain(model, ids),
    "rewrite": lambda model, ids: qcompile.rewrite(model, {"input_ids": ids, "use_cache": False}),
}


@pytest.mark.parametrize("use", USES)
def test_it_is_cast_moved_copied_and_freed_after_any_use(use):
    small, ids = quantized(tiny_llama(num_hidden_layers=1)), torch.randint(3, 320, (1, 4), device=DEVICE)
    with torch.no_grad():
        USES[use](small, ids)
    copies, before = [copy.deepcopy(small), pickle.loads(pickle.dumps(small))], formats(small)
    expected = small(ids).logits
    small.to(DEVICE).cpu().half().to(DEVICE)
    assert (formats(small), small(ids).logits.dtype) == (before, torch.half)
    assert_matches(qcompile.dequantize(small), small, ids, layers=4)
    codes = weakref.ref(small.lm_head.weight.tensors[0].untyped_storage())
    del small
    gc.collect()
    assert codes() is None
    assert all(torch.equal(each(ids).logits, expected) for each in copies)


@pytest.mark.parametrize("packed_first", [True, False])
def test_a_compiled_model_follows_casts_and_moves(packed_first):
    x = randn(3, 128)
    model = quantized(mlp(), x) if packed_first else mlp()
    fast = compiled(model)
    for device, dtype in [(DEVICE, torch.float32), ("cpu", torch.half), (DEVICE, torch.float32)]:
        fast.to(device, dtype)
        twin = qcompile.dequantize(model if packed_first else quantized(model, x.to(device, dtype)))
        assert_matches(twin, fast, x.to(device, dtype), layers=2)


def test_assigning_to_data_takes_a_quantized_weights_codes_and_refuses_floats():
    x = randn(3, 128)
    model, other = quantized(mlp(), x), quantized(mlp(), x, scheme="nf4")
    fast = compiled(model)
    fast(x)
    for own, given in zip(model.parameters(), other.parameters(), strict=True):
        own.data = given.data.cpu().half().to(DEVICE)
    for candidate in (model, fast):
        assert_matches(qcompile.dequantize(other.half()), candidate, x.half(), layers=2)
    with pytest.raises(RuntimeError, match="cannot be edited in place"):
        model[0].weight.data = randn(256, 128)


@pytest.mark.parametrize("how", ["eager", "quantized and compiled", "compiled"])
def test_threads_get_their_own_answers(how):
    inputs = [randn(4, 128) for _ in range(16)]
    model = mlp() if how == "compiled" else quantized(mlp(), inputs[0])
    run = torch.inference_mode()(model if how == "eager" else compiled(model))
    run(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(run, inputs * 8))
    assert all(torch.equal(y, run(x)) for x, y in zip(inputs * 8, found, strict=True))


@pytest.mark.parametrize("packed_first", [True, False])
@torch.no_grad()
def test_memory_is_flat_over_10_000_calls_and_is_given_back(packed_first):
    def held():
        gc.collect()
        return sys.getallocatedblocks() + (torch.cuda.memory_allocated() if DEVICE.type == "cuda" else 0)

    x = randn(64, 128)
    model = quantized(mlp(hidden=64), x) if packed_first else mlp(hidden=64)
    fast, weight = compiled(model, dynamic=True), model[0].weight
    parts = weakref.ref((weight.tensors[0] if packed_first else weight).untyped_storage())
    for rows in range(1, 65):
        fast(x[:rows])
    before = held()
    for call in range(10_000):
        fast(x[: 1 + call % 64])
    assert held() - before < 2_000  # Python's objects, and the GPU's bytes
    del model, fast, weight
    gc.collect()
    assert parts() is None
