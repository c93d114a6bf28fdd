"""Each row's `argmax`, in two rounds of one kernel. torch gives a whole row to one block, which takes 30 microseconds.

An entry's key is an int64: its rank among floats, and below that its place, counted down. So the first of equals wins.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qcompile.formats.bits import ceil_div
from qcompile.kernels import chain
from qcompile.kernels.launch import Card, Launch, card_of
from qcompile.kernels.tiles import power_of_two

RUN = 1024  # scores to a block
TOP = tl.constexpr(2**31 - 1)


@triton.jit
def argmax_kernel(Y: tl.tensor, X: tl.tensor, count: tl.int32, BLOCK: tl.constexpr, CHAINED: tl.constexpr) -> None:
    """From scores to the best key of each block, or from those keys to the best one's place."""
    chain.release(CHAINED)
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    chain.wait(CHAINED)
    if X.dtype.element_ty == tl.int64:
        tl.store(Y + row, (tl.max(tl.load(X + row * count + tl.minimum(i, count - 1)), 0) & TOP) ^ TOP)
    else:
        x = tl.load(X + row * count + i, mask=i < count, other=float("-inf")).to(tl.float32)
        size = x.to(tl.int32, bitcast=True) & TOP
        rank = tl.where(x != x, TOP, tl.where(x < 0, -size, size))
        tl.store(Y + row * tl.num_programs(1) + tl.program_id(1), tl.max((rank.to(tl.int64) << 32) + (i ^ TOP), 0))


def launches(card: Card, y: Tensor, x: Tensor) -> list[Launch]:
    runs, options = ceil_div(x.shape[1], RUN), {"launch_pdl": card.chains}
    keys = y.new_empty((len(x), runs))
    return [
        Launch(argmax_kernel, keys.shape, (keys, x, x.shape[1], RUN, card.chains), options),
        Launch(argmax_kernel, (len(x),), (y, keys, runs, power_of_two(runs), card.chains), options | {"num_warps": 1}),
    ]


def argmax(x: Tensor) -> Tensor:
    """`[M, 1]` from `[M, N]`."""
    y = x.new_empty((len(x), 1), dtype=torch.int64)
    for launch in launches(card_of(x.device), y, x.contiguous()):
        launch.run()
    return y
