"""What the subcommands share: the model's arguments, and loading it."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qcompile
from qcompile import texts
from qcompile.calibration.samples import WINDOW
from qcompile.checkpoints.files import Folder
from qcompile.checkpoints.skeleton import model_class
from qcompile.checkpoints.sources import stated_settings
from qcompile.formats.format import SCHEMES
from qcompile.options import DEFAULT_SCHEME, Options

LONGEST_TOKEN = 32  # characters, on average over a text


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as cpu or cuda:0") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"there is no GPU {text!r} on this machine")
    return device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a directory, or a Hugging Face hub id")
    parser.add_argument("--scheme", choices=SCHEMES, help=f"default: {DEFAULT_SCHEME}")
    parser.add_argument("--group-size", type=int, help="a multiple of 32, or -1 for one group per row")
    parser.add_argument("--exclude", action="append", metavar="PATTERN", help="modules to leave float; repeatable")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help=f"default: {default}")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_quantize_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bits", type=float, help="an average size to meet, instead of a scheme")
    parser.add_argument("--calibration", metavar="FILE", help='a UTF-8 text file, or "self" for the model\'s own text')
    parser.add_argument("--calibration-tokens", type=positive, default=16384, help="from its start; default: 16384")


def read_text(path: Path, tokens: int) -> str:
    """Enough of a file's start for this many tokens."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LONGEST_TOKEN * tokens)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason})") from error
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def first_tokens(windows: Iterable[Tensor], count: int) -> list[Tensor]:
    taken = []
    for window in windows:
        if count <= 0:
            break
        taken.append(window[:, :count])
        count -= window.shape[1]
    return taken


def quantize_arguments(arguments: argparse.Namespace, model: Any, tokenizer: Any) -> dict[str, Any]:
    """Those of `add_quantize_arguments`, for `qcompile.quantize`."""
    calibration, count = arguments.calibration, arguments.calibration_tokens
    if calibration not in (None, "self"):
        windows = texts.windows(model, tokenizer, [read_text(Path(calibration), count)], WINDOW)
        calibration = [texts.model_inputs(model, ids) for ids in first_tokens(windows, count)]
    return {"calibration": calibration, "bits": arguments.bits}


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, checked before any download starts."""
    given = {
        key: value for key in ("scheme", "group_size", "exclude") if (value := getattr(arguments, key)) is not None
    }
    Options.parse(given)
    return given


def progress(message: str) -> None:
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
    progress(f"loading {name}")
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
    name, given = arguments.model, options(arguments)
    import_transformers()
    given |= {"saved_as": saved_as} if saved_as and not is_saved_quantized(name) else {}
    if arguments.calibration in (None, "self"):
        progress(f"loading {name}")
        return qcompile.load(
            name, device=arguments.device, calibration=arguments.calibration, bits=arguments.bits, **given
        )
    model = load_floats(name).to(arguments.device)
    return qcompile.quantize(model, **given, **quantize_arguments(arguments, model, load_tokenizer(name)))
