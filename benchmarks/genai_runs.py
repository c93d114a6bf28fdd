"""Generating in onnxruntime-genai."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime_genai as genai
from torch import Tensor

from qcompile.onnx.folders import export_folder


def started(model: genai.Model, ids: Tensor, count: int) -> genai.Generator:
    """It has read the prompt, and will not end before `count` more tokens."""
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(ids) + count + 1, min_length=len(ids) + count, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(ids.tolist())
    return generator


def exported(model: Any) -> Callable[[Tensor, int], None]:
    with tempfile.TemporaryDirectory() as temporary:
        export_folder(model, None, Path(temporary, "model"))
        loaded = genai.Model(str(Path(temporary, "model")))

    def run(ids: Tensor, count: int) -> None:
        generator = started(loaded, ids, count)
        for _ in range(count):
            generator.generate_next_token()

    return run
