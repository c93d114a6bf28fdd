"""What was done to a model, and what was left and why."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from qcompile.formats.format import dtype_name
from qcompile.formats.packed import packed_bytes, stored_bytes
from qcompile.plan.diff import Listing, diff, listing
from qcompile.plan.page import page
from qcompile.plan.program import Fusion, Program, Recipe
from qcompile.weight import QuantizedWeight


class WeightRow(NamedTuple):
    name: str
    shape: tuple[int, ...]
    format: str  # a packed format, or the float dtype
    bytes: int
    float_bytes: int
    error: float | None  # |decoded - float| / |float|; None if it stays float, or its floats are gone
    reason: str | None  # why it stays float


def held_bytes(tensor: Tensor) -> int:
    return packed_bytes(tensor.format) if isinstance(tensor, QuantizedWeight) else tensor.nbytes


def average_bits(model: nn.Module) -> float:
    """For each quantized weight, with scales and all else that is stored."""
    formats = [each.format for each in model.parameters() if isinstance(each, QuantizedWeight)]
    return 8 * sum(map(stored_bytes, formats)) / max(sum(prod(fmt.shape) for fmt in formats), 1)


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


@dataclass(frozen=True)
class Report:
    weights: list[WeightRow]
    fusions: list[Fusion]
    diff: str
    graphs: list[tuple[list[str], list[str]]]  # for each example, its ops before and after
    notes: list[str]
    model_bytes: int  # all parameters, as they are now
    quantized_bytes: int  # all parameters, after `qcompile.quantize`
    backend_bytes: int  # under the backend alone, which holds the floats and the codes

    @property
    def coverage(self) -> float:
        total = sum(row.float_bytes for row in self.weights)
        return sum(row.float_bytes for row in self.weights if row.reason is None) / total if total else 0.0

    def summary(self) -> list[str]:
        quantized = sum(row.reason is None for row in self.weights)
        made = Counter(fusion.kind for fusion in self.fusions if not fusion.declined)
        return [
            f"{quantized} of {len(self.weights)} matrices quantized; coverage {self.coverage:.1%}",
            f"parameters: {megabytes(self.model_bytes)} now, {megabytes(self.quantized_bytes)} after qcompile.quantize,"
            f" {megabytes(self.backend_bytes)} under the backend alone (floats and codes together)",
            *self.notes,
            *([f"fused: {', '.join(f'{kind} x {count}' for kind, count in made.items())}"] if made else []),
        ]

    def table(self) -> list[list[str]]:
        def cells(row: WeightRow) -> list[str]:
            outcome = f"left: {row.reason}" if row.reason else "" if row.error is None else f"{row.error:.2%}"
            return [row.name, " x ".join(map(str, row.shape)), row.format, megabytes(row.bytes), outcome]

        return [["weight", "shape", "format", "size", "error"], *map(cells, self.weights)]

    def __str__(self) -> str:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        declined = [f"{each.where}: {each.kind} not fused, {each.declined}" for each in self.fusions if each.declined]
        return "\n".join([*([*lines, ""] if self.weights else []), *self.summary(), *declined])

    def to_html(self, path: str | PathLike[str]) -> None:
        Path(path).write_text(page(self), encoding="utf-8")


def _error(recipe: Recipe) -> float | None:
    tensor = recipe.weight.tensor.detach()
    if isinstance(tensor, QuantizedWeight) or tensor.is_meta:
        return None
    exact = tensor.mT if recipe.transposed else tensor
    decoded = recipe.pack().dequantize()
    size = exact.float().norm()
    return float(decoded.sub_(exact).norm() / size) if size else 0.0


def build_report(programs: Sequence[Program], before: Sequence[Listing], notes: list[str]) -> Report:
    program = programs[0]
    rows: dict[object, WeightRow] = {}
    freed = added = 0
    for weight in program.inventory.values():
        tensor = weight.tensor
        shape, size = tuple(tensor.shape), tensor.numel() * tensor.itemsize
        for slot in weight.slots:
            if slot in program.left:
                row = WeightRow(slot.names[0], shape, dtype_name(tensor.dtype), size, size, None, program.left[slot])
                rows.setdefault(weight, row)
            elif (recipe := program.recipes.get(slot)) and recipe not in rows:
                fmt = recipe.format
                rows[recipe] = WeightRow(recipe.name, shape, fmt.label, packed_bytes(fmt), size, _error(recipe), None)
                added += 0 if isinstance(tensor, QuantizedWeight) else packed_bytes(fmt)
        if not isinstance(tensor, QuantizedWeight) and all(slot in program.recipes for slot in weight.slots):
            freed += size
    if not program.recipes:
        why = "each matrix has its reason" if rows else "the model has no matrix among its parameters"
        notes = [f"nothing to rewrite: {why}", *notes]
    now = sum(held_bytes(weight.tensor) for weight in program.inventory.values())
    fusions = list(dict.fromkeys(fusion for each in programs for fusion in each.fusions))
    listings = list(zip(before, map(listing, programs), strict=True))
    graphs = [([line for _, line in old], [line for _, line in new]) for old, new in listings]
    changes = "\n".join(diff(old, new) for old, new in listings)
    return Report(list(rows.values()), fusions, changes, graphs, notes, now, now - freed + added, now + added)
