"""The figures of several models, the first of which is a float one, as a table and as a chart."""

from collections.abc import Mapping
from os import PathLike

from qcompile.bench.measuring import Figures

COLUMNS = {  # each field's heading, and its unit
    "bytes": ("size, MB", 1e6),
    "first_call_seconds": ("first call, s", 1),
    "prefill_tokens_per_second": ("prefill, tokens/s", 1),
    "decode_tokens_per_second": ("decode, tokens/s", 1),
}


def _columns(results: Mapping[str, Figures]) -> dict[str, list[tuple[float, str]]]:
    """By heading, each model's figure and its text."""
    found = {}
    for field, (heading, unit) in COLUMNS.items():
        if None not in (figures := [getattr(each, field) for each in results.values()]):
            found[heading] = [(each / unit, f"{each / unit:,.1f} ({each / figures[0]:.2f}x)") for each in figures]
    return found


def table(results: Mapping[str, Figures]) -> str:
    columns = [[heading, *(text for _, text in cells)] for heading, cells in _columns(results).items()]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    names = [name.ljust(max(map(len, results))) for name in ("", *results)]
    return "\n".join(map("   ".join, zip(names, *padded, strict=True)))


def draw(results: Mapping[str, Figures], title: str, path: str | PathLike[str]) -> None:
    from matplotlib.figure import Figure  # an extra

    columns = _columns(results)
    figure = Figure(figsize=(3.2 * len(columns) + 1, 0.45 * len(results) + 1.3), layout="constrained")
    colors = ["#1f6feb" if name.startswith("qcompile") else "#9aa0a6" for name in results]
    for axes, (heading, cells) in zip(figure.subplots(1, len(columns), sharey=True), columns.items(), strict=True):
        sizes, labels = zip(*cells, strict=True)
        axes.bar_label(axes.barh(list(results), sizes, color=colors), labels, padding=3, fontsize=8)
        axes.set(xlabel=heading, xlim=(0, 1.7 * max(sizes)), ylim=(len(results) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)
