"""Captures CUDA graphs cheaply enough to do it for every KV cache, from any thread."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch

Result = TypeVar("Result")


class _Retired(NamedTuple):
    """A graph that nobody will replay. A new one takes over its memory pool, which torch would otherwise not use again.

    Each pool has a stream that does nothing but capture. cuBLAS keeps a workspace for each stream, which torch may free
    while a graph still uses it. This way that lies in the graph's own pool, where nothing else can be given it.
    """

    graph: torch.cuda.CUDAGraph | None
    captured_on: torch.cuda.Stream
    replayed_on: torch.cuda.Stream


_LOCK = threading.RLock()
_RETIRED: defaultdict[torch.device, list[_Retired]] = defaultdict(list)


def warm_up(work: Callable[[], Result]) -> Result:
    """Runs work for the first time. It may compile and synchronize, which would spoil another thread's capture."""
    with _LOCK:
        return work()


class Captured(Generic[Result]):
    """Work that has been warmed up. Each `replay`, on the stream that is current now, overwrites `result`."""

    def __init__(self, work: Callable[[], Result], device: torch.device) -> None:
        graph, own, free = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device), _RETIRED[device]
        with _LOCK:
            # torch hands out each priority's streams in turn, and few programs ask for this one's.
            old, side, last = free.pop() if free else _Retired(None, torch.cuda.Stream(device, priority=-1), own)
            own.wait_stream(last)
            side.wait_stream(own)
            with torch.cuda.stream(side):
                graph.capture_begin(old.pool() if old else None, capture_error_mode="thread_local")
                try:
                    self.result = work()
                finally:
                    graph.capture_end()
            own.wait_stream(side)
        self.replay = graph.replay
        weakref.finalize(self, free.append, _Retired(graph, side, own)).atexit = False
