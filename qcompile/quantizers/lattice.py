"""Exact nearest points of the E8P codebook.

For either quarter, the best signs are those of the target. If their parity is wrong, the cheapest one is flipped. The
first 227 vectors of magnitudes are all the orders of seven, so each of those is best laid along the sorted target. That
leaves 7 + 29 candidates.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from qcompile.formats.bits import unpack_bits
from qcompile.formats.families.lattice import LONGEST, SIGN_BITS, magnitudes, points
from qcompile.formats.format import Format
from qcompile.formats.packed import Unpacked
from qcompile.quantizers import affine

SCALES = {2: 0.965, 3: 1.02, 4: 1.08}  # by bits: the least error on a unit Gaussian


class _Candidates(NamedTuple):
    vectors: Tensor  # [36, 8]: the seven in ascending order, and then the 29
    squares: Tensor  # half of each one's squared norm
    odd: Tensor  # whether each needs an odd number of minus signs
    halves: Tensor  # [3, 29]: where the 29 are 1/2
    digits: Tensor  # [8]: what makes a number in base 3 of a vector's magnitudes
    rows: Tensor  # each such number's place in the codebook
    signs: Tensor  # [8]: each coordinate's bit


@functools.cache
def _candidates(device: torch.device) -> _Candidates:
    short, longest = magnitudes(device).split([256 - len(LONGEST), len(LONGEST)])
    vectors, digits = torch.cat([short.sort().values.unique(dim=0), longest]), 3 ** torch.arange(8, device=device)
    rows = digits.new_zeros(3**8)
    rows[(magnitudes(device).long() * digits).sum(1)] = torch.arange(256, device=device)
    halves, signs = longest.argsort(stable=True)[:, :3].T, 2 ** torch.tensor(SIGN_BITS, device=device)
    return _Candidates(vectors, vectors.square().sum(1) / 2, vectors.sum(1) % 2 == 1, halves, digits, rows, signs)


def nearest_codes(x: Tensor) -> Tensor:
    """The int64 code of the E8P point that is nearest to each float32 row of eight."""
    known = _candidates(x.device)
    y = torch.cat([x - 0.25, x + 0.25])
    sizes, negative = y.abs(), y < 0
    ascending, order = sizes.sort()
    least, by_column = ascending[:, :1], sizes.T.contiguous()
    with torch._C._DisableAutocast():
        products = torch.cat([ascending @ known.vectors[:7].T, sizes @ known.vectors[7:].T], 1)
    flips = torch.cat([least.expand(-1, 7), by_column[known.halves].amin(0).T.minimum(3 * least)], 1)
    wrong = known.odd != (negative.sum(1, keepdim=True) % 2 == 1)
    gain, best = products.sub_(known.squares).sub_(flips.mul_(wrong)).max(1)
    vector = known.vectors[best]
    vector = torch.empty_like(vector).scatter_(1, order, vector).where(best[:, None] < 7, vector)
    cheapest = (vector * sizes).argmin(1, keepdim=True) == torch.arange(8, device=x.device)
    negative ^= cheapest & wrong.gather(1, best[:, None])
    negative[:, 7] ^= known.odd[best]
    upper, lower = (known.rows[(vector.long() * known.digits).sum(1)] << 8 | (negative * known.signs).sum(1)).chunk(2)
    distances = (y.square().sum(1) / 2 - gain).chunk(2)
    return upper.where(distances[0] <= distances[1], lower ^ 1)


def _nearest_short(x: Tensor) -> Tensor:
    short = points(8, x.device)
    with torch._C._DisableAutocast():
        return torch.addmm(short.square().sum(1), x, short.T, alpha=-2).argmin(1)


def _nearest(x: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    """The levels and the unpacked codes of rows of eight."""
    code = nearest_codes(x)
    levels = points(16, x.device)[code]
    if fmt.bits > 2:
        second = (nearest_codes if fmt.bits == 4 else _nearest_short)((x - levels) / fmt.residual)
        levels.add_(points(8 * fmt.bits - 16, x.device)[second], alpha=fmt.residual)
        code |= second << 16
    return levels, unpack_bits(code[:, None].view(torch.uint8)[:, : fmt.bits], fmt.bits)


class Quantizer(affine.Quantizer):
    run = width = 8

    @staticmethod
    def fit(rows: Tensor, fmt: Format, importance: Tensor | None, unit: Tensor | None = None) -> Unpacked:
        rows = rows.float()
        peak = affine.row_peaks(rows)[:, None]
        scale = ((rows / peak).square().mean(1, keepdim=True).sqrt() * peak).nan_to_num(0) * SCALES[fmt.bits]
        steps = (rows / scale.to(fmt.scale_dtype)).nan_to_num_(0, 0, 0).reshape(-1, 8)
        codes = torch.cat([_nearest(run, fmt)[1] for run in steps.split(2**13 if rows.is_cpu else 2**19)])
        return codes.view(rows.shape), scale.to(fmt.scale_dtype), torch.zeros_like(scale, dtype=torch.uint8)

    def round(self, steps: Tensor, turn: int) -> tuple[Tensor, Tensor]:
        levels, codes = _nearest(steps.mT.reshape(-1, 8), self.format)
        return levels.view(len(steps), -1, 8).mT, codes.view(len(steps), -1, 8).mT
