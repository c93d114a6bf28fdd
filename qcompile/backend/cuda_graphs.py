"""Captures CUDA graphs cheaply enough to do it for every KV cache, from any thread."""

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")

_LOCK = threading.RLock()
_side_stream = functools.cache(torch.cuda.Stream)
# Graphs that nobody will replay, with their streams. A new graph takes over one's memory pool, which torch would
# otherwise not use again until memory ran out.
_RETIRED: defaultdict[torch.device, list[tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]]] = defaultdict(list)


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    own, side = torch.cuda.current_stream(device), _side_stream(device)
    with _LOCK, torch.cuda.stream(side):
        side.wait_stream(own)
        try:
            yield
        finally:
            own.wait_stream(side)


def warm_up(work: Callable[[], Result], device: torch.device) -> Result:
    """Runs work as a capture will: it compiles, and libraries set themselves up for the capture's stream."""
    with _on_side_stream(device):
        result = work()
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            leaf.record_stream(torch.cuda.current_stream(device))
    return result


class Captured(Generic[Result]):
    """Work that has not run yet. Each `replay`, on the stream that is current now, overwrites `result`."""

    def __init__(self, work: Callable[[], Result], device: torch.device) -> None:
        graph, own = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
        with _on_side_stream(device):
            retired, stream = _RETIRED[device].pop() if _RETIRED[device] else (None, own)
            own.wait_stream(stream)
            graph.capture_begin(retired.pool() if retired else None, capture_error_mode="thread_local")
            try:
                self.result = work()
            finally:
                graph.capture_end()
        self.replay = graph.replay
        weakref.finalize(self, _RETIRED[device].append, (graph, own)).atexit = False
