"""`qcompile.save`."""

import json
import shutil
import warnings
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from qcompile.backend import frames
from qcompile.checkpoints import commit, compressed_writer, native
from qcompile.checkpoints.files import Folder
from qcompile.formats.format import dtype_name
from qcompile.options import EXPORTED

SHARD_BYTES = 2**31
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")


def _write_shards(stage: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], **more: object) -> str:
    """Holds one shard at a time. Gives the index's name."""
    places: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    sizes = [0]

    def write() -> None:
        file = f"{stem}-{len(sizes):05}.safetensors"
        try:
            save_file(shard, stage / file, {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"{stage / file}: {error}") from error
        (stage / file).chmod(stage.stat().st_mode & 0o666)  # safetensors makes it private
        places.update(dict.fromkeys(shard, file))
        shard.clear()
        sizes.append(0)

    for name, tensor in tensors:
        if shard and sizes[-1] + tensor.nbytes > SHARD_BYTES:
            write()
        shard[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        sizes[-1] += tensor.nbytes
    write()
    index = stage / f"{stem}.safetensors.index.json"
    index.write_text(
        json.dumps({"metadata": {"total_size": sum(sizes)}, "weight_map": places, **more}, indent=1) + "\n"
    )
    return index.name


def _write_own_tokenizer(stage: Path, name: str) -> None:
    """That of the folder or hub id that a transformers model came from, with any settings for images or sound."""
    import transformers  # an extra

    try:
        for path in filter(None, map(Folder(name).find, PROCESSOR_FILES)):
            shutil.copyfile(path, stage / path.name)
        has_one = any(map(Folder(name).find, TOKENIZER_FILES))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False) if has_one else None
    except (OSError, ValueError, ImportError) as error:
        warnings.warn(
            f"qcompile: no tokenizer is saved, since {name}'s cannot be read. Pass tokenizer=. ({error})", stacklevel=1
        )
        return
    if tokenizer is not None:
        tokenizer.save_pretrained(stage)


def write_companions(stage: Path, model: Any, tokenizer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives the model's config and its generation config, where it has them."""
    if tokenizer is not None:
        tokenizer.save_pretrained(stage)
    elif getattr(model, "name_or_path", None):
        _write_own_tokenizer(stage, str(model.name_or_path))
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}, {}
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": dtype_name(model.dtype)}
    text = model.generation_config.to_json_string() if getattr(model, "generation_config", None) else "{}"
    if text != "{}":
        (stage / "generation_config.json").write_text(text, encoding="utf-8")
    return {
        key: each for key, each in config.items() if key not in ("transformers_weights", "quip_params")
    }, json.loads(text)


def save(model: nn.Module, directory: str | PathLike[str], *, format: str = "qcompile", tokenizer: Any = None) -> None:
    """Writes a quantized model, with its config and tokenizer if it has them. A failure leaves an earlier save whole.

    `format` may also be "compressed-tensors". `tokenizer` is anything with `save_pretrained`.
    """
    if format not in (native.METHOD, EXPORTED):
        raise ValueError(f"format is {native.METHOD!r} or {EXPORTED!r}; got {format!r}")
    model = frames.unwrap(model)
    state = native.state_of(model)
    manifest = native.manifest_of(model, state)
    if not manifest["weights"]:
        raise ValueError(
            "the model has no quantized weight. The backend keeps the floats, so call qcompile.quantize first"
        )
    settings = compressed_writer.settings_of(model, state, manifest["ties"]) if format == EXPORTED else None

    def write(stage: Path, stem: str) -> dict[str, Any]:
        config, generation = write_companions(stage, model, tokenizer)
        index = _write_shards(
            stage, stem, native.tensors_of(state, manifest), qcompile=manifest | {"generation_config": generation}
        )
        return config | {
            "transformers_weights": index,
            "quantization_config": {"quant_method": native.METHOD, "version": native.VERSION},
        }

    if settings is None:
        return commit.replace_save(Path(directory), write)
    with commit.new_directory(Path(directory)) as stage:
        config = write_companions(stage, model, tokenizer)[0] | {"quantization_config": settings}
        _write_shards(stage, "model", compressed_writer.tensors_of(state, manifest["ties"]))
        (stage / commit.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
