"""`qcompile.generate` against transformers' own loop. Models are tiny, with random weights."""

import copy
import gc
import logging
import weakref
from unittest.mock import patch

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch._inductor.compile_fx import compile_fx

import qcompile
from qcompile import ops
from qcompile.generation import cache as step_cache
from qcompile.generation import loop, replay
from qcompile.generation.sampling import Sampler
from qcompile.generation.step import Step, step_of
from qcompile.kernels.argmax import argmax
from qcompile.testing import tolerance, twin_of
from support import DEVICE, KERNEL_DTYPES, compiled, quantized, relative_error, tiny_llama

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
LOGITS = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}


@pytest.fixture(autouse=True)
def fresh_state():
    """Keeps what was compiled, so that the tests of one model share its step."""
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return qcompile.quantize(tiny_llama(DTYPE, initializer_range=0.1))


@pytest.fixture
def reasons(caplog):
    caplog.set_level(logging.INFO, "qcompile")
    return lambda: [record.args[0] for record in caplog.records if "own loop" in record.msg]


def prompt(*lengths):
    """Left-padded."""
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {
        "input_ids": (torch.randint(3, 320, mask.shape) * mask).to(DEVICE),
        "attention_mask": mask.long().to(DEVICE),
    }


def assert_each_step_matches(twin, output, inputs):
    """One pass of the twin over the whole text, with no cache, gives every step's logits."""
    count = len(output.logits)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count - 1), value=1)
    with torch.no_grad():
        whole = twin.float()(output.sequences[:, :-1], attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0))
    allowed = tolerance(DTYPE, DEVICE, layers=8 * twin.config.num_hidden_layers)
    for step, logits in enumerate(output.logits):
        assert relative_error(logits, whole.logits[:, step - count]) < allowed, step
    assert torch.equal(torch.stack(output.logits, 1).argmax(-1), output.sequences[:, -count:])


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize(
    "lengths",
    [(9,), (11, 4, 7), pytest.param((400,), marks=pytest.mark.gpu)],  # On a GPU, one sequence starts with 512 slots.
    ids=["alone", "left-padded", "past 512"],
)
def test_200_steps_match_the_twin_while_the_cache_grows(model, lengths, reasons, monkeypatch):
    monkeypatch.setattr(loop, "GROWTH", 50)
    inputs = prompt(*lengths)
    output = qcompile.generate(model, **inputs, max_new_tokens=200, **LOGITS)
    assert (len(output.logits), reasons()) == (200, [])
    assert_each_step_matches(twin_of(model), output, inputs)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Gemma2", {"sliding_window": 16, "head_dim": 64}),
        ("Qwen3", {"head_dim": 32}),
        ("Phi3", {"sliding_window": 8, "partial_rotary_factor": 0.5}),
        ("GPT2", {}),
    ],
)
def test_other_families_match_their_twins_past_a_sliding_window(family, changes, reasons):
    model, inputs = qcompile.quantize(tiny_llama(DTYPE, family, initializer_range=0.06, **changes)), prompt(21, 5)
    output = qcompile.generate(model, **inputs, max_new_tokens=200, **LOGITS)
    assert reasons() == []
    assert_each_step_matches(twin_of(model), output, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("layers", "compiles"), [(2, 1), (32, 0)])
def test_a_step_that_is_nearly_all_fused_does_not_wait_for_inductor(layers, compiles):
    model, inputs = qcompile.quantize(tiny_llama(DTYPE, num_hidden_layers=layers)), prompt(9, 4)
    with patch("qcompile.backend.entry.compile_fx", wraps=compile_fx) as inductor:
        output = qcompile.generate(model, **inputs, max_new_tokens=12, **LOGITS)
    assert inductor.call_count == compiles
    assert_each_step_matches(twin_of(model), output, inputs)


@pytest.mark.parametrize("lengths", [(9, 4), pytest.param((9,), marks=pytest.mark.gpu)])
def test_inductor_sees_only_the_opening_of_a_step_that_is_nearly_all_fused(lengths, monkeypatch):
    model, inputs = (
        qcompile.quantize(tiny_llama(DTYPE, num_hidden_layers=32 if DEVICE.type == "cuda" else 1)),
        prompt(*lengths),
    )
    if DEVICE.type == "cpu":
        monkeypatch.setattr("qcompile.backend.entry.is_nearly_all_fused", lambda program: True)
    monkeypatch.setattr(loop, "GROWTH", 50)
    with patch("qcompile.backend.opening.compile_fx", wraps=compile_fx) as inductor:
        output = qcompile.generate(model, **inputs, max_new_tokens=70, **LOGITS)
    ((opening, _),) = (call.args for call in inductor.call_args_list)
    targets = {node.target for node in opening.graph.nodes}
    assert torch.ops.aten.cos.default in targets
    assert not targets & {ops.linear, ops.fused_linear, ops.attention}
    assert_each_step_matches(twin_of(model), output, inputs)


@pytest.mark.gpu
def test_a_call_replays_the_last_ones_graph_only_while_that_is_right(monkeypatch):
    model, other = (qcompile.quantize(tiny_llama(DTYPE, initializer_range=0.1)) for _ in range(2))
    steps, plain = [], replay.Captured
    monkeypatch.setattr(replay, "Captured", lambda work, device: steps.append(type(work.func)) or plain(work, device))

    def captures(*lengths):
        steps.clear()
        inputs = prompt(*lengths)
        output = qcompile.generate(model, **inputs, max_new_tokens=9, **LOGITS)
        assert_each_step_matches(twin_of(model), output, inputs)
        return steps.count(Step)

    assert [captures(*lengths) for lengths in [(200,), (3,), (600,), (5, 2), (4, 7), (8,)]] == [1, 0, 1, 1, 0, 1]
    model.lm_head.weight, other.lm_head.weight = other.lm_head.weight, model.lm_head.weight
    captures(8)
    model.model.norm.weight.data.neg_()
    captures(8)
    model.model.norm.variance_epsilon = 100.0
    assert [captures(8), captures(8)] == [1, 0]
    with torch.inference_mode():
        qcompile.generate(model, **prompt(8), max_new_tokens=9, eos_token_id=None)
    assert captures(8) == 1
    monkeypatch.setattr("qcompile.generation.step.MOST_KEPT_BYTES", 1000)
    assert [captures(8), captures(8)] == [0, 1]


@pytest.mark.gpu
def test_what_a_call_keeps_goes_with_the_model():
    model = qcompile.quantize(tiny_llama(DTYPE, num_hidden_layers=1))
    qcompile.generate(model, **prompt(5), max_new_tokens=9, eos_token_id=None)
    held = weakref.ref(step_of(model, {}).kept[0].cache.states[0])
    del model
    gc.collect()
    assert held() is None


def test_a_cache_that_grows_is_never_held_twice(model, monkeypatch):
    made, alive, plain = [], [], step_cache._placed

    def placed(*given):
        made.append(weakref.ref(buffer := plain(*given)))
        alive.append(sum(each() is not None for each in made))
        return buffer

    qcompile.generate(model, **prompt(5, 3), max_new_tokens=2)  # so that the compiler holds none
    monkeypatch.setattr(step_cache, "_placed", placed)
    monkeypatch.setattr(loop, "GROWTH", 50)
    step_of(model, {}).kept.clear()
    qcompile.generate(model, **prompt(5, 3), max_new_tokens=70, eos_token_id=None)
    assert (len(made), max(alive)) == (8, 6)  # two layers' keys and values, and one layer's more


def test_new_lengths_and_settings_do_not_recompile(model):
    qcompile.generate(model, **prompt(5), max_new_tokens=3)
    before = counters["stats"]["unique_graphs"]
    for length, settings in [(1, {}), (70, {"do_sample": True, "top_p": 0.9}), (300, {"repetition_penalty": 1.2})]:
        assert qcompile.generate(model, **prompt(length), max_new_tokens=4, **settings).shape == (1, length + 4)
    assert counters["stats"]["unique_graphs"] == before


@pytest.mark.parametrize("kind", ["returned", "dynamic", "static"])
def test_a_chats_next_turn_reuses_the_cache_on_the_fast_path(model, kind, reasons):
    given = {"dynamic": transformers.DynamicCache(), "static": transformers.StaticCache(model.config, 64)}.get(kind)
    first = qcompile.generate(model, **prompt(9), max_new_tokens=6, past_key_values=given, **LOGITS)
    cache = first.past_key_values
    assert cache.get_seq_length() == 14
    assert given is None or cache is given
    ids = torch.cat([first.sequences, prompt(5)["input_ids"]], 1)
    inputs, seen = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, []
    cache.update = lambda keys, *rest, own=cache.update, **more: seen.append(keys.shape[2]) or own(keys, *rest, **more)
    second = qcompile.generate(model, **inputs, max_new_tokens=8, past_key_values=cache, **LOGITS)
    assert (seen[0], cache.get_seq_length(), reasons()) == (6, 27, [])
    assert_each_step_matches(twin_of(model), second, inputs)


def test_end_tokens_pad_their_rows_and_the_streamer_sees_what_transformers_would_show(model):
    inputs = prompt(6, 6, 3)
    free = qcompile.generate(model, **inputs, max_new_tokens=30, eos_token_id=None)[:, 6:].tolist()
    ends, streamer = [free[0][2], free[1][9], free[2][5]], Recorder()
    stops = [next(i for i, token in enumerate(row) if token in ends) + 1 for row in free]
    expected = [row[:stop] + [0] * (max(stops) - stop) for row, stop in zip(free, stops, strict=True)]
    output = qcompile.generate(model, **inputs, max_new_tokens=30, eos_token_id=ends, streamer=streamer)
    assert output[:, 6:].tolist() == expected
    assert streamer.calls == [inputs["input_ids"].tolist(), *output[:, 6:].T.tolist(), "end"]
    longer = qcompile.generate(model, **inputs, max_new_tokens=30, eos_token_id=ends, min_new_tokens=12)
    assert not set(longer[:, 6:18].flatten().tolist()) & set(ends)


def test_the_models_generation_config_counts(model, monkeypatch):
    monkeypatch.setattr(
        model, "generation_config", transformers.GenerationConfig(max_new_tokens=40, repetition_penalty=1e6)
    )
    (tokens,) = qcompile.generate(model, prompt(4)["input_ids"]).tolist()
    assert len(set(tokens[4:]) - set(tokens[:4])) == 40


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 0},
        {"temperature": 0.6, "top_k": 5},
        {"top_p": 0.7, "repetition_penalty": 1.5},
        {"temperature": 1.4, "top_k": 0, "min_p": 0.2},
    ],
    ids=str,
)
def test_sampling_follows_transformers_distribution(model, settings):
    draws, ids = 20_000, prompt(40)["input_ids"]
    logits = (2 * torch.randn(1, 320, device=DEVICE)).mul(4).round().div(4)  # with ties

    def prepared(model, input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs):
        return logits_processor, generation_config

    processors, config = model.generate(ids, do_sample=True, max_new_tokens=1, custom_generate=prepared, **settings)
    expected = processors(ids, logits.clone()).softmax(-1)[0] * draws
    tokens = Sampler(processors, config, ids.expand(draws, -1), 320)(logits.expand(draws, -1))
    found = tokens.flatten().bincount(minlength=320)
    for level in logits.unique():  # top-p may keep any of several equal scores
        mean, count = expected[logits[0] == level].sum(), found[logits[0] == level].sum()
        assert abs(count - mean) <= 4.5 * mean.sqrt() + bool(mean)


def test_each_replayed_step_draws_afresh_and_a_seed_repeats_the_text(model):
    inputs, texts = prompt(4), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        settings = {"do_sample": True, "temperature": 1e4, "top_k": 0, "eos_token_id": None}
        texts.append(qcompile.generate(model, **inputs, max_new_tokens=60, **settings)[0].tolist())
    assert texts[0] == texts[1] != texts[2]
    assert len(set(texts[0])) > 45


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"num_beams": 2}, "it uses beam_search"),
        ({"no_repeat_ngram_size": 1}, "it uses NoRepeatNGramLogitsProcessor"),
        ({"max_time": 100.0}, "it uses MaxTimeCriteria"),
        ({"logits_processor": [lambda ids, scores: -scores]}, "it uses logits_processor"),
        ({"use_cache": False}, "it has no plain KV cache"),
    ],
)
def test_other_arguments_are_served_by_transformers(model, settings, reason, reasons):
    inputs = prompt(5) | settings | {"max_new_tokens": 6}
    assert torch.equal(qcompile.generate(model, **inputs), model.generate(**inputs))
    assert reasons() == [reason]


def test_bad_arguments_are_named(model):
    with pytest.raises(ValueError, match="temprature"):
        qcompile.generate(model, **prompt(3), temprature=1)
    with pytest.raises(ValueError, match="unknown scheme 'int5'"):
        qcompile.generate(model, **prompt(3), scheme="int5")
    with pytest.raises(TypeError, match="does not generate text"):
        qcompile.generate(torch.nn.Linear(2, 2), **prompt(3))


def test_a_step_that_needs_the_host_is_left_to_transformers(reasons):
    model = qcompile.quantize(tiny_llama(DTYPE, num_hidden_layers=1))
    model.lm_head.register_forward_hook(lambda module, args, y: y if y.sum() > 0 else -y)
    inputs, streamers = prompt(5) | {"max_new_tokens": 5}, (Recorder(), Recorder())
    qcompile.generate(model, **inputs, streamer=streamers[0])
    model.generate(**inputs, streamer=streamers[1])
    assert streamers[0].calls == streamers[1].calls
    assert reasons() == ["the model's decode step is not one graph"]


def test_a_float_model_is_quantized_as_it_was_compiled_never_stale_and_not_kept(reasons):
    model, inputs = tiny_llama(DTYPE, num_hidden_layers=1, initializer_range=0.1), prompt(7)
    fast = compiled(model, options={"group_size": 32})
    for _ in range(2):
        output = qcompile.generate(fast, **inputs, max_new_tokens=6, **LOGITS)
        assert_each_step_matches(twin_of(model, group_size=32), output, inputs)
        model.model.layers[0].mlp.down_proj.weight.data.neg_()
        model.model.layers[0].input_layernorm.weight.data.uniform_(0.5, 1.5)
    assert (reasons(), model._compiled_call_impl) == ([], None)
    scores = qcompile.generate(fast, **inputs, max_new_tokens=1, output_scores=True, **LOGITS)
    assert_each_step_matches(twin_of(model, group_size=32), scores, inputs)
    held = weakref.ref(model.lm_head.weight.untyped_storage())
    del model, fast
    gc.collect()
    assert held() is None


def test_a_float_encoder_decoder_is_refused_and_a_quantized_one_generates():
    config = transformers.T5Config(vocab_size=320, d_model=64, d_ff=128, num_layers=1, decoder_start_token_id=0)
    model, inputs = transformers.T5ForConditionalGeneration(config).to(DEVICE).eval(), prompt(5) | {"max_new_tokens": 4}
    with pytest.raises(ValueError, match=r"Call qcompile.quantize\(model\) first"):
        qcompile.generate(model, **inputs)
    small = quantized(model)
    assert torch.equal(qcompile.generate(small, **inputs), copy.deepcopy(small).generate(**inputs))


@pytest.mark.gpu
def test_calls_hold_on_to_no_memory(model):
    def reserved():
        qcompile.generate(model, **prompt(9), max_new_tokens=20, do_sample=True, eos_token_id=None)
        return torch.cuda.memory_reserved()

    sizes = [reserved() for _ in range(12)]
    assert sizes[-1] == sizes[2]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 1024, 2500])
def test_the_best_token_is_argmaxs_with_ties_signs_and_nan(width, dtype):
    scores = torch.randint(-40, 40, (7, width), device=DEVICE).to(dtype)
    scores[0], scores[1, width // 2], scores[2, -1], scores[3], scores[4] = (
        -torch.inf,
        torch.nan,
        99,
        scores[3] - 50,
        -0.0,
    )
    scores[1, 0], scores[4, -1] = torch.inf, 0.0
    assert torch.equal(argmax(scores), scores.argmax(-1, keepdim=True))
