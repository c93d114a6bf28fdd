"""Prints the results of `matrix.py` as the tables of `docs/matrix.md`.

python benchmarks/tables.py benchmarks/results/matrix_gpu.json
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Cases = dict[str, dict[str, Any]]  # one job's rows, by driver

COLUMNS = {
    "qcompile.generate": "`generate`",
    "command line": "Command",
    "reduce-overhead loop": "Compiled",
    "eager loop": "Eager",
    "ONNX": "ONNX",
    "prefill": "Prefill, CUDA graph",
    "compiled prefill": "Prefill, compiled",
    "eager prefill": "Prefill, eager",
}
CHORES = {"quantize_seconds": "Quantize", "save_seconds": "Save", "load_seconds": "Load"}


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *rest])


def _chores(cases: Cases) -> dict[str, float]:
    row = cases["qcompile.generate"]
    found = {heading: row[key] for key, heading in CHORES.items()}
    return found | ({"Export": cases["ONNX"]["first_call_seconds"]} if "ONNX" in cases else {})


def _speed(floats: Cases, driver: str) -> float:
    """Where float has no such way of decoding, its fastest counts."""
    ways = [driver] if driver in floats else [each for each in floats if not each.endswith("prefill")]
    return max(floats[way]["tokens_per_second"] for way in ways)


def speeds(jobs: dict[str, Cases]) -> str:
    """Each float model's tokens/s, and each scheme's ratio to the fastest of those."""
    floats = {dtype: jobs.pop(dtype) for dtype in list(jobs) if not dtype.startswith("qcompile")}
    first = next(iter(jobs.values()))
    drivers, blanks = [driver for driver in COLUMNS if driver in first], [""] * len(_chores(first))
    base = {driver: max(_speed(cases, driver) for cases in floats.values()) for driver in drivers}
    rows = [
        [f"{dtype}, tokens/s", *(f"{_speed(cases, driver):,.0f}" for driver in drivers), *blanks]
        for dtype, cases in floats.items()
    ]
    for weights, cases in jobs.items():
        ratios = (f"{cases[driver]['tokens_per_second'] / speed:.2f}" for driver, speed in base.items())
        rows.append([f"`{weights.split()[1]}`", *ratios, *(f"{each:.1f}" for each in _chores(cases).values())])
    return _table(["", *map(COLUMNS.__getitem__, base), *(f"{each}, s" for each in _chores(first))], rows)


def growth(jobs: list[Cases]) -> str:
    def times(cases: Cases) -> dict[str, float]:
        decoding, prefill = cases["qcompile.generate"], cases["eager prefill"]
        found = {f"{heading}, s": each for heading, each in _chores(cases).items()}
        found["First call, s"] = decoding["first_call_seconds"]
        found["Prefill, ms"] = 1000 * prefill["prompt"] / prefill["tokens_per_second"]
        return found | {"Step, ms": 1000 / decoding["tokens_per_second"]}

    base, *others = map(times, jobs)
    names = (f"10 times the {each}" for each in ("context", "vocabulary", "layers"))
    rows = [[name, *(f"{own[key] / base[key]:.1f}x" for key in base)] for name, own in zip(names, others, strict=True)]
    return _table(["", *base], [["Base", *(f"{each:.3g}" for each in base.values())], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    models: defaultdict[str, defaultdict[str, Cases]] = defaultdict(lambda: defaultdict(dict))
    growing: list[Cases] = []
    for row in json.loads(parser.parse_args().results.read_text()):
        if row["weights"].endswith("growing"):
            growing += [{}] * (row["driver"] == "qcompile.generate")  # which each job begins with
            growing[-1][row["driver"]] = row
        else:
            models[f"{row['model']}, {row['layers']} of its layers"][row["weights"]][row["driver"]] = row
    for name, jobs in models.items():
        print(f"{name}:\n\n{speeds(jobs)}\n")
    print(growth(growing))


if __name__ == "__main__":
    main()
