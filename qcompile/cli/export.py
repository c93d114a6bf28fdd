"""Export a model to ONNX, as a folder that onnxruntime-genai generates from if it is a language model."""

import argparse
import os
from pathlib import Path
from typing import Any

from qcompile.checkpoints.commit import check_destination
from qcompile.checkpoints.files import Folder
from qcompile.cli import flags, models
from qcompile.onnx.exporting import check_installed
from qcompile.onnx.folders import SentenceEmbedding, export_folder
from qcompile.plan.report import megabytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_whole_model(parser)
    parser.add_argument("output", type=Path, help="a new or empty directory")
    parser.add_argument(
        "--target", choices=["cpu", "cuda"], default="cpu", help="ONNX Runtime's provider; default: cpu"
    )
    parser.add_argument("--int8-inputs", action="store_true", help="faster on a CPU, for an error that is printed")
    parser.add_argument("--standard-ops", action="store_true", help="for runtimes other than ONNX Runtime")


def run(arguments: argparse.Namespace) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    check_installed()
    check_destination(arguments.output, must_be_empty=True)
    options: dict[str, Any] = {key: getattr(arguments, key) for key in ("target", "int8_inputs", "standard_ops")}
    if Folder.of(arguments.model).find("modules.json"):
        if arguments.calibration:
            raise ValueError("a sentence-transformers model is calibrated from Python, on example inputs")
        options |= flags.options(arguments) | {"bits": arguments.bits}
        tokenizer = (model := SentenceEmbedding(arguments.model)).model.tokenizer
    else:
        model = models.load_quantized(arguments)
        tokenizer = models.load_tokenizer(arguments.model) if model.main_input_name == "input_ids" else None
    models.announce("exporting")
    result = export_folder(model, tokenizer, arguments.output, **options)
    size = sum(path.stat().st_size for path in arguments.output.glob("model.onnx*"))
    print(f"{result.path}: {megabytes(size)}; ONNX Runtime is within {result.error:.1e} of PyTorch")
