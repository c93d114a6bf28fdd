"""Loading a model that the command line names."""

import argparse
import sys
from typing import Any

import torch

import qcompile
from qcompile.checkpoints.files import Folder
from qcompile.checkpoints.skeleton import model_class
from qcompile.checkpoints.sources import stated_settings
from qcompile.cli import flags


def announce(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def import_transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("this command needs transformers: install qcompile with its [transformers] extra") from error
    return transformers


def load_tokenizer(name: str) -> Any:
    return import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_floats(name: str) -> Any:
    """The float model on the CPU, as the class that its config names. No code from the checkpoint is run."""
    transformers = import_transformers()
    announce(f"loading {name}")
    if is_saved_quantized(name):
        raise ValueError(f"{name} is quantized already, and this command needs the float model")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return model_class(config).from_pretrained(name, config=config).eval()


def load_text_model(name: str, device: torch.device) -> Any:
    floats = load_floats(name)
    if floats.main_input_name != "input_ids":
        raise ValueError(f"{name} is a {type(floats).__name__}, which does not read text")
    return floats.to(device)


def is_saved_quantized(name: str) -> bool:
    folder = Folder.of(name)
    return stated_settings(folder, folder.json("config.json")) is not None


def load_quantized(arguments: argparse.Namespace, saved_as: str | None = None) -> Any:
    """The model as it is stored if it is quantized, and otherwise as the arguments say."""
    name, given = arguments.model, flags.options(arguments)
    import_transformers()
    given |= {"saved_as": saved_as} if saved_as and not is_saved_quantized(name) else {}
    if arguments.calibration in (None, "self"):
        announce(f"loading {name}")
        return qcompile.load(
            name, device=arguments.device, calibration=arguments.calibration, bits=arguments.bits, **given
        )
    model = load_floats(name).to(arguments.device)
    return qcompile.quantize(model, **given, **flags.whole_model(arguments, model, load_tokenizer(name)))
