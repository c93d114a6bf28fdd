"""Draws the README's chart from the output of `decode.py`.

python benchmarks/chart.py benchmarks/results/decode.json docs/decode.svg
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
from decode import HEADLINE

PEER = ("torchao int4", "one CUDA graph")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    given = parser.parse_args()
    rows = [row for row in json.loads(given.results.read_text()) if (row["model"], row["prompt"]) == (HEADLINE, 128)]
    rows = [row for row in rows if "GPTQ" not in row["weights"]]
    speeds = {(row["weights"], row["driver"]): row["tokens_per_second"] for row in rows}
    order = sorted(speeds, key=speeds.__getitem__)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qcompile", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8.5, 3.8), layout="constrained")
    colors = ["#1f6feb" if weights.startswith("qcompile") else "#9aa0a6" for weights, _ in order]
    bars = axes.barh([", ".join(key) for key in order], [speeds[key] for key in order], color=colors)
    axes.bar_label(bars, [f"{speeds[key]:.0f}  ({speeds[key] / speeds[PEER]:.2f}x)" for key in order], padding=4)
    axes.set(xlabel="tokens/s (and against torchao at its best)", xlim=(0, 1.22 * max(speeds.values())))
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{HEADLINE}, batch 1, on one {rows[0]['machine']} (random weights)")
    figure.savefig(given.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
