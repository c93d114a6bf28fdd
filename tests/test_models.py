"""Real models with their real weights, and the command line."""

import pytest
import torch
import transformers

import qcompile
from qcompile.cli.main import main
from qcompile.testing import assert_matches, twin_of
from support import DEVICE, compiled

pytestmark = pytest.mark.hub
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (SMOL, transformers.AutoModelForCausalLM),
        ("openai-community/gpt2", transformers.AutoModelForCausalLM),
        ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    ],
    ids=["SmolLM2", "GPT-2", "MiniLM"],
)
def test_a_real_model_matches_its_twin(name, kind):
    model = kind.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval()
    text = "Quantized weights take less memory, and a compiler can fuse what reads them."
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").to(DEVICE)
    report = qcompile.explain(model, inputs)
    assert report.coverage >= 0.95
    assert_matches(twin_of(model), compiled(model), inputs, layers=model.config.num_hidden_layers)


def test_the_command_answers_sensibly_and_shows_size_and_speed(capsys):
    assert main(["generate", SMOL, "What is the capital of France?", "--max-new-tokens", "24"]) == 0
    output = capsys.readouterr().out
    assert "Paris" in output
    assert "size: 269.0 MB -> " in output
    assert "tokens/s" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", SMOL, "--group-size", "5"], "multiple of 32"),
        (["generate", "sentence-transformers/all-MiniLM-L6-v2"], "does not generate text"),
        (["explain", "./no/such/folder"], "./no/such/folder is neither a directory"),
        (["bench", "./nowhere"], "./nowhere is neither a directory"),
    ],
)
def test_the_command_names_what_is_wrong(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
