"""Measure what quantizing gains on this machine, beside the float model and any peers that are installed."""

import argparse
import gc
import importlib.util
import json
from pathlib import Path

import torch

import qcompile
from qcompile.cli import flags, models
from qcompile.options import DEFAULT_SCHEME


def _file(text: str) -> Path:
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a directory that exists")
    return Path(text)


def _picture(text: str) -> Path:
    if Path(text).suffix not in (".svg", ".png", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .svg, .png or .pdf")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a chart needs matplotlib: install qcompile with its [chart] extra")
    return _file(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--batch", type=flags.positive, default=1, help="sequences at once; default: 1")
    parser.add_argument("--prompt", type=flags.positive, default=128, help="tokens in each; default: 128")
    parser.add_argument("--steps", type=flags.positive, default=64, help="of decoding, to time; default: 64")
    parser.add_argument("--json", type=_file, metavar="PATH", help="also write the figures there")
    parser.add_argument("--chart", type=_picture, metavar="PATH", help="also draw them, as .svg, .png or .pdf")


def run(arguments: argparse.Namespace) -> None:
    options, device = flags.options(arguments), arguments.device
    models.import_transformers()
    from qcompile.bench import measuring, peers, showing

    ours = f"qcompile {options.get('scheme', DEFAULT_SCHEME)}"
    contenders = peers.floats(device) | {ours: lambda model: qcompile.quantize(model, **options)}
    results = {}
    for name, quantize in (contenders | peers.installed(device)).items():
        model = models.load_text_model(arguments.model, device)
        model = model.float() if device.type == "cpu" else model  # float16 is slow on most
        config = model.config.get_text_config()
        needed = arguments.prompt + (arguments.steps + measuring.SHORT) * model.can_generate()
        if needed > (longest := getattr(config, "max_position_embeddings", None) or needed):
            raise ValueError(f"this takes {needed} positions, and {arguments.model} has {longest}")
        prompt = torch.randint(config.vocab_size, (arguments.batch, arguments.prompt), device=device)
        models.announce(f"compiling and timing {name}")
        try:
            quantize(model)
            results[name] = measuring.measure(model, prompt, arguments.steps)
        except Exception as error:
            if name == ours or not results:  # the first is what the others are compared with
                raise
            models.announce(f"{name} is left out, since it failed: {str(error).strip().partition(chr(10))[0]}")
        del model
        gc.collect()
    machine = measuring.machine(device)
    title = f"{arguments.model} on {machine}, {arguments.batch} x {arguments.prompt} tokens"
    print(f"{title}\n{showing.table(results)}")
    if arguments.json:
        settings = {key: getattr(arguments, key) for key in ("model", "batch", "prompt", "steps")}
        figures = {name: each._asdict() for name, each in results.items()}
        arguments.json.write_text(json.dumps(settings | {"machine": machine, "results": figures}, indent=1) + "\n")
    if arguments.chart:
        showing.draw(results, title, arguments.chart)
