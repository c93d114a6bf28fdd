"""A model's ONNX file with what runs it: its tokenizer, its config, and for a decoder onnxruntime-genai's settings."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.calibration.samples import writes_text
from qcompile.checkpoints import commit, saving
from qcompile.onnx.exporting import Exported, export_onnx


class SentenceEmbedding(nn.Module):
    """A sentence-transformers model, with its pooling and whatever follows that."""

    def __init__(self, name: str) -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ModuleNotFoundError as error:
            raise ImportError(f"{name} is a sentence-transformers model: install that package to export it") from error
        super().__init__()
        self.model = SentenceTransformer(name, device="cpu", trust_remote_code=False).eval()
        if self.model.default_prompt_name:
            raise ValueError(f"{name} puts a prompt before each text, which its tokenizer alone would not")
        self.model.tokenizer.model_max_length = self.model.max_seq_length

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        features = {"input_ids": input_ids, "attention_mask": attention_mask}
        features |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return {"sentence_embedding": self.model(features)["sentence_embedding"]}


def _example(model: Any, tokenizer: Any) -> Any:
    if tokenizer is not None and not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return dict(
            tokenizer(
                ["A short text.", "A text that is some words longer than that."], padding=True, return_tensors="pt"
            )
        )
    if model.main_input_name != "pixel_values":
        raise ValueError(f"a {type(model).__name__} needs an example: call qcompile.export_onnx from Python")
    size = model.config.image_size
    return {
        "pixel_values": torch.randn(
            2, model.config.num_channels, size, size, generator=torch.Generator().manual_seed(0)
        )
    }


def export_folder(model: Any, tokenizer: Any, directory: Path, **options: Any) -> Exported:
    is_decoder = writes_text(model)
    with commit.new_directory(directory) as stage:
        result = export_onnx(model, None if is_decoder else _example(model, tokenizer), stage / "model.onnx", **options)
        if config := saving.write_companions(stage, model, tokenizer)[0]:
            (stage / commit.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if is_decoder:
            from qcompile.onnx.decoders import genai_config  # needs transformers

            caches = [shape for name, shape in result.shapes.items() if name.startswith("present.")]
            fused = sum(each.kind == "grouped attention" and not each.declined for each in result.fusions)
            settings = genai_config(model, caches, 2 * fused == len(caches), options.get("target", "cpu"))
            (stage / "genai_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    return result._replace(path=directory / "model.onnx")
