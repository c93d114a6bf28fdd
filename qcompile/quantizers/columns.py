"""Column scales, which give finer steps to the columns of a weight that meet large inputs.

The core holds `W / scale` and the kernel multiplies the input by `scale`. Linears that read one input, its *readers*,
get one scale, so that one kernel can serve them.

With no data, the weights themselves tell where inputs are large. Training leaves small weights in those columns, above
all in a reader that has no use for a constant, such as a value projection. A norm's gain and the rows of the linears
that produce the input tell a little more. The exponents were fitted to the Fisher information of four small models.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_ROWS = 64
LARGEST_CORE = 1024  # well inside what float16 kernels can decode


class Columns(NamedTuple):
    scale: Tensor | None = None  # at most 1, so that no input overflows
    importance: Tensor | None = None  # of an error in each column of the core


class Rows(NamedTuple):
    """Some outputs of a linear."""

    transposed: bool
    start: int
    end: int


class _Profile(NamedTuple):
    """Of each column, with every row brought to one size."""

    typical: Tensor  # the root mean square
    least: Tensor  # the same in the blocks of rows where it is smallest
    heavy: Tensor  # a high power mean, which sees outliers
    peak: Tensor  # the largest magnitude as it is


def _runs(matrix: Tensor) -> Iterator[Tensor]:
    run = max(1, (2**18 if matrix.is_cpu else 2**24) // (matrix.shape[1] * BLOCK_ROWS)) * BLOCK_ROWS
    return (rows.float() for rows in matrix.split(run))


def _relative(sizes: Tensor) -> Tensor:
    """About 1 for a usual column, and never 0 or infinite."""
    sizes = sizes.nan_to_num(0, 0, 0)
    sizes = (sizes / sizes.mean()).nan_to_num(1).clamp(min=0.01)
    return sizes / sizes.log().mean().exp()


def _profile(readers: Sequence[Tensor]) -> _Profile:
    blocks, heavy, peaks = [], [], []
    for height, rows in ((min(len(reader), BLOCK_ROWS), rows) for reader in readers for rows in _runs(reader)):
        peaks.append(rows.abs().amax(0))
        squares = rows.square()
        squares = squares.div_(squares.mean(1, keepdim=True)).nan_to_num_(0)
        whole = len(rows) // height  # A few rows left over would make a noisy block.
        blocks.append(squares[: whole * height].unflatten(0, (whole, height)).mean(1))
        heavy.append(squares.square_().square_().sum(0))
    means = torch.cat(blocks)
    sizes = means.mean(0).sqrt(), (1 / (means + 1e-4)).mean(0).rsqrt(), torch.stack(heavy).sum(0) ** (1 / 8)
    return _Profile(_relative(sizes[0]), _relative(sizes[1]), _relative(sizes[2]), torch.stack(peaks).amax(0))


def _scale(boost: Tensor, profile: _Profile) -> Tensor:
    """From the factor that each column's weights should get."""
    boost = _relative(boost).clamp(1 / 4, 32)
    boost = torch.minimum(boost / boost.min(), (LARGEST_CORE / profile.peak.nan_to_num(0)).clamp(min=1))
    return (1 / boost).bfloat16().float()


def from_inputs(readers: Sequence[Tensor], sizes: Tensor, scaled: bool) -> Columns:
    """`sizes` is the measured root mean square of each input."""
    sizes = _relative(sizes)
    if not scaled:
        return Columns(None, sizes.square())
    profile = _profile(readers)
    scale = _scale((sizes / profile.typical).sqrt(), profile)
    return Columns(scale, _relative(sizes * scale).square())


@dataclass(frozen=True)
class Estimate:
    """What a graph says of an input: it is a norm's output, or an activation of linears that may read a norm's.

    Its operands are the readers, the producers, the gain and the shift, in that order.
    """

    readers: tuple[bool, ...]  # whether each is transposed
    producers: tuple[Rows, ...] = ()
    has_gain: bool = False
    plus_one: bool = False
    has_shift: bool = False

    def _sizes(self, operands: Iterator[Tensor], like: Tensor) -> Tensor:
        producers = [
            (weight.T if rows.transposed else weight)[rows.start : rows.end]
            for rows, weight in zip(self.producers, operands, strict=False)
        ]
        normed = next(operands).float() + self.plus_one if self.has_gain else like.new_ones(1)
        normed = normed.hypot(next(operands).float()) if self.has_shift else normed.abs()
        if not producers:
            return _relative(normed) ** 0.4  # Gains are small where the norm's own input is large.
        norms = (torch.cat([(rows * normed).norm(dim=1) for rows in _runs(producer)]) for producer in producers)
        return torch.stack([_relative(each) for each in norms]).prod(0)

    @torch.no_grad()
    def columns(self, operands: Iterable[Tensor]) -> Columns:
        given = (operand.detach() for operand in operands)
        profile = _profile([each.T if flip else each for flip, each in zip(self.readers, given, strict=False)])
        boost = self._sizes(given, profile.peak).sqrt() * (profile.heavy / profile.least) ** 0.3 / profile.typical**0.85
        scale = _scale(boost, profile)
        return Columns(scale, _relative(profile.typical / scale) ** 4)
