"""The arguments that the subcommands share."""

import argparse
from pathlib import Path
from typing import Any

import torch

from qcompile import texts
from qcompile.calibration.samples import WINDOW
from qcompile.formats.format import SCHEMES
from qcompile.options import DEFAULT_SCHEME, Options


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device, such as cpu or cuda:0") from error
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= count:
        raise argparse.ArgumentTypeError(f"there is no GPU {text!r} on this machine")
    return device


def add_model(parser: argparse.ArgumentParser) -> None:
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


def add_whole_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bits", type=float, help="an average size to meet, instead of a scheme")
    parser.add_argument("--calibration", metavar="FILE", help='a UTF-8 text file, or "self" for the model\'s own text')
    parser.add_argument("--calibration-tokens", type=positive, default=16384, help="from its start; default: 16384")


def whole_model(arguments: argparse.Namespace, model: Any, tokenizer: Any) -> dict[str, Any]:
    """Those of `add_whole_model`, for `qcompile.quantize`."""
    calibration, count = arguments.calibration, arguments.calibration_tokens
    if calibration not in (None, "self"):
        windows = texts.windows(model, tokenizer, [texts.read_text(Path(calibration), count)], WINDOW)
        calibration = [texts.model_inputs(model, ids) for ids in texts.first_tokens(windows, count)]
    return {"calibration": calibration, "bits": arguments.bits}


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given, checked before any download starts."""
    given = {
        key: value for key in ("scheme", "group_size", "exclude") if (value := getattr(arguments, key)) is not None
    }
    Options.parse(given)
    return given
