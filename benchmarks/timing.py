"""Timing that the benchmarks share."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator

import torch

from qcompile.backend.cuda_graphs import Captured


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For work beside other processes, where torch's threads would wait for one another."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


class Graph(Captured):
    """Work as a CUDA graph. It keeps the work, and so the tensors that the graph reads."""

    def __init__(self, work: Callable[[], object]) -> None:
        work()  # compiles outside the capture
        super().__init__(work, torch.device("cuda", torch.cuda.current_device()))
        self.work = work


def replay_microseconds(work: Callable[[], object], repeats: int = 15) -> float:
    """The median time of `work` replayed as one CUDA graph."""
    graph = Graph(work)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    graph.replay()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))


def read_bytes_per_second() -> float:
    """The card's read bandwidth, from a sum over 4 GB."""
    data = torch.rand(2**30, device="cuda")
    return data.nbytes / replay_microseconds(data.sum) * 1e6
