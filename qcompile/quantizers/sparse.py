"""Keeps the 16 of each 32 weights that would cost most to drop, and gives those affine codes."""

import torch
from torch import Tensor

from qcompile.formats.bits import pad_to, round_up
from qcompile.formats.families.sparse import DROPPED, KEPT, RUN
from qcompile.formats.format import Format
from qcompile.formats.packed import Unpacked
from qcompile.quantizers import affine


def _kept(losses: Tensor) -> Tensor:
    runs = pad_to(losses, len(losses), round_up(losses.shape[1], RUN)).unflatten(1, (-1, RUN))
    largest = runs.argsort(dim=-1, descending=True, stable=True)[..., :KEPT]
    return torch.zeros_like(runs, dtype=torch.bool).scatter_(-1, largest, True).flatten(1)[:, : losses.shape[1]]


class Quantizer(affine.Quantizer):
    run = RUN

    @staticmethod
    def fit(rows: Tensor, fmt: Format, importance: Tensor | None, unit: Tensor | None = None) -> Unpacked:
        kept = _kept(rows.float().abs() * (1 if importance is None else importance.sqrt()))
        codes, scale, zero_point = affine.round_groups(rows * kept, fmt, importance)
        return codes.where(kept, DROPPED), scale, zero_point

    def begin(self, wanted: Tensor, costs: Tensor) -> None:
        losses = (wanted.abs() * costs.sqrt()).mT
        kept = _kept(losses.flatten(0, 1)).view(losses.shape).mT
        self.kept, self.dropped = kept.split(1, 1), (DROPPED - self.zero).split(1, 1)

    def round(self, steps: Tensor, turn: int) -> tuple[Tensor, Tensor]:
        levels = super().round(steps, turn)[0].mul_(self.kept[turn])
        return levels, levels.where(self.kept[turn], self.dropped[turn])
