"""`export_onnx`, judged in ONNX Runtime on inputs that the export never saw."""

import json
import textwrap
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn

import qcompile
from qcompile.backend.capture import Call
from qcompile.cli.main import main
from qcompile.formats.format import SCHEMES, Format
from qcompile.onnx.weights import Target
from qcompile.testing import onnx_listing, twin_of
from support import Function, quantized, random_weight, relative_error, scheme_format, tiny_llama

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
from qcompile.onnx import checking, files  # noqa: E402

CPU, IDS = torch.device("cpu"), torch.arange(10).view(2, 5)
FORMATS = {
    **{scheme: scheme_format(scheme, 24, 208, 64, "cpu") for scheme in SCHEMES},
    "scaled": replace(scheme_format("w8a8", 24, 208, layout="cpu"), column_scaled=True, mixed=True),
    "act-order": Format(4, 24, 208, 96, "cpu", torch.half, permuted=True),
    "float zeros": Format(8, 24, 208, 32, "cpu", torch.float32, torch.half),
    "one wide group": Format(4, 24, 208, 512, "cpu", zero_dtype=torch.half),
    "sparse, float zeros": Format(4, 24, 208, 32, "cpu", zero_dtype=torch.half, grid="sparse"),
    "block fp8": Format(8, 24, 208, 128, "cpu", torch.float32, grid="float8"),
    "nvfp4": Format(4, 24, 208, 16, "cpu", torch.float32, grid="e2m1"),
}


def run(path, *inputs, target="cpu"):
    return checking.run(checking.session(path, Target(target)), Call(inputs, {}))


def every_format():
    """Each weight is a linear on an input of its own, and a table too where it can be."""

    def body(m, x, ids):
        products = [nn.functional.linear(x[:, i], each) for i, each in enumerate(m.weights)]
        return products + [nn.functional.embedding(ids, m.weights[i]) for i in tables]

    tables = [i for i, (name, fmt) in enumerate(FORMATS.items()) if not fmt.output_rotation and name != "nf4"]
    weights = (qcompile.QuantizedWeight(random_weight(fmt, CPU), torch.float32) for fmt in FORMATS.values())
    return Function(body, weights=nn.ParameterList(nn.Parameter(each, requires_grad=False) for each in weights))


@pytest.mark.parametrize("options", [{}, {"standard_ops": True, "opset_version": 21}, {"target": "cuda"}], ids=str)
def test_every_format_matches_its_twin_on_other_shapes(options, tmp_path):
    model, path, is_half = every_format(), tmp_path / "model.onnx", "target" in options
    qcompile.export_onnx(model, (torch.randn(2, len(FORMATS), 208), IDS), path, check=False, **options)
    onnx.checker.check_model(path)
    domains = {node.domain for node in onnx.load(path).graph.node}
    assert domains == ({""} if "standard_ops" in options else {"", "ai.qcompile"})
    x, ids = torch.randn(5, len(FORMATS), 208).half(), torch.randint(24, (3, 11))
    found = run(path, x if is_half else x.float(), ids, target=options.get("target", "cpu"))
    for fmt, y, exact in zip([*FORMATS.values()] * 2, found, qcompile.dequantize(model)(x.float(), ids), strict=False):
        assert relative_error(y, exact) < (1e-2 if fmt.input_dtype or is_half else 1e-4), fmt
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "held.onnx"), 3
    onnxruntime.InferenceSession(path, settings)
    held = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "held.onnx").graph.initializer)
    assert max(each.size for each in held if each.dtype.kind == "f") < 24 * 208
    with pytest.raises(Exception, match="out of data bounds"):
        run(path, x if is_half else x.float(), -1 - ids)


@pytest.mark.parametrize("group_size", [512, -1])
def test_a_group_wider_than_the_runtimes_blocks_is_right(group_size, tmp_path):
    model, x, options = nn.Linear(2048, 4), torch.randn(3, 2048), {"overrides": {"weight": {"group_size": group_size}}}
    qcompile.export_onnx(model, x, tmp_path / "model.onnx", check=False, **options)
    assert "PackedLinear" in onnx_listing(tmp_path / "model.onnx")
    assert relative_error(run(tmp_path / "model.onnx", x)[0], twin_of(model, x, **options)(x)) < 1e-3


def test_what_a_quantized_model_left_float_stays_float(tmp_path):
    x = torch.randn(2, 128)
    model = qcompile.quantize(nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)), x, exclude=["1"])
    exact = qcompile.dequantize(model)(x)
    assert relative_error(qcompile.rewrite(model, x)(x), exact) < 1e-2
    assert relative_error(*run(qcompile.export_onnx(model, x, tmp_path / "m.onnx").path, x), exact) < 1e-4


def test_a_decoder_is_fused_packed_tied_and_right_for_padding_and_a_window(tmp_path):
    floats = tiny_llama(
        torch.bfloat16, "Mistral", num_hidden_layers=1, tie_word_embeddings=True, sliding_window=4
    ).cpu()
    result = qcompile.export_onnx(
        torch.compile(floats, backend="qcompile", options={"group_size": 64}), None, tmp_path / "m.onnx"
    )
    listing = onnx_listing(result.path).replace("Unsqueeze(16)", "Mul(16)")  # the rotary frequencies, by version
    assert listing == textwrap.dedent("""\
        Reshape(320x4x32)
        ai.qcompile.PackedEmbedding(320x4, 320x2)
        Mul(16)
        RMSNormalization(128)
        ai.qcompile.PackedLinear(256x2x32, 256x2, 256x1)
        com.microsoft.GroupQueryAttention()
        ai.qcompile.PackedLinear(128x2x32, 128x2, 128x1)
        com.microsoft.SkipSimplifiedLayerNormalization(128)
        ai.qcompile.PackedLinear(512x2x32, 512x2, 512x1)
        Mul(256)
        ai.qcompile.PackedLinear(128x4x32, 128x4, 128x2)
        com.microsoft.SkipSimplifiedLayerNormalization(128)
        ai.qcompile.PackedLinear(320x4x32, 320x4, 320x2)""")
    assert result.shapes["past_key_values.0.value"] == ["batch_size", 2, "past_sequence_length", 32]
    assert result.path.stat().st_size < 1.25 * qcompile.explain(floats, group_size=64).quantized_bytes
    assert b".py" not in result.path.read_bytes()
    ids, mask = torch.randint(320, (2, 11)), torch.ones(2, 11, dtype=torch.int64)
    mask[1, :3], past, logits = 0, [torch.zeros(2, 2, 0, 32)] * 2, []
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for new in (slice(0, 9), slice(9, 10), slice(10, 11)):
        found, *past = run(
            result.path, ids[:, new].clone(), mask[:, : new.stop].clone(), positions[:, new].clone(), *past
        )
        logits.append(found)
    twin = qcompile.dequantize(quantized(floats, group_size=64).float())
    assert relative_error(torch.cat(logits, 1)[mask == 1], twin(ids, mask, positions).logits[mask == 1]) < 1e-3


def test_the_command_writes_a_folder_that_onnxruntime_genai_generates_from(tmp_path, capsys):
    genai = pytest.importorskip("onnxruntime_genai")
    model = tiny_llama(num_hidden_layers=1, eos_token_id=319).cpu()
    model.save_pretrained(tmp_path / "in")
    transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1}, merges=[]).save_pretrained(tmp_path / "in")
    assert main(["export", str(tmp_path / "in"), str(tmp_path / "out"), "--device", "cpu"]) == 0
    assert "ONNX Runtime is within" in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "genai_config.json").read_text())["search"]["past_present_share_buffer"]
    settings = genai.GeneratorParams(loaded := genai.Model(str(tmp_path / "out")))
    settings.set_search_options(max_length=14)
    (generator := genai.Generator(loaded, settings)).append_tokens(IDS[1].tolist())
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == twin_of(model).generate(IDS[1:], max_length=14)[0].tolist()
    assert main(["export", str(tmp_path / "in"), str(tmp_path / "out")]) == 1


@pytest.mark.hub
def test_a_sentence_transformer_keeps_its_pooling_and_tokenizer(tmp_path):
    library, name = pytest.importorskip("sentence_transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    assert main(["export", name, str(tmp_path), "--scheme", "int8", "--device", "cpu"]) == 0
    texts = ["Hello.", "Quantized weights take less memory. " * 80, "A third, of middle length."]
    given = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        texts, padding=True, truncation=True, return_tensors="np"
    )
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["sentence_embedding"], dict(given))
    exact = library.SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    assert relative_error(torch.from_numpy(found), exact) < 0.03  # what int8 costs


def test_plain_torch_onnx_export_gives_a_quantized_file(tmp_path):
    body = lambda m, ids: m.b(torch.addmm(m.bias, m.norm(m.table(ids)).flatten(0, 1), m.w)) @ m.table.weight.T  # noqa: E731
    layers = {"table": nn.Embedding(99, 128), "norm": nn.LayerNorm(128), "b": nn.Linear(256, 128)}
    model = quantized(Function(body, **layers, w=(128, 256), bias=(256,)), IDS).eval()
    torch.onnx.export(model, (IDS,), tmp_path / "m.onnx", dynamic_shapes=(({0: "batch", 1: "length"},),), verbose=False)
    ids, graph = torch.randint(99, (3, 7)), onnx.load(tmp_path / "m.onnx").graph
    assert relative_error(run(tmp_path / "m.onnx", ids)[0], qcompile.dequantize(model)(ids)) < 1e-5
    assert sum(len(each.raw_data) for each in graph.initializer) < 1.2 * qcompile.explain(model, IDS).model_bytes


def test_names_large_files_and_failures(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 1000)
    model, x, path = nn.Linear(2048, 16), torch.randn(2, 2048), tmp_path / "model.onnx"
    settings = {"input_names": ["in"], "output_names": ["out"], "dynamic_shapes": ({0: "rows"},), "group_size": -1}
    assert qcompile.export_onnx(model, x, path, **settings).shapes == {"in": ["rows", 2048], "out": ["rows", 16]}
    assert 1e-3 < qcompile.export_onnx(model, x, path, int8_inputs=True).error < 0.02
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    assert sorted(each.suffix for each in before) == [".data", ".onnx"]
    plain = checking.run
    monkeypatch.setattr(
        checking, "run", lambda running, call: [y * (1.01 if len(y) == 3 else 1) for y in plain(running, call)]
    )
    with pytest.raises(RuntimeError, match=r"differs from PyTorch by 1\.0e-02 on inputs \[\[3, 2048\]\]"):
        qcompile.export_onnx(model, x, path)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before
    assert type(model.weight) is nn.Parameter


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "target is 'cpu' or 'cuda'"),
        ({"opset_version": 17}, "opset_version is 21 to 23"),
        ({"int8_inputs": True, "standard_ops": True}, "exclude each other"),
        ({"sheme": "int4"}, "Did you mean 'scheme'"),
    ],
)
def test_bad_options_are_named(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        qcompile.export_onnx(nn.Linear(64, 64), torch.ones(1, 64), tmp_path / "m.onnx", **options)
