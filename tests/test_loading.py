"""`load` on whole models: floats that are quantized as they come, foreign checkpoints, and bad files."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import qcompile
from qcompile.checkpoints import files
from qcompile.testing import assert_matches
from support import DEVICE, assert_same, compiled, formats, mlp, quantized, randn, reasons, stream_words, tiny_llama

IDS = torch.arange(7, device=DEVICE)[None]
DOWN = "model.layers.0.mlp.down_proj"


def encoder_decoder():
    config = transformers.T5Config(vocab_size=200, d_model=64, d_ff=128, d_kv=16, num_heads=4, num_layers=1)
    return transformers.T5ForConditionalGeneration(config).to(DEVICE).eval()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: tiny_llama(torch.bfloat16, tie_word_embeddings=True), {"exclude": "*.o_proj"}),
        (lambda: tiny_llama(family="GPT2", num_hidden_layers=1), {"scheme": "w8a8"}),
        (lambda: tiny_llama(family="Gemma2", num_hidden_layers=1, head_dim=32), {"scheme": "e8p"}),
        (lambda: tiny_llama(family="Mixtral", num_hidden_layers=1, num_local_experts=2), {}),
        (encoder_decoder, {"overrides": {"lm_head": {"scheme": "int4"}}}),
        (lambda: tiny_llama(num_hidden_layers=1), {"calibration": [IDS]}),
    ],
    ids=["Llama", "GPT-2", "Gemma", "Mixtral", "T5", "calibrated"],
)
def test_floats_get_the_codes_that_quantize_gives(make, options, tmp_path):
    make().save_pretrained(tmp_path, max_shard_size="200KB")
    found = qcompile.load(tmp_path, device=DEVICE, **options)
    expected = qcompile.quantize(type(found).from_pretrained(tmp_path).to(DEVICE), **options)
    assert_same(found, expected)
    assert len(list(found.parameters())) == len(list(expected.parameters()))
    assert torch.equal(
        *(each(**{key: x.to(DEVICE) for key, x in each.dummy_inputs.items()}).logits for each in (found, expected))
    )


def test_a_loaded_model_keeps_nothing_mapped_from_its_files(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "floats")
    qcompile.save(qcompile.load(tmp_path / "floats"), tmp_path / "saved")
    write_gptq(tmp_path / "gptq")
    for name in ("floats", "saved", "gptq"):
        model = qcompile.load(tmp_path / name)
        before = model(IDS.cpu()).logits
        for path in (tmp_path / name).glob("*.safetensors"):
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
        assert torch.equal(model(IDS.cpu()).logits, before)


@pytest.mark.parametrize("way", ["assign floats", "assign codes", "to_empty"])
def test_quantize_on_meta_makes_placeholders_that_a_state_dict_fills(way):
    def make():
        return nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128))

    floats, x = make().to(DEVICE), randn(2, 128)
    expected = quantized(floats, x)
    with torch.device("meta"):
        model = qcompile.quantize(make(), torch.empty(2, 128))
    assert formats(model) == formats(expected)
    assert all(each.is_meta for each in model.parameters())
    model = model.to_empty(device=DEVICE) if way == "to_empty" else model
    model.load_state_dict((expected if way == "assign codes" else floats).state_dict(), assign=way != "to_empty")
    assert_same(model, expected)


def write_gptq(directory, family="Llama"):
    """With one order for all linears of a width, and with auto-gptq's needless biases. Gives the float model."""
    model, state = tiny_llama(torch.half, family, num_hidden_layers=1).cpu(), {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | transformers.Conv1D) and name != "lm_head":
            weight = module.weight.data.T if isinstance(module, transformers.Conv1D) else module.weight.data
            (N, K), scale = weight.shape, torch.rand(weight.shape[1] // 32, len(weight)).half() / 99
            q, groups = torch.randint(16, (N, K)), torch.randperm(K, generator=torch.manual_seed(K)) // 32
            weight.copy_((q - 8) * scale[groups].T.float())
            tensors = {"qweight": stream_words(q, 4).T, "scales": scale, "g_idx": groups.int(), "bias": torch.zeros(N)}
            tensors["qzeros"] = torch.full((K // 32, N // 8), 0x77777777).int()
            state |= {f"{name}.{key}": each.contiguous() for key, each in tensors.items()}
    state |= {
        name: each
        for name, each in model.named_parameters()
        if name.replace("weight", "qweight") not in state or "bias" in name
    }
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(directory)
    (directory / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": true}')
    save_file(state, directory / "model.safetensors")
    return model


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_foreign_checkpoint_is_exact_and_fused_and_its_floats_stay_so(family, tmp_path):
    floats = write_gptq(tmp_path, family)
    model = qcompile.load(tmp_path, device=DEVICE)
    torch.testing.assert_close(qcompile.dequantize(model).cpu().state_dict(), floats.state_dict(), rtol=0, atol=0)
    assert set(reasons(model).values()) == {"the checkpoint stores it as floats"}
    assert not [each for each in qcompile.explain(model).fusions if each.declined]
    if family == "Llama":
        assert_matches(floats.to(DEVICE), compiled(model), IDS, layers=4)
        with_head = qcompile.load(tmp_path, overrides={"lm_head": {}})
        assert formats(with_head) == formats(model) | {"lm_head.weight": "int8/g128"}
        with pytest.raises(ValueError, match="quantized already, so scheme has no effect"):
            qcompile.load(tmp_path, scheme="int8")


def write_experts(directory, coding):
    """Each expert's linears on their own, as the writing libraries save them. Gives the float model."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 96, "num_local_experts": 3, "num_experts_per_tok": 3}
    tiny_llama(torch.half, "Mixtral", **sizes).save_pretrained(directory / "floats")
    floats, state = load_file(directory / "floats" / "model.safetensors"), {}
    for name, weight in floats.items():
        (N, K), prefix = (*weight.shape, 0)[:2], name.removesuffix("weight")
        if ".experts." not in name or coding == "floats":
            state[name] = weight.clone()
        elif coding == "fp8":
            codes = torch.randn(N, K).to(torch.float8_e4m3fn)
            floats[name] = codes.half() / 32
            state |= {name: codes, f"{prefix}weight_scale_inv": torch.full((1, 1), 1 / 32)}
        else:
            q, scale = torch.randint(16, (N, K)), torch.rand(K // 32, N).half() / 99
            groups = (torch.randperm(K) if coding == "act-order" else torch.arange(K)) // 32
            floats[name] = ((q - 8) * scale[groups].T.float()).half().contiguous()
            tensors = {"qweight": stream_words(q, 4).T, "scales": scale, "g_idx": groups.int(), "bias": torch.zeros(N)}
            tensors["qzeros"] = torch.full((K // 32, N // 8), 0x77777777).int()
            state |= {prefix + key: each.contiguous() for key, each in tensors.items()}
    save_file({name: each.clone() for name, each in floats.items()}, directory / "floats" / "other")
    (directory / "floats" / "other").replace(directory / "floats" / "model.safetensors")
    save_file(state, directory / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]} if coding == "fp8" else settings
    config = json.loads((directory / "floats" / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return transformers.AutoModelForCausalLM.from_pretrained(directory / "floats")


@pytest.mark.parametrize(("coding", "stacks"), [("gptq", 2), ("fp8", 2), ("floats", 0)])
def test_experts_that_were_saved_one_by_one_become_stacks(coding, stacks, tmp_path):
    floats, model = write_experts(tmp_path, coding), qcompile.load(tmp_path, device=DEVICE)
    assert len(formats(model)) == stacks
    torch.testing.assert_close(qcompile.dequantize(model).cpu().state_dict(), floats.state_dict(), rtol=0, atol=0)
    assert_matches(floats.to(DEVICE), model, IDS, layers=4)


def test_float_experts_are_read_one_stack_at_a_time_and_damaged_ones_are_named(tmp_path, monkeypatch):
    write_experts(tmp_path, "act-order")
    with pytest.raises(qcompile.CheckpointError, match="experts with act-order or rotations are not read"):
        qcompile.load(tmp_path)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
    assert "model.layers.0.mlp.experts.gate_up_proj" in formats(qcompile.load(tmp_path / "floats"))
    edit_tensors(tmp_path / "floats", lambda state: state.pop("model.layers.0.block_sparse_moe.experts.1.w3.weight"))
    with pytest.raises(qcompile.CheckpointError, match="gate_up_proj: a linear of expert 1 is missing"):
        qcompile.load(tmp_path / "floats")


def edit_tensors(directory, change):
    (path,) = directory.glob("*.safetensors")
    state = {name: each.clone() for name, each in load_file(path).items()}
    change(state)
    save_file(state, path)


def edit_json(directory, pattern, change):
    (path,) = directory.glob(pattern)
    found = json.loads(path.read_text())
    change(found)
    path.write_text(json.dumps(found))


def truncate(directory):
    (path,) = directory.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-9])


class Payload:
    def __reduce__(self):
        return print, ("this ran",)


def pickle_instead(directory):
    (directory / "model.safetensors").unlink()
    torch.save({"x": Payload()}, directory / "pytorch_model.bin")


def tensors(change):
    return lambda directory: edit_tensors(directory, change)


def config(**changes):
    return lambda directory: edit_json(directory, "config.json", lambda found: found.update(changes))


def index(change):
    return lambda directory: edit_json(directory, "*.index.json", change)


@pytest.fixture
def checkpoint(tmp_path):
    def write(kind):
        if kind == "gptq":
            write_gptq(tmp_path)
        elif kind == "floats":
            tiny_llama(num_hidden_layers=1).save_pretrained(tmp_path)
        else:
            qcompile.save(quantized(tiny_llama(num_hidden_layers=1)), tmp_path)
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("gptq", truncate, r"model\.safetensors: .*header"),
        (
            "gptq",
            tensors(lambda state: state.pop(f"{DOWN}.scales")),
            rf"model\.safetensors, {DOWN}\.scales: it is missing",
        ),
        ("gptq", tensors(lambda state: state.pop(f"{DOWN}.qweight")), rf"{DOWN}\.weight: it is missing"),
        ("gptq", tensors(lambda state: state.pop("model.norm.weight")), r"model\.norm\.weight: it is missing"),
        (
            "gptq",
            tensors(lambda state: state[f"{DOWN}.g_idx"][3:4].fill_(8)),
            rf"{DOWN}\.g_idx: expected groups 0 to 7",
        ),
        ("gptq", tensors(lambda state: state[f"{DOWN}.bias"].fill_(1)), rf"{DOWN}\.bias: the model has no place"),
        ("gptq", config(intermediate_size=512), r"gate_proj\.qweight: expected int32 \[16, 512\]"),
        ("gptq", config(num_hidden_layers=0), r"model\.layers\.0\..*: the model has no place"),
        (
            "gptq",
            config(quantization_config={"quant_method": "gptq", "dynamic": {"(.|.)*(.|.)*(.|.)*\\1\\2[!?]": {}}}),
            "timed out",
        ),
        ("gptq", config(num_hidden_layers=10**9), r"config\.json: num_hidden_layers is 1000000000"),
        ("gptq", config(quantization_config={"quant_method": "aqlm"}), r"config\.json: the format 'aqlm' is not read"),
        ("gptq", config(model_type="mine", auto_map={"AutoConfig": "code.Mine"}), r"config\.json: .*custom code"),
        ("gptq", lambda directory: (directory / "config.json").write_text("[" * 99999), r"config\.json"),
        (
            "gptq",
            lambda directory: (directory / "config.json").open("r+").truncate(files.LARGEST_JSON + 1),
            "larger than",
        ),
        ("floats", pickle_instead, r"pytorch_model\.bin: Weights only load failed"),
        (
            "floats",
            tensors(lambda state: state.update({f"{DOWN}.weight": state[f"{DOWN}.weight"].char()})),
            "found int8",
        ),
        ("floats", tensors(lambda state: state.pop("lm_head.weight")), r"lm_head\.weight: it is missing"),
        ("ours", lambda directory: next(directory.glob("*.safetensors")).unlink(), r"00001\.safetensors is missing"),
        ("ours", tensors(lambda state: state.pop(f"{DOWN}.weight.scale")), rf"{DOWN}\.weight\.scale: it is missing"),
        ("ours", tensors(lambda state: state[f"{DOWN}.weight.zero_point"].fill_(16)), "values that int4 cannot have"),
        ("ours", config(quantization_config={"quant_method": "qcompile", "version": 2}), "version is 2.*Upgrade"),
        ("ours", index(lambda found: found["weight_map"].update(x="../x.safetensors")), "not a file of this directory"),
        ("ours", config(transformers_weights="/x.safetensors"), "not a file of this directory"),
        (
            "ours",
            index(lambda found: found["qcompile"]["weights"][f"{DOWN}.weight"]["format"].update(residual="x")),
            "residual='x'",
        ),
        (
            "ours",
            index(lambda found: found["qcompile"]["weights"].pop(f"{DOWN}.weight")),
            rf"{DOWN}\.weight: expected float32",
        ),
    ],
)
def test_a_bad_file_is_named(kind, damage, message, checkpoint, capsys):
    damage(directory := checkpoint(kind))
    with pytest.raises(qcompile.CheckpointError, match=f"(?s){message}"):
        qcompile.load(directory)
    assert "this ran" not in capsys.readouterr().out


def test_flipped_bytes_give_an_error_or_a_whole_model(tmp_path):
    x, pick = torch.randn(1, 128), random.Random(0)
    qcompile.save(quantized(mlp().cpu(), x, overrides={"1": {"scheme": "e8p3"}}, scheme="sparse4"), tmp_path)
    paths, refused = sorted(tmp_path.iterdir()), 0
    for _ in range(300):
        path = pick.choice(paths)
        whole = path.read_bytes()
        at = pick.randrange(min(len(whole), 2500))
        path.write_bytes(whole[:at] + bytes([pick.choice(b'0123456789-"[{e\xff')]) + whole[at + 1 :])
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 128))
        try:
            assert qcompile.load(tmp_path, model=model)(x).shape == (1, 128)
        except qcompile.CheckpointError:
            refused += 1
            assert all(each.is_meta for each in model.parameters())
        path.write_bytes(whole)
    assert refused > 150


def test_files_as_editors_and_older_tools_save_them_are_read(tmp_path):
    write_gptq(tmp_path)
    expected, state = qcompile.load(tmp_path), load_file(tmp_path / "model.safetensors")
    torch.save(state | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(qcompile.load(tmp_path), expected)
