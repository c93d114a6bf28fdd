"""What `load` is given, as one record: the tensors, and what says how they are quantized."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from qcompile.checkpoints import commit, native
from qcompile.checkpoints.experts import Pieces
from qcompile.checkpoints.files import Folder, Tensors, blaming, file_tensors, folder_tensors, given_tensors, read_json
from qcompile.checkpoints.readers import checked_settings
from qcompile.checkpoints.readers.layer import Settings


@dataclass
class Checkpoint:
    name: str
    tensors: Tensors
    folder: Folder | None = None
    settings: dict[str, Any] | None = None  # of a foreign format
    manifest: dict[str, Any] = field(default_factory=dict)  # of our own
    pieces: dict[str, Pieces] = field(default_factory=dict)  # of each stack that it holds expert by expert

    @property
    def is_float(self) -> bool:
        return not self.settings and not self.manifest


def stated_settings(folder: Folder, config: dict[str, Any]) -> dict[str, Any] | None:
    """The writers keep their settings in several places."""
    if found := config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config"):
        is_bitsandbytes = found.get("load_in_4bit") or found.get("load_in_8bit")
        return {"quant_method": "bitsandbytes" if is_bitsandbytes else None} | found
    if "quip_params" in config:
        return config["quip_params"] | {"quant_method": "quip-sharp"}
    if "quantization_bits" in config:
        sizes = {"bits": config["quantization_bits"], "group_size": config.get("quantization_group_size", -1)}
        return {"quant_method": "int4matmul"} | sizes
    for file, method in (
        ("quantize_config.json", "gptq"),
        ("quant_config.json", "awq"),
        ("quantization_config.json", None),
    ):
        if found := folder.json(file):
            return {"quant_method": method} | found
    return None


def _open_folder(folder: Folder, given: Settings) -> Checkpoint:
    config = folder.json("config.json")
    with blaming(f"{folder.name}, config.json"):
        settings, named = (stated_settings(folder, config) or {}) | dict(given), config.get("transformers_weights")
        if settings.get("quant_method") != native.METHOD:
            checked = checked_settings(settings) if settings else None
            return Checkpoint(folder.name, folder_tensors(folder, named), folder, checked)
        native.check_version(settings)
        commit.finish(Path(folder.name), config)
        tensors, index = (
            folder_tensors(folder, config["transformers_weights"]),
            folder.need(config["transformers_weights"]),
        )
    with blaming(index):
        manifest = read_json(index)["qcompile"]
        return Checkpoint(
            folder.name,
            tensors,
            folder,
            None,
            {key: dict(manifest[key]) for key in ("weights", "ties", "left_float", "generation_config")},
        )


def open_source(given: str | PathLike[str] | Mapping[str, Any], format: str | Settings | None) -> Checkpoint:
    """`format` adds to what a directory's config says, and wins over it."""
    if isinstance(given, Mapping) or Path(given).is_file():
        with blaming("format"):
            settings = None if format is None else checked_settings(format)
        if isinstance(given, Mapping):
            return Checkpoint("the state dict", given_tensors(given), None, settings)
        return Checkpoint(fspath(given), file_tensors(Path(given)), None, settings)
    return _open_folder(Folder.of(given), {"quant_method": format} if isinstance(format, str) else format or {})
