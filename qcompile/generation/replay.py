"""Repeats a piece of work as a CUDA graph, and reads its results a little behind, so that the GPU never waits."""

import contextlib
import functools
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

AHEAD = 3  # steps in the GPU's queue; up to two more than were needed run after an end token

Extra = TypeVar("Extra")

_CAPTURING = threading.Lock()
# Graphs that have ended. A new one takes over one's memory pool, which torch would otherwise never use again.
_ENDED: defaultdict[torch.device, deque[torch.cuda.CUDAGraph]] = defaultdict(deque)
_side_stream = functools.cache(torch.cuda.Stream)


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    own, side = torch.cuda.current_stream(device), _side_stream(device)
    with _CAPTURING, torch.cuda.stream(side):
        side.wait_stream(own)
        yield
        own.wait_stream(side)


def repeated(work: Callable[[], Tensor], device: torch.device, can_replay: Callable[[], bool]) -> Iterator[Tensor]:
    """Runs `work` for each item, and gives its result, which holds until the next. All else it must write in place."""
    if device.type == "cuda":
        with _on_side_stream(device):  # compiles, and sets up libraries for the stream of the capture
            result = work()
        result.record_stream(torch.cuda.current_stream(device))
        yield result
    while device.type != "cuda" or not can_replay():
        yield work()
    graph = torch.cuda.CUDAGraph()
    with _on_side_stream(device):
        ended = _ENDED[device].pop() if _ENDED[device] else None
        graph.capture_begin(ended and ended.pool(), capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()
    try:
        while True:
            graph.replay()
            yield result
    finally:
        torch.cuda.current_stream(device).synchronize()
        _ENDED[device].append(graph)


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
