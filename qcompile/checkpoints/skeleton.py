"""What is particular to transformers: a model with no values, and its unsaved buffers."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.checkpoints.files import CheckpointError, blaming
from qcompile.checkpoints.sources import Checkpoint
from qcompile.formats.format import FLOAT_DTYPES

LARGEST_BUFFER = 2**30  # elements, of one that is computed and not read


def is_transformers(model: object) -> bool:
    return hasattr(model, "_init_weights") and hasattr(model, "base_model_prefix")


def model_class(config: Any) -> Any:
    """The class that a config names, if transformers itself has it."""
    import transformers  # an extra

    named = getattr(transformers, str((config.architectures or ["AutoModel"])[0]), None)
    return (
        named if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel) else transformers.AutoModel
    )


def _check_depth(config: object, most: int) -> None:
    for key, each in config.items() if isinstance(config, dict) else ():
        _check_depth(each, most)
        if (
            key.endswith(("layers", "layer", "experts", "labels"))
            and isinstance(each, int)
            and each > (2**20 if "label" in key else most)
        ):
            raise ValueError(f"{key} is {each}, which is more than its tensors can fill")


def build(source: Checkpoint, dtype: torch.dtype | None) -> Any:
    """On the meta device. No code from the checkpoint is run, and none that it names is fetched."""
    import transformers  # an extra

    if source.folder is None:
        raise ValueError(f"{source.name} has no config, so load needs the model to fill: pass model=")
    where, stated = (
        source.folder.need("config.json", ", so load needs the model to fill: pass model="),
        source.folder.json("config.json"),
    )
    if "model_type" not in stated:
        raise CheckpointError(
            f"{where}: it is not a transformers model's, so load needs the model to fill: pass model="
        )
    generation = (
        source.manifest["generation_config"] if source.manifest else source.folder.json("generation_config.json")
    )
    try:
        _check_depth(stated, max(len(source.tensors), 1024))
        with tempfile.TemporaryDirectory() as plain:  # transformers reads only a file, and none with a byte-order mark
            Path(plain, "config.json").write_text(json.dumps(stated))
            config = transformers.AutoConfig.from_pretrained(plain, trust_remote_code=False)
        config.name_or_path = source.name
        for each in (config, config.get_text_config()):
            for key in ("quantization_config", "quip_params", "transformers_weights"):
                vars(each).pop(key, None)
        config._attn_implementation = config._experts_implementation = None
        stored = (each for entry in source.tensors.values() if (each := entry.read().dtype) in FLOAT_DTYPES)
        kind, dtype = model_class(config), dtype or config.dtype or next(stored, torch.float32)
        with torch.device("meta"):
            model = (getattr(kind, "_from_config", None) or kind.from_config)(config, dtype=dtype).eval()
        if generation and model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_dict(generation)
    except Exception as error:  # transformers has many ways to refuse a config
        raise CheckpointError(f"{where}: {error}") from error
    for name, parameter in model.named_parameters():
        if any(re.search(pattern, name) for pattern in model._get_dtype_plan(dtype)):
            parameter.data = parameter.data.float()
    return model


def merged_floats(model: Any) -> nn.Module:
    """The float model that a skeleton stands for, by transformers' own loader."""
    loaded, outcome = type(model).from_pretrained(
        model.name_or_path, config=model.config, dtype=model.dtype, output_loading_info=True
    )
    if outcome["missing_keys"]:
        raise CheckpointError(f"{model.name_or_path}, {min(outcome['missing_keys'])}: it is missing")
    return loaded


@contextlib.contextmanager
def _holding(module: nn.Module, buffers: dict[str, Tensor]) -> Iterator[None]:
    """With these buffers, and with parameters that can be initialized to no effect."""
    before = dict(module._parameters), dict(module._buffers)
    module._parameters.update(
        {
            name: nn.Parameter(torch.empty(each.shape, device="meta"))
            for name, each in module.named_parameters(recurse=False)
        }
    )
    module._buffers.update(buffers)
    try:
        yield
    finally:
        module._parameters.update(before[0])
        module._buffers.update(before[1])


def computed_buffers(model: nn.Module, path: str, device: torch.device) -> dict[str, Tensor]:
    """A module's buffers that no checkpoint holds, such as rotary frequencies."""
    module, parts = model.get_submodule(path), path.split(".")
    unsaved = {
        name: each for name, each in module.named_buffers(recurse=False) if name in module._non_persistent_buffers_set
    }
    empty = {name: each for name, each in unsaved.items() if each.is_meta}
    owners = (model.get_submodule(".".join(parts[:count])) for count in range(len(parts), -1, -1))
    owner: Any = next(filter(is_transformers, owners), None)
    for name, each in empty.items():
        if owner is None or each.numel() > LARGEST_BUFFER:
            why = (
                "build it on a real device" if owner is None else f"it would have more than {LARGEST_BUFFER:,} elements"
            )
            raise CheckpointError(f"the buffer {path}.{name} is in no checkpoint and on the meta device: {why}")
    made = {name: torch.zeros_like(each, device="cpu") for name, each in empty.items()}
    if made:
        with _holding(module, made), blaming(path), torch.no_grad():
            owner._init_weights(module)
            made = {name: getattr(module, name) for name in made}
    return {name: each.to(device) for name, each in (unsaved | made).items()}
