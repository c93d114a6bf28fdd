"""Parses the command line, and turns a failure that the user can mend into one line and an exit code."""

import argparse
import sys
from collections.abc import Sequence

import torch

from qcompile.cli import bench, evaluate, explain, export, generate, quantize

COMMANDS = {
    "generate": generate,
    "explain": explain,
    "quantize": quantize,
    "eval": evaluate,
    "export": export,
    "bench": bench,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="qcompile", description="Run PyTorch models on fused quantized kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        COMMANDS[arguments.command].run(arguments)
    except (ValueError, OSError, ImportError) as error:
        print(f"qcompile: {error}", file=sys.stderr)
    except (MemoryError, RuntimeError) as error:
        # torch has no class of error for a CPU's memory.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        print(f"qcompile: there is too little memory for {arguments.model}. {error}", file=sys.stderr)
    else:
        return 0
    return 1
