"""Codes into a table of 16 values. A scale may be negative, which mirrors a table that is not symmetric."""

import functools

import torch
from torch import Tensor

from qcompile.formats.families.table import TABLES
from qcompile.formats.format import Format
from qcompile.formats.packed import Unpacked
from qcompile.quantizers import affine

SPANS = (1.0, -1.0, 0.94, -0.94, 0.88, -0.88, 1.06, 0.8)  # of the table, against a group's signed peak


@functools.cache
def _sorted(grid: str, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The values, their codes, and the bounds between them."""
    values, codes = torch.tensor(TABLES[grid], dtype=torch.float32, device=device).sort(stable=True)
    return values, codes.byte(), (values[1:] + values[:-1]) / 2


def _nearest(steps: Tensor, grid: str) -> tuple[Tensor, Tensor]:
    values, codes, bounds = _sorted(grid, steps.device)
    places = torch.bucketize(steps.contiguous(), bounds)
    return values.take(places), codes.take(places)


def _search(groups: Tensor, importance: Tensor, grid: str) -> Tensor:
    """The scale with the least weighted error, for groups whose peaks are the table's."""
    (values, _, bounds), weighted = _sorted(grid, groups.device), groups * importance
    best, scale = torch.zeros_like(groups[..., :1]), torch.ones_like(groups[..., :1])
    for span in SPANS:
        levels = values.take(torch.bucketize(groups * (1 / span), bounds))
        along = (weighted * levels).sum(-1, keepdim=True)
        fitted = along / levels.square_().mul_(importance).sum(-1, keepdim=True)  # by least squares
        better = fitted * along > best
        best, scale = (fitted * along).where(better, best), fitted.where(better, scale)
    return scale


class Quantizer(affine.Quantizer):
    @staticmethod
    def fit(rows: Tensor, fmt: Format, importance: Tensor | None, unit: Tensor | None = None) -> Unpacked:
        groups = affine.grouped(rows, fmt)
        weights = affine.grouped(rows.new_ones(1, fmt.K) if importance is None else importance[None], fmt)
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scale = high.where(high > -low, low) / max(TABLES[fmt.grid])
        runs = (groups / scale).nan_to_num_(0, 0, 0).split(affine.cached_rows(rows))
        scale = (scale * torch.cat([_search(run, weights, fmt.grid) for run in runs])).to(fmt.scale_dtype)
        codes = _nearest((groups / scale).nan_to_num_(0, 0, 0), fmt.grid)[1]
        return codes.flatten(1)[:, : fmt.K], scale[..., 0], torch.zeros_like(scale[..., 0], dtype=torch.uint8)

    def round(self, steps: Tensor, turn: int) -> tuple[Tensor, Tensor]:
        return _nearest(steps, self.format.grid)
