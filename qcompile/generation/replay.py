"""Repeats a piece of work as a CUDA graph, and reads its results a little behind, so that the GPU never waits."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from qcompile.backend.cuda_graphs import Captured, warm_up

AHEAD = 3  # steps in the GPU's queue; up to two more than were needed run after an end token

Extra = TypeVar("Extra")


def repeated(work: Callable[[], Tensor], device: torch.device, can_replay: Callable[[], bool]) -> Iterator[Tensor]:
    """Runs `work` for each item, and gives its result, which holds until the next. All else it must write in place."""
    if device.type == "cuda":
        yield warm_up(work, device)
        if can_replay():
            captured = Captured(work, device)
            while True:
                captured.replay()
                yield captured.result
    while True:
        yield work()


def on_host(steps: Iterator[tuple[Tensor, Extra]]) -> Iterator[tuple[Tensor, Extra]]:
    """Copies each step's tensor to the host. The first is given at once, and on a GPU the others `AHEAD` behind."""

    def started(tensor: Tensor, extra: Extra) -> tuple[Tensor, Extra, torch.cuda.Event | None]:
        copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        return copy, extra, torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    copies = itertools.starmap(started, steps)
    pending = deque(itertools.islice(copies, 1))
    while pending:
        copy, extra, event = pending.popleft()
        if event is not None:
            event.synchronize()
        yield copy, extra
        pending.extend(itertools.islice(copies, (AHEAD if event else 1) - len(pending)))
