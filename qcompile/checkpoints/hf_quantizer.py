"""`from_pretrained` on our format. transformers builds the model and picks the devices, and `Filling` fills it."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qcompile.checkpoints import native
from qcompile.checkpoints.filling import Filling
from qcompile.checkpoints.sources import open_source
from qcompile.formats.format import dtype_name
from qcompile.plan.inventory import take_inventory


@register_quantization_config(native.METHOD)
class Config(QuantizationConfigMixin):
    def __init__(self, **settings: Any) -> None:
        native.check_version(settings)
        self.__dict__.update(settings)


@register_quantizer(native.METHOD)
class Quantizer(HfQuantizer):
    requires_calibration = True  # which means that it only loads
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: object) -> None:
        """A weight's codes stand in for it, so that transformers has somewhere to put them."""
        self.source = open_source(Path(checkpoint_files[0]).parent, None)
        self.shapes = {name: each.shape for name, each in model.named_parameters(remove_duplicate=False)}
        weights, ties = self.source.manifest["weights"], self.source.manifest["ties"]
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            r"\.(scale|zero_point|unit|permutation|column_scale|row_scale|\w+_rotation)$",
        }
        for name in self.shapes:
            if (stored := ties.get(name, name)) in weights:
                owner, _, attribute = name.rpartition(".")
                codes = torch.empty_like(self.source.tensors[stored].read(), device="meta")
                model.get_submodule(owner)._parameters[attribute] = nn.Parameter(codes, requires_grad=False)

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> None:
        for weight in take_inventory({"": model}).values():
            if weight.tensor.is_meta:
                raise ValueError(f"{weight.names[0]} would be offloaded, and quantized models cannot be")
            dtype = weight.tensor.dtype if weight.tensor.is_floating_point() else model.config.dtype
            stand_in = torch.zeros((), dtype=dtype, device=weight.tensor.device).expand(self.shapes[weight.names[0]])
            parameter = nn.Parameter(stand_in, requires_grad=stand_in.is_floating_point())
            for slot in weight.slots:
                slot.fill(parameter)
        saved = {entry["dtype"] for entry in self.source.manifest["weights"].values()}
        as_saved = dtype_name(model.config.dtype) in saved
        filling = Filling(model, take_inventory({"": model}), self.source, lambda like: like.device, None, as_saved)
        with torch.inference_mode(False), torch.no_grad():
            filling.read_all()
            filling.apply()
        self.remove_quantization_config(model)  # It is now a model like any that `quantize` gives.
        vars(model.config).pop("transformers_weights", None)
