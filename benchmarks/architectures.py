"""Checks the one line on many architectures: its coverage, and that it matches the dequantized twin.

pip install diffusers
python benchmarks/architectures.py [NAME ...]
"""

import argparse
import copy
import warnings

import torch
import transformers
from shapes import DEVICE
from tiny_models import MODELS, build

import qcompile
from qcompile.testing import tolerance


def check(name: str) -> tuple[list[str], bool]:
    """A row of the table, and whether it passes. Kernels must add far less error than quantizing does."""
    torch.compiler.reset()
    model, example = build(name, DEVICE)
    report, small = qcompile.explain(model, example), qcompile.quantize(copy.deepcopy(model), example)
    twin, has_break = qcompile.dequantize(small), any(note.startswith("graph break") for note in report.notes)
    fast = torch.compile(small if has_break else model, backend="qcompile")
    *errors, quantizing = (qcompile.compare(twin, each, example).relative_error for each in (small, fast, model))
    passes = max(errors) <= min(tolerance(torch.float32, DEVICE, len(report.weights)), quantizing / 5)
    left = sorted((row for row in report.weights if row.reason), key=lambda row: -row.bytes)
    notes = [left[0].reason] if left else []
    notes += ["needs `quantize`, for a graph break"] * has_break + ["**does not match**"] * (not passes)
    figures = [f"{report.coverage:.3f}", f"{max(errors):.4f}", f"{quantizing:.3f}"]
    return [name, MODELS[name][0], *figures, "; ".join(notes)], passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(MODELS), help=", ".join(MODELS))
    names, failed = parser.parse_args().names, []
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("| Model | Kind | Coverage | Kernels' error | Quantizing's | Why its largest float matrix is left |")
    print("|---" * 6 + "|")
    for name in names:
        cells, passes = check(name)
        failed += [name] * (not passes)
        print(f"| {' | '.join(cells)} |", flush=True)
    if failed:
        raise SystemExit(f"these do not match their twins: {', '.join(failed)}")


if __name__ == "__main__":
    main()
