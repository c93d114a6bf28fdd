"""Quantize a model, or convert a quantized one, and save it."""

import argparse
from pathlib import Path

import qcompile
from qcompile.checkpoints.commit import check_destination
from qcompile.cli import flags, models
from qcompile.options import EXPORTED
from qcompile.plan.report import average_bits, held_bytes, megabytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_whole_model(parser)
    parser.add_argument("output", type=Path, help="a directory")
    parser.add_argument("--format", choices=["qcompile", EXPORTED], default="qcompile", help=f"vLLM reads {EXPORTED}")


def run(arguments: argparse.Namespace) -> None:
    check_destination(arguments.output, arguments.format == EXPORTED)
    model = models.load_quantized(arguments, EXPORTED if arguments.format == EXPORTED else None)
    models.announce("saving")
    qcompile.save(model, arguments.output, format=arguments.format)
    size = megabytes(sum(map(held_bytes, model.parameters())))
    print(f"{arguments.output}: {size}, {average_bits(model):.2f} bits a quantized weight")
