"""Decoding in a user's own loop and in transformers', where the backend replays the steps by itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import qcompile
from qcompile import ops
from qcompile.backend import cuda_graphs, decode_steps, effects
from qcompile.testing import tolerance, twin_of
from support import DEVICE, compiled, relative_error, tiny_llama

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
ALLOWED = tolerance(DTYPE, DEVICE, layers=16)


@pytest.fixture
def captures(monkeypatch):
    made, plain = [], decode_steps.Captured
    monkeypatch.setattr(decode_steps, "Captured", lambda *given: made.append(1) or plain(*given))
    return made


@torch.no_grad()
def decode(model, fast, texts):
    """Each text's logits from its sixth token on. The texts take turns, each with a cache of its own."""
    caches = [transformers.StaticCache(model.config, 16) for _ in texts]
    pairs = list(zip(texts, caches, strict=True))
    for ids, cache in pairs:
        model(ids[:, :5], past_key_values=cache)
    steps = [[fast(ids[:, [i]], past_key_values=cache).logits for ids, cache in pairs] for i in range(5, 12)]
    return torch.cat([torch.cat(step) for step in steps], 1)


def test_a_llama_block_is_five_ops_and_steps_replay_unseen_in_any_thread(captures):
    model, seen = qcompile.quantize(tiny_llama(DTYPE)), []
    fast, ids = compiled(model, options={"passes": [seen.append]}), torch.randint(320, (2, 12), device=DEVICE)
    exact = twin_of(model).float()(ids).logits[:, 5:]
    assert relative_error(decode(model, fast, ids.split(1)), exact) < ALLOWED
    assert len(captures) == 2 * (DEVICE.type == "cuda")
    with ThreadPoolExecutor(2) as pool:
        assert (
            relative_error(torch.cat(list(pool.map(lambda text: decode(model, fast, [text]), ids.split(1)))), exact)
            < ALLOWED
        )
    (program,) = seen
    kinds = [node.target for node in program.calls(ops.linear, ops.fused_linear, ops.attention)]
    assert kinds == [ops.fused_linear, ops.attention, *[ops.fused_linear] * 3] * 2 + [ops.fused_linear]
    assert not any(fusion.declined for fusion in program.fusions)
    assert not effects.needs_host(program)
    assert not effects.makes_a_cache(program)


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_model_compile_reaches_transformers_generate_and_is_never_stale(cache, captures):
    model, seen = tiny_llama(DTYPE, num_hidden_layers=1), []
    model.compile(backend="qcompile", options={"cudagraphs": True, "passes": [seen.append]})
    settings = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None, "max_new_tokens": 6}
    for _ in range(3):
        output = model.generate(torch.randint(3, 320, (1, 5), device=DEVICE), cache_implementation=cache, **settings)
        exact = twin_of(model).float()(output.sequences).logits[:, 4:-1]
        assert relative_error(torch.stack(output.logits, 1), exact) < ALLOWED
        model.lm_head.weight.data.neg_()
    assert bool(captures) == (cache == "static" and DEVICE.type == "cuda")
    assert effects.makes_a_cache(seen[cache == "dynamic"])


@pytest.mark.gpu
def test_a_graph_outlives_the_freeing_of_cublas_workspaces():
    """Inductor frees them all when it captures. A long, thin product keeps partial sums there."""
    x, w = (torch.randn(size, 2**16, device=DEVICE, dtype=DTYPE) for size in (16, 64))
    expected = cuda_graphs.warm_up(lambda: x @ w.T)
    captured = cuda_graphs.Captured(lambda: x @ w.T, DEVICE)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.zeros(2**25, device=DEVICE, dtype=torch.uint8) for _ in range(4)]
    captured.replay()
    assert torch.equal(captured.result, expected)
    assert not any(each.any() for each in others)
