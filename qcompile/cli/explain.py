"""Show what quantizing would do to each of a model's weights."""

import argparse

import qcompile
from qcompile.cli import flags, models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("--html", metavar="PATH", help="also write the report, with charts and the graph, as a page")


def run(arguments: argparse.Namespace) -> None:
    options = flags.options(arguments)
    name = arguments.model
    model = (
        qcompile.load(name, device=arguments.device) if models.is_saved_quantized(name) else models.load_floats(name)
    )
    report = qcompile.explain(model.to(arguments.device), **options)
    print(report)
    if arguments.html:
        report.to_html(arguments.html)
