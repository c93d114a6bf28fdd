"""`qcompile.load`."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from qcompile import api
from qcompile.checkpoints import experts, renaming, skeleton
from qcompile.checkpoints.files import CheckpointError
from qcompile.checkpoints.filling import Filling
from qcompile.checkpoints.readers.layer import Settings
from qcompile.checkpoints.sources import open_source
from qcompile.checkpoints.streaming import stream
from qcompile.formats.format import FLOAT_DTYPES
from qcompile.options import Options
from qcompile.plan.inventory import all_names, take_inventory


def load(
    source: str | PathLike[str] | Mapping[str, Tensor], *, model: nn.Module | None = None,
    format: str | Settings | None = None, device: torch.device | str | None = None, dtype: torch.dtype | None = None,
    example: object = None, hadamard_tables: str | PathLike[str] | None = None, **options: Any,
) -> Any:  # fmt: skip
    """A quantized model from a directory or a hub id: one of ours, a foreign one, or floats, quantized as they come.

    With `model`, which may be on the meta device, it fills that one, also from a single file or a state dict. `format`
    is a format's name or a `quantization_config`, for where the files do not say.
    """
    whole = {key: each for key in ("calibration", "bits") if (each := options.pop(key, None)) is not None}
    parsed, place = Options.parse(options), None if device is None else torch.empty(0, device=device).device
    if dtype not in (None, *FLOAT_DTYPES) or (place is not None and place.type == "meta"):
        raise ValueError(f"load takes a real device, and float16, bfloat16 or float32; got {device} and {dtype}")
    found, is_own = open_source(source, format), model is None
    if not found.is_float and (refused := sorted({*whole, *options} - {"overrides"})):
        raise ValueError(
            f"{found.name} is quantized already, so {refused[0]} has no effect; overrides can name its floats"
        )
    if found.settings:
        found.settings["hadamard_tables"] = hadamard_tables  # never one that the checkpoint names
    model = skeleton.build(found, dtype) if model is None else model
    if skeleton.is_transformers(model) and not found.manifest:
        needs_merging = renaming.rename(model, found)
        if needs_merging and not (found.is_float and is_own):
            raise CheckpointError(f"{found.name}: transformers merges or splits its tensors in a way that is not read")
        if needs_merging:
            return api.quantize(skeleton.merged_floats(model).to(place), example, **whole, **options)
    for name, pieces in found.pieces.items() if found.is_float else ():
        experts.join_floats(found.tensors, name, pieces)
    inventory = take_inventory({"": model})
    parsed.check_patterns(all_names(inventory))

    def device_of(like: Tensor) -> torch.device:
        return place or (torch.device("cpu") if like.is_meta else like.device)

    # A model of our own making has its dtypes already, some of which transformers keeps in float32.
    filling = Filling(model, inventory, found, device_of, None if is_own else dtype, bool(found.manifest) and not dtype)
    with torch.inference_mode(False), torch.no_grad():
        if found.is_float and not whole:
            stream(filling, example, parsed)
            return model
        filling.read_all()
        with filling.applied():
            if found.is_float:
                api.quantize(model, example, **whole, **options)
            elif parsed.overrides:
                api.quantize_floats(model, example, **options)
    return model
