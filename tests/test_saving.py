"""`save`, and what can open its files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import qcompile
from qcompile.checkpoints import saving
from qcompile.cli.main import main
from qcompile.formats.format import SCHEMES
from support import DEVICE, Function, assert_same, formats, mlp, quantized, randn, reasons, relative_error, tiny_llama

VERSION_1 = Path(__file__).with_name("version_1")
IDS = torch.arange(7, device=DEVICE)[None]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_comes_back_bit_for_bit_by_way_of_the_cpu_with_its_ties(scheme, tmp_path):
    floats = tiny_llama(torch.half, num_hidden_layers=1, intermediate_size=200, tie_word_embeddings=True)
    model = quantized(floats, scheme=scheme, exclude="*.o_proj")
    qcompile.save(model, tmp_path)
    qcompile.save(qcompile.load(tmp_path), tmp_path)
    found = qcompile.load(tmp_path, device=DEVICE)
    assert_same(found, model)
    assert found.lm_head.weight is found.model.embed_tokens.weight
    assert torch.equal(found(IDS).logits, model(IDS).logits)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def odd_module():
    body = lambda m, x: m.norm(x @ m.w + m.again(x) * m.count)  # noqa: E731
    model = Function(body, w=(64, 64), again=nn.Linear(64, 64), norm=nn.BatchNorm1d(64), count=torch.tensor(3))
    model.same = model.again
    return model.eval()


def test_any_module_is_saved_in_shards_and_keeps_what_was_left_float(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SHARD_BYTES", 1000)
    x, model = torch.randn(2, 64), odd_module()
    model.norm.running_mean.normal_()
    qcompile.save(qcompile.quantize(model, x, exclude="again"), tmp_path / "a" / "b")
    with torch.device("meta"):
        skeleton = odd_module()
    assert qcompile.load(tmp_path / "a" / "b", model=skeleton) is skeleton
    assert torch.equal(skeleton(x), model(x))
    assert reasons(skeleton, x) == {"again.weight": "it is excluded by 'again'"}
    assert len(list(tmp_path.glob("a/b/*.safetensors"))) > 2
    with pytest.raises(ValueError, match="pass model="):
        qcompile.load(tmp_path / "a" / "b")


def test_a_file_of_version_1_opens():
    expected = load_file(VERSION_1 / "expected.safetensors")
    model = nn.ModuleDict({name.removesuffix(".weight"): nn.Linear(40, 9, bias=False) for name in expected})
    torch.testing.assert_close(qcompile.dequantize(qcompile.load(VERSION_1, model=model)).state_dict(), expected)


class Tokenizer(str):
    def save_pretrained(self, directory):
        (directory / "tokenizer.json").write_text(self)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_save_killed_at_any_step_leaves_the_old_model_or_the_new_and_no_litter(tmp_path):
    x = torch.randn(1, 128)
    models = {name: quantized(mlp().cpu(), x) for name in ("old", "new")}
    (tmp_path / "model-notes.txt").write_text("mine")
    seen = []
    for fatal in range(99):
        qcompile.save(models["old"], tmp_path, tokenizer=Tokenizer("old"))
        assert len(list(tmp_path.iterdir())) == 5
        if (child := os.fork()) == 0:
            torch.set_num_threads(1)
            steps = iter(range(fatal))
            events = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")
            sys.addaudithook(
                lambda event, _, steps=steps, events=events: (
                    event in events and next(steps, None) is None and os._exit(1)
                )
            )
            try:
                qcompile.save(models["new"], tmp_path, tokenizer=Tokenizer("new"))
                os._exit(0)
            finally:
                os._exit(2)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        found = qcompile.load(tmp_path, model=mlp().cpu())
        seen.append((tmp_path / "tokenizer.json").read_text())
        assert_same(found, models[seen[-1]])
        if status != 1:
            break
    assert status == 0
    assert seen == sorted(seen, reverse=True)
    assert seen.count("old") > 5 < seen.count("new")


def test_a_full_disk_leaves_the_earlier_save_as_it_was(tmp_path):
    resource = pytest.importorskip("resource")
    old, new = (quantized(mlp(), randn(1, 128)) for _ in range(2))
    qcompile.save(old, tmp_path)
    before, limits = sorted(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            qcompile.save(new, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(tmp_path.iterdir()) == before
    assert_same(qcompile.load(tmp_path, model=mlp()), old)


@pytest.mark.parametrize(
    ("name", "format"), [("config.json", "qcompile"), ("tokenizer.json", "qcompile"), ("x", "compressed-tensors")]
)
def test_a_file_that_no_save_wrote_is_never_replaced(name, format, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError):
        qcompile.save(quantized(mlp(), randn(1, 128)), tmp_path, format=format, tokenizer=Tokenizer("new"))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


FROM_PRETRAINED = """
import sys, pytest, transformers
with pytest.raises(RuntimeError, match="mismatch"):
    transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
"""


def test_from_pretrained_opens_it_with_qcompile_and_raises_without(tmp_path):
    model = quantized(tiny_llama(torch.bfloat16, tie_word_embeddings=True), scheme="int8")
    model.generation_config.max_new_tokens = 3
    qcompile.save(model, tmp_path)
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=str(DEVICE))
    assert_same(found, model)
    assert found.lm_head.weight is found.model.embed_tokens.weight
    assert torch.equal(found.generate(IDS), model.generate(IDS))
    assert qcompile.load(tmp_path).generation_config.max_new_tokens == 3
    assert subprocess.run([sys.executable, "-c", FROM_PRETRAINED, tmp_path]).returncode == 0


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.half, {"overrides": {"*.down_proj": {"scheme": "int8", "group_size": -1}}}),
        (torch.bfloat16, {"scheme": "w8a8"}),
        (torch.float32, {"scheme": "fp8", "overrides": {"*.o_proj": {"scheme": "int4", "group_size": 32}}}),
    ],
)
def test_the_compressed_tensors_library_reads_an_export_to_the_same_weights(dtype, options, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    compressors = pytest.importorskip("compressed_tensors.compressors").BaseCompressor
    floats = tiny_llama(dtype, num_hidden_layers=1, intermediate_size=200)
    model = quantized(floats, saved_as="compressed-tensors", **options)
    qcompile.save(model, tmp_path, format="compressed-tensors")
    expected = qcompile.dequantize(model).cpu().state_dict()
    torch.testing.assert_close(qcompile.dequantize(qcompile.load(tmp_path)).state_dict(), expected, rtol=0, atol=0)
    settings, state = (
        json.loads((tmp_path / "config.json").read_text())["quantization_config"],
        load_file(*tmp_path.glob("*.safetensors")),
    )
    library.apply_quantization_config(floats, library.QuantizationConfig.model_validate(settings))
    schemes = {
        name: each.quantization_scheme for name, each in floats.named_modules() if hasattr(each, "quantization_scheme")
    }
    assert [f"{name}.weight" for name in schemes] == list(formats(model))
    for name, scheme in schemes.items():
        own = {key.removeprefix(f"{name}."): each for key, each in state.items() if key.startswith(f"{name}.")}
        theirs = compressors.get_value_from_registry(scheme.format).decompress(own, scheme)["weight"]
        assert torch.equal(theirs.to(dtype), expected[f"{name}.weight"])


@pytest.mark.parametrize(("options", "message"), [({}, "it has a column scale"), ({"scheme": "nf4"}, "it is nf4")])
def test_what_compressed_tensors_cannot_express_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=rf"q_proj\.weight: {message}"):
        qcompile.save(quantized(tiny_llama(), **options), tmp_path, format="compressed-tensors")
    assert not list(tmp_path.iterdir())


def test_a_float_model_is_not_saved_as_if_it_were_quantized(tmp_path):
    with pytest.raises(ValueError, match=r"call qcompile\.quantize first"):
        qcompile.save(torch.compile(mlp(), backend="qcompile"), tmp_path)


@pytest.mark.parametrize("format", ["qcompile", "compressed-tensors"])
def test_the_command_quantizes_to_either_format(format, tmp_path, capsys):
    floats = tiny_llama(num_hidden_layers=1)
    floats.save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--format", format, "--scheme", "int8"]) == 0
    assert "bits a quantized weight" in capsys.readouterr().out
    assert 0 < relative_error(qcompile.load(tmp_path / "out", device=DEVICE)(IDS).logits, floats(IDS).logits) < 0.03
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "in"), "--format", format]) == 1
    assert main(["explain", str(tmp_path / "out")]) == 0
