"""Timing that the benchmarks share."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator

import torch


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For work beside other processes, where torch's threads would wait for one another."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        work()  # compiles and allocates outside the capture
        torch.cuda.synchronize()
        graph.capture_begin()
        work()
        graph.capture_end()
    return graph


def replay_microseconds(work: Callable[[], object], repeats: int = 15) -> float:
    """The median time of `work` replayed as one CUDA graph."""
    graph = capture(work)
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
