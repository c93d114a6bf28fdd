"""The sums that calibration gathers for error feedback."""

import torch
from torch import Tensor

from qcompile.formats.bits import ceil_div, pad_to, round_up

PASSES = 8  # in which coupled rows are rounded, each making up for those before it
WIDEST_COUPLING = 1024


class Moments:
    """Sums over the rows `x` that a linear reads in the quantized model, and `exact` in the float one."""

    def __init__(self, K: int, device: torch.device) -> None:
        self.square = torch.zeros(K, K, device=device, dtype=torch.float32)  # x.T @ x
        self.drift = torch.zeros_like(self.square)  # x.T @ (exact - x)
        self.count = 0

    def add(self, x: Tensor | None, exact: Tensor | None, emphasis: Tensor | None = None) -> None:
        """Where the two models took different ways, as experts can, a sample has only one, or rows that do not pair."""
        x = exact if x is None else x
        if x is None:
            return
        x = x.float()
        weighted = x * emphasis[:, None] if emphasis is not None and len(emphasis) == len(x) else x
        self.square.addmm_(weighted.T, x)
        self.count += len(x)
        if exact is not None and exact.shape == x.shape:
            gap = exact - x
            self.drift.addmm_(weighted.T, gap.where(gap.norm(dim=1, keepdim=True) < x.norm(dim=1, keepdim=True), 0))

    def sizes(self) -> Tensor:
        """Of each input, drawn towards the middle one's where samples are few."""
        squares = self.square.diagonal()
        return (squares + squares.median() * 16 / max(self.count, 1)).sqrt()


class OutputMoments:
    """`gradient.T @ gradient` at a linear's output, within bands of outputs that cut no attention head."""

    def __init__(self, N: int, device: torch.device) -> None:
        bands = ceil_div(N, WIDEST_COUPLING)
        width = round_up(ceil_div(N, bands), PASSES if bands == 1 else 128)
        self.square = torch.zeros(bands, width, width, device=device, dtype=torch.float32)
        self.count = 0

    def add(self, gradient: Tensor) -> None:
        bands, width, _ = self.square.shape
        banded = pad_to(gradient, len(gradient), bands * width).view(-1, bands, width).transpose(0, 1)
        self.square.baddbmm_(banded.mT, banded)
        self.count += len(gradient)
