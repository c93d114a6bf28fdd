"""Size and error of each way to quantize, beside HQQ and NF4 from their own libraries. Real weights, in float32.

    pip install hqq bitsandbytes
    python benchmarks/quality.py TEST.txt CALIBRATION.txt --output benchmarks/results/quality.json

Every method gets the same linears; embeddings and the head stay float. Scores are of the dequantized weights, on the
first 8,192 tokens of the test text in windows of 1,024.
"""

import argparse
import copy
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import qcompile
from qcompile import evaluation, texts
from qcompile.calibration.samples import WINDOW
from qcompile.cli import models
from qcompile.cli.evaluate import scored_windows
from qcompile.plan.report import average_bits

GROUP = 64
TEXT = "text"  # stands for the calibration file's first 16,384 tokens


def hqq(weight: Tensor, optimize: bool = True) -> Tensor:
    from hqq.core.quantize import Quantizer

    settings = {"nbits": 4, "group_size": GROUP, "axis": 1, "round_zero": True, "device": weight.device.type}
    codes, meta = Quantizer.quantize(weight, optimize=optimize, bitpack=False, **settings)
    return ((codes.to(weight) - meta["zero"].to(weight)) * meta["scale"].to(weight)).view_as(weight)


def nf4(weight: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=GROUP, quant_type="nf4")).view_as(weight)


PEERS: dict[str, Callable[[Tensor], Tensor]] = {
    "rounding": functools.partial(hqq, optimize=False),
    "HQQ": hqq,
    "NF4": nf4,
}
OURS: dict[str, dict[str, Any]] = {
    "int4 g64": {"group_size": GROUP},
    "int4 g64, self": {"group_size": GROUP, "calibration": "self"},
    "int4 g64, text": {"group_size": GROUP, "calibration": TEXT},
    "int4 per row": {"group_size": -1},
    "int3 g32": {"scheme": "int3", "group_size": 32},
    "int2 g32": {"scheme": "int2", "group_size": 32},
    **{f"{scheme} g64": {"scheme": scheme, "group_size": GROUP} for scheme in ("nf4", "sparse4")},
    "sparse4 g64, text": {"scheme": "sparse4", "group_size": GROUP, "calibration": TEXT},
    **{scheme: {"scheme": scheme} for scheme in ("e8p", "e8p3", "e8p4")},
    "e8p, text": {"scheme": "e8p", "calibration": TEXT},
    "bits 4.0": {"bits": 4.0},
    "int8": {"scheme": "int8"},
    **{scheme: {"scheme": scheme} for scheme in ("w8a8", "fp8", "w4a8")},
    "fp8, text": {"scheme": "fp8", "calibration": TEXT},
}
COMPARED = [*PEERS, "int4 g64"]
RUNS = {
    "HuggingFaceTB/SmolLM2-135M": [*PEERS, *OURS],
    "openai-community/gpt2": [*COMPARED, "w8a8", "fp8"],
    "google/flan-t5-small": COMPARED,
    "sentence-transformers/all-MiniLM-L6-v2": COMPARED,
}


def _sharing(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _twin(floats: Any, method: str, calibration: list[object]) -> tuple[nn.Module, float]:
    """The dequantized model, and its bits a weight."""
    head = floats.get_output_embeddings()
    exclude = [name for name, each in floats.named_modules() if isinstance(each, nn.Embedding) or each is head]
    options = {key: calibration if each == TEXT else each for key, each in OURS.get(method, {"scheme": "int8"}).items()}
    small = qcompile.quantize(_sharing(floats), exclude=exclude, **options)
    twin = qcompile.dequantize(small)
    if method in OURS:
        return twin, average_bits(small)
    for name, weight in small.named_parameters():
        if isinstance(weight, qcompile.QuantizedWeight):
            exact, target = (each.get_parameter(name) for each in (floats, twin))
            exact, target = (exact.T, target.T) if weight.transposed else (exact, target)
            target.copy_(PEERS[method](exact.contiguous()))
    return twin, 4 + 32 / GROUP


def _remembering(model: Any) -> Any:
    """A decoder that runs once on each window."""
    model, seen = _sharing(model), {}
    forward = model.forward

    def remembered(input_ids: Tensor, **rest: Any) -> Any:
        key = input_ids.data_ptr()
        return seen[key] if key in seen else seen.setdefault(key, forward(input_ids=input_ids, **rest))

    model.forward = remembered
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("--models", nargs="+", default=list(RUNS))
    parser.add_argument("--methods", nargs="+", choices=[*PEERS, *OURS])
    parser.add_argument("--output", type=Path, help="a JSON file, whose other results are kept")
    given = parser.parse_args()
    results = json.loads(given.output.read_text()) if given.output and given.output.exists() else {}
    for name in given.models:
        floats = models.load_floats(name).to("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
        tokenizer = models.load_tokenizer(name)
        windows = scored_windows(floats, tokenizer, texts.read_text(given.test, 8192), 1024, 8192)
        samples = texts.windows(floats, tokenizer, [texts.read_text(given.calibration, 16384)], WINDOW)
        calibration: list[object] = [texts.model_inputs(floats, ids) for ids in texts.first_tokens(samples, 16384)]
        reference = _remembering(floats) if floats.can_generate() else floats
        score = evaluation.language_scores if floats.can_generate() else evaluation.encoder_scores
        for method in given.methods or RUNS.get(name, COMPARED):
            start = time.perf_counter()
            twin, bits = _twin(floats, method, calibration)
            row = {"bits": bits, "seconds": time.perf_counter() - start} | score(reference, twin, windows)._asdict()
            results.setdefault(name, {})[method] = row
            print(f"{name}  {method:16}", *(f"{key} {figure:.5g} " for key, figure in row.items()), flush=True)
            if given.output:
                given.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
