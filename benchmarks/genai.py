"""SmolLM2-135M in onnxruntime-genai on a CPU, beside the int4 model that its own builder makes.

    pip install onnxruntime-genai
    python benchmarks/genai.py TEST.txt

The builder's model rounds its inputs to int8, and has a 4-bit head that is tied to the embedding. So does ours here.
KL is from the float model, on the text's first 4,096 tokens in windows of 512.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from genai_runs import genai, started
from huggingface_hub import snapshot_download

import qcompile
from qcompile import texts
from qcompile.bench.measuring import seconds
from qcompile.cli import models
from qcompile.onnx.folders import export_folder

NAME, NEW_TOKENS, ROUNDS = "HuggingFaceTB/SmolLM2-135M", 64, 7


def tokens_per_second(model: genai.Model, prompt: torch.Tensor) -> float:
    generator = started(model, prompt, NEW_TOKENS + 1)
    generator.generate_next_token()
    return NEW_TOKENS / seconds(lambda: [generator.generate_next_token() for _ in range(NEW_TOKENS)])


def divergence(model: genai.Model, ids: torch.Tensor, exact: torch.Tensor) -> float:
    found = torch.from_numpy(started(model, ids, 1).get_output("logits"))[0].log_softmax(-1)
    return float((exact.exp() * (exact - found)).sum(-1).mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    given, tokenizer = parser.parse_args(), models.load_tokenizer(NAME)
    windows = (
        tokenizer(texts.read_text(given.text, 4096), return_tensors="pt", verbose=False).input_ids[0, :4096].split(512)
    )
    with tempfile.TemporaryDirectory() as temporary:
        folders, start = {name: Path(temporary, name) for name in ("qcompile", "builder")}, time.perf_counter()
        small = qcompile.load(NAME, overrides={"*embed_tokens": {"scheme": "int4"}, "lm_head": {"scheme": "int4"}})
        error = export_folder(small, tokenizer, folders["qcompile"], int8_inputs=True).error
        print(f"quantized, exported and checked in {time.perf_counter() - start:.0f} s")
        print(f"int8 inputs add an error of {error:.1%}")
        source = snapshot_download(NAME, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-p", "int4", "-e", "cpu"]
        subprocess.run([*builder, "-o", folders["builder"], "-c", temporary], check=True, capture_output=True)
        loaded, floats = (
            {name: genai.Model(str(path)) for name, path in folders.items()},
            models.load_floats(NAME).float(),
        )
        exact = [floats(ids[None]).logits[0].log_softmax(-1) for ids in windows]
        speeds = {(name, length): 0.0 for length in (5, 500) for name in loaded}
        for name, length in list(speeds) * ROUNDS:
            speeds[name, length] = max(speeds[name, length], tokens_per_second(loaded[name], windows[0][:length]))
        for name, model in loaded.items():
            size = sum(path.stat().st_size for path in folders[name].glob("model.onnx*")) / 1e6
            kl = sum(divergence(model, *pair) for pair in zip(windows, exact, strict=True)) / len(windows)
            rates = f"{speeds[name, 5]:.1f}, {speeds[name, 500]:.1f}"
            print(f"{name:9}{size:6.1f} MB  KL {kl:.3f}  tokens/s after 5 and 500: {rates}")


if __name__ == "__main__":
    main()
